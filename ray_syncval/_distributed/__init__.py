"""Sends each rank's message to the other ranks. The only user of collectives."""
