"""Finds each row of a batch among its samples, since a collate or a step may sort them.

Each is called once, and what it returns is compared with the values that went in. A row is known by
any value that came through as it was, or was only padded, cut, stacked or concatenated.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.dlpack import to_dlpack

from ray_syncval._data.copies import yields_what_it_collates
from ray_syncval._metrics.base import BatchPosition, StepTrace, Trace
from ray_syncval._tensors.batches import (
    Path,
    children,
    contents,
    is_listed,
    map_tensors,
    possible_rows,
    rough_bytes,
    to_host,
)

# One value of each sample, or of each row of a batch.
_Field = Sequence[Any] | NDArray[Any]
# For each row, the samples that it could be.
_Options = list[frozenset[int]]
_MOST_COMPARED = 1024  # Elements of one value.
_MOST_FIELDS = 16
_NUMBERS = int | float | np.number
# With fewer different numbers than this, a new order of them may be chance, as in `1 - label`.
_FEWEST_DISTINCT = 4
# With this many in their places, a step does not sort.
_SAMPLE = 16
_FEWEST_BATCHES = 4  # That must agree before a likeness between their values counts.


def traced(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, Trace | None]:
    """`collate(samples)`, and where its rows came from."""
    if not isinstance(samples, list) or len(samples) < 2:  # A dataset may make whole batches.
        return collate(samples), None
    count = len(samples)
    try:
        fields = list(_fields(samples))[:_MOST_FIELDS]  # Before the collate can sort or empty them.
    except Exception:  # Other people's objects. No batch may fail for being looked at.
        fields = []
    batch = collate(samples)
    try:
        trace = _trace(fields, list(_columns(batch, count)), count)
        judge = partial(_are_rows, samples, fields, trace.places or range(count))
        squares = [(path, judge(items)) for path, items in _squares(batch, trace.rows)]
        return batch, trace._replace(squares=squares)
    except Exception:
        return batch, unseen(count)


def unseen(count: int) -> Trace:
    """The trace of a batch whose `count` samples we could not see."""
    return Trace(range(count), [False] * count, False, count, count)


def position_of(order: tuple[int, int], rows: Sequence[Any], trace: Trace | None) -> BatchPosition:
    """The position of the batch that was collated from the samples with the indices `rows`."""
    if trace is not None and trace.samples != len(rows):  # The dataset itself dropped some.
        trace = unseen(len(rows))
    if trace is not None and trace.places is not None:
        rows = [rows[place] for place in trace.places]
    return BatchPosition(order, rows, trace)


class BatchLists:
    """Knows what the collate has made of the lists in the batch that is being scored."""

    def __init__(self, loader: Any) -> None:
        is_plain = issubclass(type(loader), DataLoader) and yields_what_it_collates(loader)
        self._transposes = is_plain and loader.collate_fn is default_collate
        self.before(None, None)

    def before(self, batch: Any, trace: Trace | None) -> None:
        """Call before the step can empty the batch, and with None to let go of it."""
        self._parts, self._trace = dict(children(batch) or ()), trace

    def squares(self, count: int) -> Iterator[tuple[Sequence[Any], bool | None]]:
        parts, shown = self._parts.values(), dict(self._trace.squares if self._trace else ())
        # Without a trace, `zip(*samples)` is known by a tuple of tensors that can only be rows.
        is_zipped = all(type(each) is tuple and len(each) == count for each in parts) and any(
            possible_rows(each[0]) and not _is_square(each, count) for each in parts
        )
        for path, items in _squares(self._parts, count):
            yield items, False if self._transposes else shown.get(path, is_zipped or None)


def _is_square(value: Any, count: int) -> bool:
    is_long = is_listed(value) and len(value) == count
    return is_long and all(count in possible_rows(item) for item in value)


def _squares(value: Any, count: int, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The lists inside a batch of which the lengths do not show whether they hold rows."""
    for key, part in islice(children(value) or (), _MOST_FIELDS):
        if is_square := _is_square(part, count):
            yield (*path, key), part
        if not is_listed(part) or len(part) != count or is_square:
            yield from _squares(part, count, (*path, key))


