"""Buffers and files as one kind of thing: opening, loading and exporting."""
