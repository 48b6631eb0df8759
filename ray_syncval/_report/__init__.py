"""The page and the terminal's tables, drawn from plain data."""
