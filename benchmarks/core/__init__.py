"""The benchmarks that need no Ray."""
