"""Joins the four processes to Ray's trainer and to Tune. A trainer is copied to its trials."""
