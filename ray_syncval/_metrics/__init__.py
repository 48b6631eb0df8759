"""Metric states: update, merge and compute. Nothing here communicates."""
