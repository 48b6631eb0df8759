"""Rows that are kept in columns until the pass is over, and then put in dataset order."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition
from ray_syncval._metrics.columns import Column, copied
from ray_syncval._tensors.batches import rough_bytes, to_host

# An object for each row, or even for each batch, can take many times the memory of the data. So
# batches are joined into chunks as they come, and their places are kept in arrays.
_CHUNK_BYTES = 2**18
_CHUNK_BATCHES = 256
# Values wait on their device until there are this many bytes, so that few batches wait for a copy.
_DEVICE_BYTES = 64 * 2**20
# The columns of a chunk's table of batches, after the two of `BatchPosition.order`. A batch whose
# rows cannot be matched to its indices has their range as its span, and the others have none.
_COUNT, _LOW, _SPAN = range(2, 5)
_SHUFFLED = -1  # In place of a span: its rows are not even in order among themselves.


class Chunk(NamedTuple):
    """Batches of one form, joined."""

    form: Any  # How the columns make up what was kept.
    columns: list[Column]
    batches: NDArray[Any]
    indices: NDArray[Any]  # For each row, if it has a dataset index.


class RowStore(Accumulator):
    """The base of accumulators that send all their rows to rank 0."""

    at_root = follows_rows = True

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._on_host = self._bytes = self._host_bytes = self._chunked_bytes = 0
        self._kind: tuple[Any, list[Any]] = None, []
        self._columns: list[list[Column]] = []
        self._batches: list[tuple[int, ...]] = []
        self._indices: list[int] = []

    def held_bytes(self) -> int:
        return self._bytes

    def _keep(self, position: BatchPosition, form: Any, columns: Sequence[Column]) -> None:
        if not columns or not (count := len(columns[0])):
            return
        if (kind := (form, [_kind(column) for column in columns])) != self._kind:
            self._close_chunk()
            self._kind = kind
        self._columns.append(copies := list(map(copied, columns)))
        self._batches.append((*position.order, count, *self._place(position, count)))
        self._bytes += sum(getattr(each, "nbytes", 0) or rough_bytes(each) for each in copies)
        if self._bytes - self._host_bytes > _DEVICE_BYTES:
            self._host_chunks()
        elif (
            len(self._batches) >= _CHUNK_BATCHES or self._bytes - self._chunked_bytes > _CHUNK_BYTES
        ):
            self._close_chunk()

    def _place(self, position: BatchPosition, count: int) -> tuple[int, int]:
        """Note the rows' indices. Where those are unknown, the batch stays together."""
        rows = position.rows
        if rows is None or not len(rows) or not isinstance(rows[0], Integral):
            return 0, 0
        if len(rows) == count and not position.is_shuffled:
            self._indices.extend(rows)
            return 0, 0
        low = min(rows)
        self._indices.extend([low] * count)
        in_order = not position.is_shuffled and list(rows) == sorted(rows)
        return low, max(rows) - low if in_order else _SHUFFLED

    def _close_chunk(self) -> None:
        if self._batches:
            columns = [_concatenated(parts) for parts in zip(*self._columns, strict=True)]
            places = _narrow(self._batches), _narrow(self._indices)
            self._chunks.append(Chunk(self._kind[0], columns, *places))
            self._columns, self._batches, self._indices = [], [], []
            self._chunked_bytes = self._bytes

    def _take_chunks(self) -> list[Chunk]:
        """The rows, where they are. They are then no longer held."""
        self._close_chunk()
        chunks = self._chunks
        RowStore.__init__(self)
        return chunks

    def _host_chunks(self) -> list[Chunk]:
        self._close_chunk()
        for number in range(self._on_host, len(self._chunks)):
            chunk = self._chunks[number]
            self._chunks[number] = chunk._replace(columns=to_host(chunk.columns))
        self._on_host, self._host_bytes = len(self._chunks), self._bytes
        return self._chunks


def _kind(column: Column) -> Any:
    """What columns must share to be concatenated as they are."""
    if isinstance(column, list):
        return None
    return type(column), column.shape[1:], column.dtype, getattr(column, "device", None)


def _concatenated(parts: Sequence[Column]) -> Column:
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _narrow(numbers: Sequence[Any]) -> NDArray[Any]:
    array = np.array(numbers, np.int64)
    return array.astype(np.int32) if np.abs(array).max(initial=0) < 2**31 else array


class DatasetOrder:
    """Where the rows of all ranks' chunks belong. Without indices, that is the order of reading."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        table, indices = _table(chunks), _indices(chunks)
        counts = table[:, _COUNT].astype(np.int64)
        self.count = int(counts.sum())
        places = np.arange(self.count, dtype=np.min_scalar_type(-self.count))
        if len(indices) == self.count:
            places[np.argsort(indices, kind="stable")] = places.copy()
        else:
            order, starts = np.lexsort((table[:, 1], table[:, 0])), np.empty_like(counts)
            starts[order] = np.cumsum(counts[order]) - counts[order]
            places += np.repeat((starts - np.cumsum(counts) + counts).astype(places.dtype), counts)
        ends = np.cumsum([chunk.batches[:, _COUNT].sum() for chunk in chunks], dtype=np.int64)
        self._by_chunk = np.split(places, ends)[:-1]

    def listed(self, parts: Iterable[Iterable[Any]]) -> list[Any]:
        """One list of the items in `parts`, which has an entry for each chunk."""
        items: list[Any] = [None] * self.count
        for places, part in zip(self._by_chunk, parts, strict=True):
            for place, item in zip(places.tolist(), part, strict=True):
                items[place] = item
        return items

    def joined(self, column: int) -> Column:
        """One tensor or array of a column's rows, or a list of them if their shapes differ."""
        parts = [chunk.columns[column] for chunk in self._chunks]
        kinds = {(type(part), getattr(part, "shape", ())[1:]) for part in parts}
        if len(kinds) > 1 or isinstance(parts[0], list):
            return self.listed(parts)
        shape, dtypes = (self.count, *parts[0].shape[1:]), {part.dtype for part in parts}
        if isinstance(parts[0], np.ndarray):
            array = np.empty(shape, np.result_type(*dtypes))
            for places, part in zip(self._by_chunk, parts, strict=True):
                array[places] = part
            return array
        tensor: Tensor = parts[0].new_empty(shape, dtype=reduce(torch.promote_types, dtypes))
        for places, part in zip(self._by_chunk, parts, strict=True):
            tensor[torch.from_numpy(places).long()] = part.to(tensor.dtype)
        return tensor


def order_caveats(chunks: Sequence[Chunk]) -> Iterator[Caveat]:
    """Warn if a batch that stayed together is out of order, or other rows belong inside it."""
    table = _table(chunks)
    if len(blocks := table[table[:, _SPAN] != 0]):
        indices, lows = np.sort(_indices(chunks)), blocks[:, _LOW]
        inside = indices.searchsorted(lows + blocks[:, _SPAN], "right") - indices.searchsorted(lows)
        if (inside != blocks[:, _COUNT]).any():
            yield Caveat(
                "row-order",
                "Its rows are not in dataset order, as some could not be matched to their indices: "
                "the collate or `step` moves or drops them, or a batch gave another number of "
                "items than it has rows. If the order matters, give each sample an id that the "
                "collate passes on and `step` returns in its target, and return one item a row.",
            )


def _table(chunks: Sequence[Chunk]) -> NDArray[Any]:
    return np.concatenate([chunk.batches for chunk in chunks] or [np.empty((0, 5), np.int32)])


def _indices(chunks: Sequence[Chunk]) -> NDArray[Any]:
    return np.concatenate([chunk.indices for chunk in chunks] or [np.empty(0, np.int32)])
