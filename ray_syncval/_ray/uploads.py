"""Kept only because Tune's pickles of stored sweeps name this path."""

from ray_syncval._ray.worker.uploads import CheckpointNotStored

__all__ = ["CheckpointNotStored"]
