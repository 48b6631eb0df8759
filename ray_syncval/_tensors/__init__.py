"""Walks over batches, and turns tensors into plain values."""
