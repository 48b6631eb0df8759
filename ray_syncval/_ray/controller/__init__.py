"""Runs Ray Train's controller, in a trial's actor or in an actor of its own."""
