"""Kept only because Tune's pickles of stored sweeps name this path."""

from ray_syncval._api.callback import SyncValCallback

__all__ = ["SyncValCallback"]