def _are_rows(
    samples: list[Any], fields: list[_Field], places: Sequence[int], items: Sequence[Any]
) -> bool | None:
    """Whether each item is made of one sample, or else of all. None if both fit, or neither."""

    def fits(columns: Iterable[_Field], test: Callable[[_Options], bool]) -> bool:
        found = (_match(f, _size(f), column) for column in columns for f in fields)
        return any(each and test(each) for each in found)

    if any(part is items[0] for sample in samples for _, part in children(sample) or ()):
        return True
    in_place = partial(_in_place, places=places)
    as_columns = all(fits(_columns(item, 0), in_place) for item in items)
    if all(isinstance(item, Tensor) and item.shape == (len(items),) for item in items):
        as_columns |= fits([np.array([item.tolist() for item in items]).T], all)
    return None if fits(_fields(items), all) == as_columns else not as_columns


class StepTracer:
    """Follows rows through a step of the user's, by the target that it returns.

    A target that is worked out from the batch, as `label - 1` is, can only show that rows were
    moved. If it shows nothing, the order is taken to be kept. Reading a target waits for its
    device, so without `to_the_end` the first batches must do.
    """

    def __init__(self, batches: int | None, *, to_the_end: bool) -> None:
        self._to_come = batches or 0
        # Of the first batches whose targets are no copies in place: one number for each row, from
        # each field and from each column of the target. None once they have been judged.
        self._sample: list[list[list[NDArray[Any]]]] | None = []
        self._wanted = _SAMPLE if to_the_end else _FEWEST_BATCHES
        self._enough = math.inf if to_the_end else _SAMPLE
        self._parts: list[Any] = []
        self._has_moved = self._has_trusted = self._is_blind = False
        self._evidence = 0  # That the targets are copies: the different ones that have matched.

    def before(self, batch: Any) -> None:
        """Call before the step can sort or empty the batch."""
        self._parts = []
        self._to_come -= 1
        with suppress(Exception):  # As in `traced`.
            self._parts = list(_opened(batch).values())

    def after(self, position: BatchPosition, target: Any) -> BatchPosition:
        parts, self._parts = self._parts, []
        own = self._followed(position, parts, target)
        is_open = (self._is_blind or self._has_moved) and not position.is_shuffled
        if is_open and own.rows is not None:
            with suppress(Exception), np.errstate(all="ignore"):
                if self._is_refuted(parts, target, len(own.rows)):
                    trace = Trace(None, (), True, len(own.rows), own.asked or 0)
                    return own._replace(trace=trace, step=StepTrace(True, True, True, copied=False))
        return own

    def _is_refuted(self, parts: list[Any], target: Any, count: int) -> bool:
        """Once enough batches are in, whether they speak against the order that they were given."""
        sample, self._sample = self._sample, None
        if sample is None:
            return False
        if all(sides := [list(_numbers(side)) for side in _sides(parts, target, count)]):
            sample.append(sides)
            if len(sample) < self._wanted and self._to_come:
                self._sample = sample
                return False
        fields, columns = ([*zip(*(each[n] for each in sample), strict=False)] for n in (0, 1))
        found = [{_is_kept(field, column) for field in fields} for column in columns]
        if self._is_blind:
            return any(False in each and True not in each for each in found)
        # Rows only seem to be moved by `9 - label`, where each batch has all ten.
        return bool(found) and all(True in each for each in found)

    def _followed(self, position: BatchPosition, parts: list[Any], target: Any) -> BatchPosition:
        rows = position.rows
        if rows is None or (count := len(rows)) < 2 or position.is_shuffled or self._is_blind:
            return position
        if self._evidence >= self._enough and not self._has_moved:
            return position
        options = None
        with suppress(Exception):
            if _is_passed_on(parts, target, count):
                return position
            options = _among(parts, target, count)
        if options is None and not (self._has_moved and self._evidence >= _FEWEST_DISTINCT):
            self._is_blind = True  # Any match, earlier or later, is chance.
            return position._replace(step=StepTrace(False, False, False, copied=False))
        options = options or [frozenset(range(count))] * count
        moved, kinds = not _in_place(options), len(set(options))
        self._evidence += kinds
        evidence = self._evidence if self._to_come else max(count, self._evidence)
        may_be_chance = moved and evidence < _FEWEST_DISTINCT
        step = StepTrace(moved, kinds == count and not may_be_chance, kinds > 1)
        self._has_moved |= moved
        self._has_trusted |= not step.proven
        if may_be_chance:
            return position._replace(step=step)
        trace = position.trace or Trace(range(count), [True] * count, True, count, count)
        if self._has_moved and self._has_trusted:  # Rows with one target may have changed places.
            return BatchPosition(position.order, rows, trace._replace(places=None), step)
        places = [min(each) for each in options] if moved else range(count)
        trace = trace._replace(proven=[trace.proven[place] for place in places])
        return BatchPosition(position.order, [rows[place] for place in places], trace, step)


