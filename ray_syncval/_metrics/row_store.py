"""Rows that are kept until the pass is over, and then put in dataset order.

An object for each row, or even for each batch, can take many times the memory of the data. So
batches are joined into chunks as they come, and their places are kept in arrays.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition
from ray_syncval._tensors.values import map_tensors, rough_bytes, to_host

# A tensor, an array or a list, with one entry for each row.
Column = Any

_CHUNK_BYTES = 2**18
_CHUNK_BATCHES = 256
# Values wait on their device until there are this many bytes, so that few batches wait for a copy.
_DEVICE_BYTES = 64 * 2**20

# What is known of a batch's dataset indices.
_INDEXED = 1  # It has some.
_ASCENDING = 2
_TRACED = 4  # There is one for each row that was kept.
_LISTED = 8  # They are in the chunk's `indices`. If not, those of a traced batch are consecutive.
# The columns of a chunk's table of batches, after the two of `BatchPosition.order`.
_COUNT, _LOW, _HIGH, _FLAGS = range(2, 6)


class Chunk(NamedTuple):
    """Batches of one form, joined."""

    form: Any  # How the columns make up what was kept.
    columns: list[Column]
    batches: NDArray[Any]
    indices: NDArray[Any]


class RowStore(Accumulator):
    """The base of accumulators that send all their rows to rank 0."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._on_host = self._bytes = self._host_bytes = self._chunked_bytes = 0
        self._kind: tuple[Any, list[Any]] = None, []
        self._columns: list[list[Column]] = []
        self._batches: list[tuple[int, ...]] = []
        self._indices: list[NDArray[Any]] = []

    @property
    def at_root(self) -> bool:
        return True

    def held_bytes(self) -> int:
        return self._bytes

    def _keep(self, position: BatchPosition, form: Any, columns: Sequence[Column]) -> None:
        if not (count := len(columns[0])):
            return
        if (kind := (form, [_kind(column) for column in columns])) != self._kind:
            self._close_chunk()
            self._kind = kind
        self._columns.append(copies := [_copy(column) for column in columns])
        self._batches.append((*position.order, count, *self._place(position.rows, count)))
        self._bytes += rough_bytes(copies)
        if self._bytes - self._host_bytes > _DEVICE_BYTES:
            self._host_chunks()
        elif (
            len(self._batches) >= _CHUNK_BATCHES or self._bytes - self._chunked_bytes > _CHUNK_BYTES
        ):
            self._close_chunk()

    def _place(self, rows: Sequence[Any] | None, count: int) -> tuple[int, int, int]:
        """A batch's lowest and highest index, and its flags."""
        if rows is None or not len(rows) or not isinstance(rows[0], Integral):
            return 0, 0, 0
        flags = _INDEXED | (_TRACED if len(rows) == count else 0)
        if isinstance(rows, range) and rows.step == 1:
            return rows.start, rows.stop - 1, flags | _ASCENDING
        indices = np.asarray(rows)
        if indices.dtype.kind != "i":
            return 0, 0, 0
        low, high = int(indices.min()), int(indices.max())
        if (indices[1:] > indices[:-1]).all():
            flags |= _ASCENDING
        if flags & _TRACED and not (flags & _ASCENDING and high - low + 1 == count):
            flags |= _LISTED
            self._indices.append(indices)
        return low, high, flags

    def _close_chunk(self) -> None:
        if self._batches:
            columns = [_concatenated(parts) for parts in zip(*self._columns, strict=True)]
            indices = _narrow(np.concatenate(self._indices or [np.empty(0, np.int32)]))
            batches = _narrow(np.array(self._batches))
            self._chunks.append(Chunk(self._kind[0], columns, batches, indices))
            self._columns, self._batches, self._indices = [], [], []
            self._chunked_bytes = self._bytes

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
    return column.shape[1:], str(column.dtype), str(getattr(column, "device", ""))


