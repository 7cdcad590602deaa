"""Collection in Ray actors."""
