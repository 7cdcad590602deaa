"""Paths, locks and the one way to commit files. It knows nothing of what the files hold."""
