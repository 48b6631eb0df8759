"""Rows that are kept in columns until the pass is over, and then put in dataset order."""

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition
from ray_syncval._tensors.batches import map_tensors, rough_bytes, to_host

# An object for each row, or even for each batch, can take many times the memory of the data. So
# batches are joined into chunks as they come, and their places are kept in arrays.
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


_ARRAYS = (Tensor, np.ndarray)
_PICK = "Leave it out with a pair, as in (metric, lambda output, target: (output[...], target))."
_UNCLEAR = "In `step`, stack rows into one tensor, and put separate tensors in a tuple or a dict."
# Without other evidence, a list this short is taken for several outputs or targets.
_MOST_PARTS = 3


@dataclasses.dataclass(frozen=True)
class Form:
    """A nested value without its columns."""

    kind: str  # "column", "none", "sequence" or "named".
    parts: tuple["Form", ...] = ()
    keys: tuple[Any, ...] = ()
    # Not compared, since a class that was defined in a function is another one on each rank.
    holder: Any = dataclasses.field(default=None, compare=False)

    def filled(self, columns: Iterator[Column]) -> Any:
        if self.kind in ("column", "none"):
            return next(columns) if self.kind == "column" else None
        parts, holder = [part.filled(columns) for part in self.parts], self.holder
        if self.kind == "sequence":
            return holder(*parts) if hasattr(holder, "_fields") else holder(parts)
        named = dict(zip(self.keys, parts, strict=True))
        if not dataclasses.is_dataclass(holder):
            return self.holder(named) if issubclass(holder, OrderedDict | UserDict) else named
        if issubclass(self.holder, Mapping):  # Such as the outputs of Transformers' models.
            return self.holder(**named)
        value = object.__new__(self.holder)
        for name, part in named.items():
            object.__setattr__(value, name, part)
        return value


_COLUMN, _NONE = Form("column"), Form("none")


class Readings(NamedTuple):
    """Whether each list, by its path, holds rows. If not, it holds several columns."""

    known: dict[str, bool]
    # For lists of n tensors of n rows each, which could be either.
    guessed: dict[str, bool]


class Splitter:
    """Splits one metric's batches on one rank."""

    def __init__(self) -> None:
        self.readings = Readings({}, {})

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], count: int
    ) -> tuple[Form, list[Column]]:
        """The form of `(args, kwargs)`, and their columns, which must have `count` rows."""
        columns: list[Column] = []
        numbered = [f"argument {number}" for number in range(len(args))]
        names = ["output", "target"] if len(args) == 2 else numbered
        by_place = [self._form(*pair, count, columns) for pair in zip(args, names, strict=True)]
        by_name = [self._form(value, name, count, columns) for name, value in kwargs.items()]
        parts = (
            Form("sequence", tuple(by_place), holder=tuple),
            Form("named", tuple(by_name), tuple(kwargs), dict),
        )
        return Form("sequence", parts, holder=tuple), columns

    def _form(self, value: Any, path: str, count: int, columns: list[Column]) -> Form:
        if value is None:
            return _NONE
        if (named := _named(value)) is not None:
            parts = [self._form(v, f"{path}[{k!r}]", count, columns) for k, v in named.items()]
            return Form("named", tuple(parts), tuple(named), type(value))
        if isinstance(value, list | tuple):
            if not self._holds_rows(value, path, count):
                parts = [self._form(v, f"{path}[{n}]", count, columns) for n, v in enumerate(value)]
                return Form("sequence", tuple(parts), holder=type(value))
            value = list(value)
        elif isinstance(value, _ARRAYS) and not value.ndim and count == 1:
            value = value[None]  # What `squeeze` leaves of a last batch of one row.
        elif not isinstance(value, _ARRAYS) or not value.ndim:
            raise SetupError(f"{path} is {str(value)[:60]}, which has no rows. {_PICK}")
        if len(value) != count:
            raise SetupError(f"{path} has {len(value)} rows in a batch of {count}. {_PICK}")
        columns.append(value)
        return _COLUMN

    def _holds_rows(self, items: Sequence[Any], path: str, count: int) -> bool:
        known, guessed = self.readings
        if hasattr(items, "_fields"):
            return False
        if not any(map(_is_nested, items)):
            return True
        present = [item for item in items if item is not None]
        if len(items) != count or not all(count in _lengths(item) for item in present):
            known[path] = len(items) == count
            return known[path]
        if path in known:
            return known[path]
        if isinstance(items, tuple) or len({_type_of(item) for item in items}) > 1:
            return False
        return guessed.setdefault(path, count == 1 or count > _MOST_PARTS)


def check_guesses(ranks: Sequence[Readings]) -> None:
    """Refuse if any rank's other batches show that a guess was wrong."""
    for path, guess in (pair for each in ranks for pair in each.guessed.items()):
        if any(each.known.get(path, guess) != guess for each in ranks):
            raise SetupError(
                f"{path} is a list that holds rows in one batch, and whole tensors in another, "
                f"as far as their lengths show. {_UNCLEAR}"
            )


def guess_caveats(ranks: Sequence[Readings]) -> Iterator[Caveat]:
    for path, guess in (pair for each in ranks for pair in each.guessed.items()):
        if not any(path in each.known for each in ranks):
            yield Caveat(
                "unclear-rows",
                f"{path} is a list of n items that are each n long, in batches of n rows. Each "
                f"item was taken for {'one row' if guess else 'the whole batch'}. {_UNCLEAR}",
            )


def count_rows(values: Iterable[Any], indexed: int | None) -> int:
    """How many rows a batch's values hold. `indexed` is how many the loader was asked for."""
    lengths = [found for value in values if value is not None and (found := _lengths(value))]
    if not lengths:
        raise SetupError("It got no tensor, array or list with an entry for each row.")
    shared = [length for length in lengths[0] if all(length in each for each in lengths)]
    return indexed if indexed in shared else (shared or lengths[0])[0]


def _lengths(value: Any) -> list[int]:
    """The numbers of rows that `value` could hold, the likeliest first."""
    if isinstance(value, _ARRAYS):
        return list(value.shape[:1])
    named = _named(value)
    if named is None and not isinstance(value, list | tuple):
        return []
    inner: list[int] | None = None
    for item in value if named is None else named.values():
        if item is not None:
            found = _lengths(item)
            if named is not None and not found:
                continue  # `split` names it.
            shared = found if inner is None else [length for length in inner if length in found]
            inner = shared if shared or named is None else inner
            if not inner:
                break
    if named is not None or hasattr(value, "_fields"):
        return inner or []
    return [*(inner or []), len(value)]


def _named(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_nested(value: Any) -> bool:
    return not isinstance(value, str | int | float) and bool(_lengths(value))


def _type_of(value: Any) -> Any:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)
