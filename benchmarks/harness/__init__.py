"""Starts ranks, times contenders in turn, and prints what was found."""
