"""What a sweep stored, and which report is best. It imports neither Ray nor torch."""
