"""Notices data that a metric keeps outside the states that we merge."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_syncval._metrics.metric_objects import unmergeable_error


class Attributes:
    """An object's attributes as they were at first."""

    def __init__(self, holder: Any, skipped: Collection[str]) -> None:
        self._holder = holder
        self._skipped = set(skipped)
        self._at_first = self._marks()

    def _marks(self) -> dict[str, Any]:
        return {k: mark(v) for k, v in vars(self._holder).items() if k not in self._skipped}

    def changed(self) -> list[str]:
        return [name for name, now in self._marks().items() if now != self._at_first.get(name)]


def require_unchanged(metric: Any, changed_by_rank: Sequence[list[str]]) -> None:
    """Refuse a metric whose attributes changed on a rank other than the one that computes it."""
    for names in changed_by_rank[1:]:
        if names:
            raise unmergeable_error(metric, f"it keeps data in {names[0]!r}, outside its states")


def mark(value: Any) -> Any:
    """Something small that two processes can compare, and that changes when `value` does."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return zlib.crc32(repr(value.tolist()).encode()) if value.nbytes < 4096 else _bits(value)
    if isinstance(value, Mapping):
        return {str(key): mark(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mark(item) for item in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    return repr(value) if isinstance(value, float | np.generic) else type(value).__name__


def _bits(array: Tensor | np.ndarray) -> int:
    if isinstance(array, Tensor):
        array = array.detach().cpu().contiguous().view(torch.uint8).numpy()
    return zlib.crc32(array.tobytes())
