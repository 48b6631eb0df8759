"""Benchmarks beside the peers and the floor. Run `python -m benchmarks --help`."""
