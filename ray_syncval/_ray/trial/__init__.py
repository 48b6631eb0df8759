"""Runs in a trial's actor: one Tune step for each report, and the warm workers."""