def _is_passed_on(parts: list[Any], target: Any, count: int) -> bool:
    """Whether `target` is or holds a part of the batch, or a view of one. It reads no values."""
    is_whole = isinstance(target, Tensor) or (is_listed(target) and len(target) == count)
    own = [target] if is_whole else [target, *_opened(target).values()]
    return not set(map(_memory, parts)).isdisjoint(_memory(e) for e in own if e is not None)


def _sides(parts: list[Any], target: Any, count: int) -> Iterator[list[_Field]]:
    """The batch's fields, and then the target's columns."""
    most = 16 * rough_bytes(target)  # Room for a cut and a cast, but not for the images.
    small = map_tensors(parts, lambda tensor: tensor.cpu() if tensor.nbytes <= most else None)
    for each in (small, to_host(target)):
        yield [column for column in _columns(each, count) if len(column) == count]


def _numbers(columns: list[_Field]) -> Iterator[NDArray[Any]]:
    """One for each row, which for a one-hot row rises with its class."""
    for column in columns:
        if isinstance(column, np.ndarray) and np.squeeze(column[0]).ndim < 2:
            yield (column.reshape(len(column), -1) * np.arange(1.0, column[0].size + 1)).sum(1)


def _is_kept(field: Sequence[NDArray[Any]], column: Sequence[NDArray[Any]]) -> bool | None:
    """Whether `column` is a function of `field` row by row, or only in another order of the rows.

    Each has an array for each batch. None if it is not known to be either.
    """
    x, y = np.concatenate(field), np.concatenate(column)
    kinds = len({*x})
    if _is_monotone(x, y) or len({*zip(x, y, strict=True)}) == kinds < len(x):
        return True
    if len(column) < _FEWEST_BATCHES:
        return None
    shares = [[sorted(Counter(each).values()) for each in side] for side in (field, column)]
    if shares[0] == shares[1] and len({*y}) == kinds < len(x):  # The same classes, renamed.
        return False
    # Any two columns rise together once sorted, unless several batches cover the same values.
    if sum(each.min() <= y.mean() < each.max() for each in column) < _FEWEST_BATCHES:
        return None
    x = np.concatenate([*map(np.sort, field)])
    both_ways = (np.concatenate([np.sort(each)[::way] for each in column]) for way in (1, -1))
    return False if any(_is_monotone(x, each) for each in both_ways) else None


def _is_monotone(x: NDArray[Any], y: NDArray[Any]) -> bool:
    apart, rises = (np.diff(each[np.argsort(x)]) for each in (x, y))
    return not rises[apart == 0].any() and bool((rises >= 0).all() or (rises <= 0).all())


def _among(parts: list[Any], target: Any, count: int) -> _Options | None:
    """Which rows of the batch each row of `target` could be. None if it is no copy of them."""
    fields, columns = _sides(parts, target, count)
    found = (_match(field, _size(field), column) for field in fields for column in columns)
    whole = (each for each in found if each and all(each))
    return max(whole, key=lambda each: (len(set(each)), _in_place(each)), default=None)


def _memory(value: Any) -> int:
    return id(value.untyped_storage() if isinstance(value, Tensor) else value)


def _in_place(options: _Options, places: Sequence[int] = ()) -> bool:
    return all(
        row in each for row, each in zip(places or range(len(options)), options, strict=False)
    )


