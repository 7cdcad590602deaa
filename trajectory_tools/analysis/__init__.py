"""What a source holds: its episodes, its faults and pictures of it."""
