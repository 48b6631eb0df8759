"""Notices shares that overlap, where there are no indices to compare.

Shares that each rank cut from a shuffle of its own add up to the right total, and still hold a
quarter of the rows twice or more. Each rank keeps the lowest of its rows' checksums, so a row that
two ranks hold is kept by both or by neither.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ray_syncval._base.log import caveat
from ray_syncval._sharding.counting import WHOLE_LOADER, rows_in
from ray_syncval._sharding.sketch import as_bytes
from ray_syncval._tensors.contents import UNREAD, contents
from ray_syncval._tensors.values import raw_bytes

_KEPT = 512
# About so many values of each row of a tensor are read, evenly spread.
_VALUES = 2048
# Real data has some equal rows. Less than this part of the rows is put down to that.
_SUSPECT = 0.1


class RowSample:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._checksums: list[int] = []

    def add(self, batch: Any) -> None:
        if self._wanted:
            with suppress(Exception):  # A check must not break a pass.
                self._checksums += _whole_rows(batch)
            if len(self._checksums) > 8 * _KEPT:
                self._checksums = self.result()

    def result(self) -> list[int]:
        return sorted(self._checksums)[:_KEPT]


def _whole_rows(batch: Any) -> list[int]:
    """A checksum for each row, or none unless all of the batch's values belong to rows."""
    values = list(contents(batch))
    tensors = [value for value in values if isinstance(value, Tensor)]
    loose = [value for value in values if not isinstance(value, Tensor)]
    count = len(tensors[0]) if tensors else rows_in(batch, None) or 0
    in_rows = count and not len(loose) % count and all(len(each) == count for each in tensors)
    if not in_rows or not all(each.is_cpu for each in tensors) or UNREAD in loose or not values:
        return []
    sums = [zlib.crc32(b"".join(map(as_bytes, loose[row::count]))) for row in range(count)]
    for tensor in tensors:
        rows = tensor.reshape(count, -1)
        spread = rows[:, :: rows.shape[1] // _VALUES | 1].contiguous()
        data = np.from_dlpack(raw_bytes(spread)).reshape(count, -1)
        sums = [zlib.crc32(row.data, start) for row, start in zip(data, sums, strict=True)]
    return sums


def warn_if_shared(samples: Sequence[list[int]]) -> None:
    """Warn if many rows are on several ranks, and hardly any is twice on one."""
    end = min((each[-1] for each in samples if len(each) == _KEPT), default=2**32)
    counts = [Counter(checksum for checksum in each if checksum < end) for each in samples]
    rows, held = sum(each.total() for each in counts), sum(map(len, counts))
    within, across = rows - held, held - len(set(chain.from_iterable(counts)))
    # Rows that are equal by nature fall on one rank too, once in so many times as there are ranks.
    if across >= max(3, _SUSPECT * rows, 4 * len(samples) * within):
        caveat(
            "overlapping-shares",
            "The presharded validation data has the right total, but many rows are on more than "
            "one rank, so others are probably on none. Look for a shuffle or split that is not "
            f"seeded alike on all ranks. {WHOLE_LOADER}",
        )
