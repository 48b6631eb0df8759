"""Whether the workers of a loader over an IterableDataset each yield all of its rows."""

import zlib
from contextlib import suppress
from typing import Any

from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import caveat
from ray_syncval._sharding.sketch import Sketch, alike, as_bytes, sketch
from ray_syncval._tensors.contents import UNREAD, contents
from ray_syncval._tensors.values import raw_bytes

# So many values of each row are read: enough to tell rows apart, and quick for large ones.
_HEAD = 2048
_VARIETY = 64
_FIX = (
    "Split the IterableDataset with torch.utils.data.get_worker_info(), or set num_workers to 0 "
    "or 1."
)


class Replays:
    """Compares the first two workers' rows, in any order. Workers take turns, batch by batch."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._count = 0
        self._firsts: list[Sketch] = []
        self._sums = [0, 0]
        self._seen: set[int] = set()

    def add(self, batch: Any) -> None:
        worker = self._count % self.workers
        self._count += 1
        if worker > 1:
            return
        if len(self._firsts) < 2:
            self._firsts.append(sketch(batch))
        with suppress(Exception):  # A check must not break a pass.
            checksums = _row_checksums(batch)
            self._sums[worker] += sum(checksums)
            if len(self._seen) < _VARIETY:
                self._seen.update(checksums)

    def found(self, ended: bool) -> bool:
        if len(self._firsts) < 2:
            return False
        begin_alike = self._firsts[0].telling and alike(*self._firsts)
        if not ended:
            return begin_alike
        # A few kinds of row, as with labels alone, can add up alike by chance.
        varied = len(self._seen) >= min(_VARIETY, max(4, 2 * self._count // self.workers))
        same_rows = self._count % self.workers == 0 and self._sums[0] == self._sums[1]
        return same_rows and (begin_alike or varied)


def _row_checksums(batch: Any) -> list[int]:
    """One for each row of the tensors that are as long as each other, and for each loose value."""
    loose: list[int] = []
    by_length: dict[int, list[int]] = {}
    for value in contents(batch):
        if not isinstance(value, Tensor):
            loose += [] if value is UNREAD else [zlib.crc32(as_bytes(value))]
        elif value.is_cpu and value.numel():
            count = len(value) if value.ndim else 1
            heads = raw_bytes(value.reshape(count, -1)[:, :_HEAD]).numpy().reshape(count, -1)
            before = by_length.get(count, [0] * count)
            by_length[count] = [
                zlib.crc32(head.data, start) for head, start in zip(heads, before, strict=True)
            ]
    return loose + [checksum for rows in by_length.values() for checksum in rows]


def replay_error(workers: int) -> SetupError:
    return SetupError(
        f"The loader's {workers} workers each yield the same rows, so each row would count more "
        f"than once. {_FIX}"
    )


def warn_of_replays(total: int | None, stated: int | None) -> None:
    caveat(
        "repeated-rows",
        f"The loader's workers gave {total} rows from a dataset whose length is {stated}, so rows "
        f"may count more than once. {_FIX}",
    )
