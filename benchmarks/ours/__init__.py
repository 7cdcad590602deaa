"""Our side of each case, written against the public API only."""