def _fields(items: Sequence[Any]) -> Iterator[_Field]:
    """The values that like items have under each key. A sample may be None, for a bad file."""
    first = next((item for item in items if item is not None), None)
    if (array := _array(first)) is not None or isinstance(first, str | bytes):
        yield list(items) if array is None else [_array(item) for item in items]
    elif first is not None:
        opened = [{} if item is None else _opened(item) for item in items]
        for key in list(_opened(first))[:_MOST_FIELDS]:
            yield from _fields([item.get(key) for item in opened])


def _opened(value: Any) -> dict[Any, Any]:
    if (items := children(value)) is not None:
        return dict(items)
    return dict(enumerate(each for each in contents(value) if isinstance(each, Tensor)))


class _Lent(NamedTuple):
    """`Tensor.numpy` would fix the size of a storage for good, and its `__dlpack__` is slow."""

    tensor: Tensor

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return to_dlpack(self.tensor)


def _array(value: Any) -> NDArray[Any] | None:
    """Numbers as an array, without a copy where possible."""
    if isinstance(value, Tensor):
        if not value.is_cpu or value.layout != torch.strided or value.is_nested:
            return None
        if value.requires_grad or value.dtype == torch.bfloat16:
            value = value.detach().float()
        return np.from_dlpack(_Lent(value))
    is_numbers = isinstance(value, list) and all(isinstance(each, _NUMBERS) for each in value[:2])
    if is_numbers or isinstance(value, np.ndarray | _NUMBERS):
        with suppress(ValueError):  # A list may go on with something else.
            return array if (array := np.asarray(value)).dtype.kind in "biuf" else None
    return None


def _columns(batch: Any, most: int) -> Iterator[_Field]:
    """All that may hold one value for each row."""
    if (array := _array(batch)) is not None:
        if array.ndim:
            yield array
        if array.ndim > 1 and array.shape[1] <= most:  # Time may come first.
            yield array.swapaxes(0, 1)
    elif batch is not None and not isinstance(batch, str | bytes):
        if is_listed(batch) and len(batch) <= most and len(batch) in possible_rows(batch):
            yield from _fields(batch)
        for part in list(_opened(batch).values())[:_MOST_FIELDS]:
            yield from _columns(part, most)


def _trace(fields: list[_Field], columns: list[_Field], count: int) -> Trace:
    options: _Options | None = None
    is_strong = False
    matched = 0
    for size, field in sorted(((_size(f), f) for f in fields), key=itemgetter(0), reverse=True):
        matches = (each for column in columns if (each := _match(field, size, column)))
        found = list(matches if size == 1 else islice(matches, 1))
        if found and not all(found[0]):  # The collate has put other rows in the place of some.
            return Trace(None, (), True, count, len(found[0]))
        # Single numbers can be alike by chance, so they count only if they leave no choice.
        if not found or (size == 1 and found.count(found[0]) < len(found)):
            continue
        both = [a & b for a, b in zip(options or found[0], found[0], strict=False)]
        if all(both) and len(found[0]) == len(options or both):
            options, matched = both, matched + 1
            is_strong |= size > 1 or len(set(both)) >= _FEWEST_DISTINCT
            if is_strong and all(len(each) == 1 for each in options):
                break
    if options is None:
        return unseen(count)
    left = {each: iter(sorted(each)) for each in options}
    places = [next(left[each]) for each in options]
    proven = [len(each) == 1 for each in options]
    is_strong |= matched == len(fields)
    if len(places) < count and not is_strong:
        return unseen(count)._replace(rows=len(places))
    # Samples that are equal in every field may stand for each other.
    is_settled = is_strong and (all(proven) or matched == len(fields))
    if is_settled or all(a < b for a, b in pairwise(places)):
        return Trace(places, proven, len(left) > 1, count, len(places))
    return Trace(None, (), True, count, len(places))


def _size(field: _Field) -> int:
    return max(len(v) if isinstance(v, str | bytes) else getattr(v, "size", 0) for v in field)


