"""Runs in each worker: the session behind `report`, and the uploads."""
