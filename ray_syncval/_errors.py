"""Kept only because Tune's pickles of stored sweeps name this path."""

from ray_syncval._base.errors import SyncValError

__all__ = ["SyncValError"]
