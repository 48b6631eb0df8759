"""What `compare` and its kept rows cost, and how well it predicts."""
