"""Experience on disk. Every format follows the protocol in `format.py`."""
