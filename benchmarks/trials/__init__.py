"""The benchmarks of Tune trials, on a local Ray cluster."""
