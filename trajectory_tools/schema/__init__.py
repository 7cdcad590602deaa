"""What a row is: specs, flags, TF-Agents' types, and the checks of arguments."""
