"""Finds each row of a batch among its samples, since a collate may sort them or drop some.

The collate is called once, and its batch is compared with the values that went in. A row is known
by any value that came through as it was, or was only padded, cut, stacked or concatenated.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from ray_syncval._metrics.base import BatchPosition, Trace
from ray_syncval._tensors.batches import children, contents, is_listed

# One value of each sample, or of each row of a batch.
_Field = Sequence[Any] | NDArray[Any]
# For each row, the samples that it could be.
_Options = list[frozenset[int]]
_MOST_COMPARED = 1024  # Elements of one value.
_MOST_FIELDS = 16
# With fewer different numbers than this, a new order of them may be chance, as in `1 - label`.
_FEWEST_DISTINCT = 4


def keeps_order(collate: Callable[[Any], Any]) -> bool:
    return collate is default_collate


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
        return batch, _trace(fields, list(_columns(batch, count)), count)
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


def _array(value: Any) -> NDArray[Any] | None:
    """Numbers as an array, without a copy where possible."""
    if isinstance(value, Tensor):
        if not value.is_cpu or value.layout != torch.strided or value.is_nested:
            return None
        # `Tensor.numpy` would fix the size of the user's storage for good.
        return np.from_dlpack(value.detach().float() if value.itemsize == 2 else value.detach())
    if isinstance(value, list) and all(isinstance(item, Number) for item in value[:1] + value[-1:]):
        return np.array(value) if all(isinstance(item, Number) for item in value) else None
    if isinstance(value, np.ndarray | np.generic | Number):
        return array if (array := np.asarray(value)).dtype.kind in "biuf" else None
    return None


def _columns(batch: Any, most: int) -> Iterator[_Field]:
    """All that may hold one value for each row."""
    if (array := _array(batch)) is not None:
        if array.ndim:
            yield array
        if array.ndim > 1:  # Time may come first.
            yield array.swapaxes(0, 1)
    elif batch is not None and not isinstance(batch, str | bytes):
        if is_listed(batch) and len(batch) <= most:
            yield from _fields(batch)
        for part in list(_opened(batch).values())[:_MOST_FIELDS]:
            yield from _columns(part, most)


def _trace(fields: list[_Field], columns: list[_Field], count: int) -> Trace:
    options: _Options | None = None
    is_strong = False
    matched = 0
    for field in sorted(fields, key=_size, reverse=True):
        found = [each for column in columns if (each := _match(field, column))]
        if found and not all(found[0]):  # The collate has put other rows in the place of some.
            return Trace(None, (), True, count, len(found[0]))
        # Single numbers can be alike by chance, so they count only if they leave no choice.
        if not found or (_size(field) == 1 and found.count(found[0]) < len(found)):
            continue
        both = [a & b for a, b in zip(options or found[0], found[0], strict=False)]
        if all(both) and len(found[0]) == len(options or both):
            options, matched = both, matched + 1
            is_strong |= _size(field) > 1 or len(set(both)) >= _FEWEST_DISTINCT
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


def _match(field: _Field, column: _Field) -> _Options | None:
    """Which samples each row of `column` could be, if it is made of the values in `field`."""
    if isinstance(column, np.ndarray) and len(column) > len(field) and _size(field) > 1:
        lengths = [len(value) if np.ndim(value) else 0 for value in field]
        if sum(lengths) == len(column):  # Concatenated, as the nodes of graphs are.
            column = np.split(column, np.cumsum(lengths)[:-1])
    if not 0 < len(column) <= len(field):
        return None
    for from_end in (False, True) if isinstance(column, np.ndarray) else (False,):
        options = _options(field, column, from_end)
        claims = Counter(each for each in options if each)
        least = len(column) // 2 + 1 if _size(field) > 1 else len(column)
        if claims.total() >= least and all(n <= len(each) for each, n in claims.items()):
            return options
    return None


def _options(field: _Field, column: _Field, from_end: bool) -> _Options:
    is_array = isinstance(column, np.ndarray)
    room = np.shape(column[0]) if is_array else None
    by_shape: dict[tuple[int, ...], dict[Any, set[int]]] = {}
    for place, value in enumerate(field):
        if room is None:
            by_shape.setdefault((), {}).setdefault(_key(value), set()).add(place)
        elif isinstance(value, np.ndarray):
            while value.ndim > len(room) and len(value) == 1:
                value = value[0]
            value = value.reshape(room) if value.size == 1 and set(room) == {1} else value
            if value.ndim == len(room):
                shape = tuple(map(min, value.shape, room))
                [key] = _corners(value[None], shape, from_end)
                by_shape.setdefault(shape, {}).setdefault(key, set()).add(place)
    options: _Options = [frozenset()] * len(column)
    # A row also begins with any shorter value that its own begins with, so the longest wins.
    for shape in sorted(by_shape, key=sum):
        keys = _corners(np.asarray(column), shape, from_end) if is_array else map(_key, column)
        for row, key in enumerate(keys):
            if places := by_shape[shape].get(key):
                options[row] = frozenset(places)
    return options


def _key(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, *_corners(value[None], value.shape, False)
    return value if isinstance(value, str | bytes) else object()


def _corners(rows: NDArray[Any], shape: tuple[int, ...], from_end: bool) -> list[bytes]:
    """For each row, some elements of the corner that has `shape`, the rest being padding."""
    most = round(_MOST_COMPARED ** (1 / max(len(shape), 1)))
    cuts = [
        slice(whole - size if from_end else 0, whole if from_end else size, size // most + 1)
        for whole, size in zip(rows.shape[1:], shape, strict=True)
    ]
    data = rows[(slice(None), *cuts)].astype(np.float32).tobytes()
    width = len(data) // len(rows)
    return [data[row * width : (row + 1) * width] for row in range(len(rows))]
