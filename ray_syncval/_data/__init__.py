"""Which batches are this rank's."""
