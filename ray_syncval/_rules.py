"""Kept only because Tune's pickles of stored sweeps name this path."""

from ray_syncval._distributed.rules import WeightedBy

__all__ = ["WeightedBy"]