def _copy(column: Column) -> Column:
    """A view would keep a whole output alive, and a model may reuse its buffers."""
    if isinstance(column, Tensor):
        return column.as_subclass(Tensor).detach().clone()
    return map_tensors(column.copy(), lambda tensor: tensor.detach().clone())


def _concatenated(parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _narrow(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers.astype(np.int32) if np.abs(numbers).max(initial=0) < 2**31 else numbers


class DatasetOrder:
    """Where the rows of all ranks' chunks belong. Without indices, that is the order of reading."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        table = _table(chunks)
        counts = table[:, _COUNT].astype(np.int64)
        self.count = int(counts.sum())
        self._places: NDArray[Any] | None = None
        order = _batches_by_index(table)
        if order is None and _all(table, _TRACED):
            self._places = self._places_by_index()
        if order is None:
            order = np.lexsort((table[:, 1], table[:, 0]))
        self._starts = np.empty_like(counts)
        self._starts[order] = np.cumsum(counts[order]) - counts[order]

    def _places_by_index(self) -> NDArray[Any]:
        order = np.argsort(np.concatenate([*map(_indices, self._chunks)]), kind="stable")
        places = np.empty(self.count, np.min_scalar_type(self.count))
        places[order] = np.arange(self.count, dtype=places.dtype)
        return places

    def _by_chunk(self) -> Iterator[NDArray[Any]]:
        batch = row = 0
        for chunk in self._chunks:
            counts = chunk.batches[:, _COUNT]
            if self._places is None:
                yield _runs(self._starts[batch : batch + len(counts)], counts)
            else:
                yield self._places[row : row + int(counts.sum())].astype(np.int64)
            batch, row = batch + len(counts), row + int(counts.sum())

    def listed(self, parts: Iterable[Iterable[Any]]) -> list[Any]:
        """One list of the items in `parts`, which has an entry for each chunk."""
        items: list[Any] = [None] * self.count
        for places, part in zip(self._by_chunk(), parts, strict=True):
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
            for places, part in zip(self._by_chunk(), parts, strict=True):
                array[places] = part
            return array
        tensor = torch.empty(shape, dtype=reduce(torch.promote_types, dtypes), device="cpu")
        for places, part in zip(self._by_chunk(), parts, strict=True):
            tensor[torch.from_numpy(places)] = part.to(tensor.dtype)
        return tensor


def order_caveats(chunks: Sequence[Chunk]) -> Iterator[Caveat]:
    table = _table(chunks)
    if _all(table, _INDEXED) and not _all(table, _TRACED) and _batches_by_index(table) is None:
        yield Caveat(
            "row-order",
            "Its rows are in the sampler's order, not in dataset order. A batch gave another "
            "number of rows than it has indices, as when a collate drops some, and the sampler "
            "mixes the rows. If the order matters, use a loader without a sampler of your own.",
        )


def _table(chunks: Sequence[Chunk]) -> NDArray[Any]:
    return np.concatenate([chunk.batches for chunk in chunks] or [np.empty((0, 6), np.int32)])


def _all(table: NDArray[Any], flag: int) -> bool:
    return bool((table[:, _FLAGS] & flag).all())


def _batches_by_index(table: NDArray[Any]) -> NDArray[Any] | None:
    """The order of whole batches that puts their rows in dataset order, if there is one."""
    if not _all(table, _ASCENDING):
        return None
    order = np.argsort(table[:, _LOW], kind="stable")
    return order if (table[order[1:], _LOW] > table[order[:-1], _HIGH]).all() else None


def _indices(chunk: Chunk) -> NDArray[Any]:
    counts = chunk.batches[:, _COUNT]
    indices = _runs(chunk.batches[:, _LOW], counts)
    indices[np.repeat(chunk.batches[:, _FLAGS] & _LISTED != 0, counts)] = chunk.indices
    return _narrow(indices)


def _runs(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """`counts[i]` consecutive numbers from each `starts[i]`, in one array."""
    ends = np.cumsum(counts, dtype=np.int64)
    runs: NDArray[Any] = np.repeat(starts - ends + counts, counts) + np.arange(ends[-1])
    return runs
