"""Kept only because Tune's pickles of stored sweeps name this path."""

from ray_syncval._base.libraries import MissingExtra

__all__ = ["MissingExtra"]
