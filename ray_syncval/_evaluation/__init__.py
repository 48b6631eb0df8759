"""Writes a pass's predictions, one line for each row."""