def _match(field: _Field, size: int, column: _Field) -> _Options | None:
    """Which samples each row of `column` could be, if it is made of the values in `field`."""
    may_be_joined = len(column) > len(field) or isinstance(field, list)
    if isinstance(column, np.ndarray) and size > 1 and may_be_joined:
        lengths = [len(value) if getattr(value, "ndim", 0) else 0 for value in field]
        is_joined = sum(lengths) == len(column)  # As the nodes of graphs are.
        if is_joined and len(column) <= len(field):  # Padded rows may be as many by chance.
            full = [value for value, length in zip(field, lengths, strict=True) if length]
            is_joined = 0 in lengths and np.array_equal([*chain(*full)], column)
        if is_joined:
            column = np.split(column, np.cumsum(lengths)[:-1])
    if not 0 < len(column) <= len(field):
        return None
    for from_end in (False, True) if isinstance(column, np.ndarray) and size > 1 else (False,):
        if isinstance(column, np.ndarray):
            options = _by_corners(field, column, from_end)
        else:
            options = _looked_up(enumerate(map(_key, field)), map(_key, column))
        claims = Counter(each for each in options if each)
        least = len(column) // 2 + 1 if size > 1 else len(column)
        if claims.total() >= least and all(n <= len(each) for each, n in claims.items()):
            return options
    return None


def _by_corners(field: _Field, column: NDArray[Any], from_end: bool) -> _Options:
    """Match values to rows that may be padded or cut, at their start if `from_end`."""
    if isinstance(field, np.ndarray):  # A column of a batch, so all its values have one shape.
        field, column = field.squeeze(), column.squeeze()
        shape = tuple(map(min, field.shape[1:], column.shape[1:]))
        at = (slice(None), *_corner(shape, from_end))
        return _looked_up(enumerate(_as_bytes(field[at])), _as_bytes(column[at]))
    room, values = column.shape[1:], {}
    for place, value in enumerate(field):
        if isinstance(value, np.ndarray) and value.ndim == len(room):
            values[place] = value
        elif isinstance(value, np.ndarray) and value.size == 1 == math.prod(room):
            values[place] = value.reshape(room)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (1,) == (value.ndim - len(room),):
            values[place] = value[0]
    if not values:
        return []

    def match(places: Collection[int], shape: tuple[int, ...]) -> _Options:
        corner = _corner(tuple(map(min, shape, room)), from_end)
        own = _as_bytes(np.array([values[place][corner] for place in places]))
        return _looked_up(zip(places, own, strict=True), _as_bytes(column[(slice(None), *corner)]))

    # The corner that all values have is usually enough to tell them apart.
    shapes = {value.shape for value in values.values()}
    options = match(values, tuple(map(min, zip(*shapes, strict=True))))
    if len(shapes) > 1 and any(len(each) > 1 for each in options):
        options = [frozenset()] * len(column)
        # A row also begins with any shorter value that its own begins with, so the longest wins.
        for shape in sorted(shapes, key=sum):
            found = match([place for place, each in values.items() if each.shape == shape], shape)
            options = [new or old for new, old in zip(found, options, strict=True)]
    return options


def _looked_up(samples: Iterable[tuple[int, Any]], rows: Iterable[Any]) -> _Options:
    places: dict[Any, list[int]] = {}
    for place, key in samples:
        places.setdefault(key, []).append(place)
    sets, none = {key: frozenset(own) for key, own in places.items()}, frozenset[int]()
    return [sets.get(key, none) for key in rows]


def _key(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value[_corner(value.shape, False)].astype(np.float32).tobytes()
    return value if isinstance(value, str | bytes) else object()


def _corner(shape: tuple[int, ...], from_end: bool) -> tuple[slice, ...]:
    """Picks some elements of an array's first or last corner of that shape."""
    most = round(_MOST_COMPARED ** (1 / max(len(shape), 1)))
    return tuple(
        slice(-size if from_end else 0, None if from_end and size else size, size // most + 1)
        for size in shape
    )


def _as_bytes(rows: NDArray[Any]) -> list[bytes]:
    data = rows.astype(np.float32).tobytes()
    width = len(data) // len(rows)
    return [data[row * width : (row + 1) * width] for row in range(len(rows))]
