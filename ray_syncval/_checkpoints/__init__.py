"""Saving and loading the state of a loop, and checking what a checkpoint holds."""
