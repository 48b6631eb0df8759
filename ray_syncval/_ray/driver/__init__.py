"""Runs on the driver: looks after Tune's checkpoints and snapshots, and reads its results."""
