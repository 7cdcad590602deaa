"""Times trajectory-tools beside its peers. Run `python -m benchmarks --help`."""
