"""`Collect` and `Whole`: scores from all the rows at once, in dataset order."""

import inspect
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import (
    Accumulator,
    BatchPosition,
    Build,
    Metric,
    NoData,
    require_callable,
)
from ray_syncval._metrics.objects import accumulates_error, is_monai_metric, on_empty_copy
from ray_syncval._metrics.rows import (
    Chunk,
    Column,
    DatasetOrder,
    Readings,
    RowStore,
    Splitter,
    check_guesses,
    count_rows,
    guess_caveats,
    order_caveats,
)
from ray_syncval._tensors.batches import plain

_BLOCK = 1024


class LazyItems(UserList[Any]):
    """Counting, iterating, indexing and stacking keep no items. Anything else makes them all.

    What would build another of its kind, as `+` does, raises a TypeError.
    """

    def __init__(
        self, count: int, read: Callable[[slice], Iterable[Any]], stacked: Tensor | None
    ) -> None:
        self._count = count
        self._read = read
        self._stacked = stacked

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        self._stacked = None  # The list may be changed from now on.
        return list(self)

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._count

    def __iter__(self) -> Iterator[Any]:
        if "data" in vars(self):
            return iter(self.data)
        blocks = (slice(start, start + _BLOCK) for start in range(0, self._count, _BLOCK))
        return (item for block in blocks for item in self._read(block))

    def __getitem__(self, place: Any) -> Any:
        if "data" in vars(self) or isinstance(place, slice):
            return self.data[place]
        start = range(self._count)[place]
        [item] = self._read(slice(start, start + 1))
        return item

    def __copy__(self) -> Any:
        return list(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.array(list(self) if self._stacked is None else self._stacked.numpy(), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        def listed(value: Any) -> Any:
            return list(value) if isinstance(value, cls) else value

        plain_stack = (
            function is torch.stack and len(args) == 1 and kwargs in (None, {}, {"dim": 0})
        )
        if plain_stack and args[0]._stacked is not None:
            return args[0]._stacked.clone()
        return function(*map(listed, args), **{k: listed(v) for k, v in (kwargs or {}).items()})


# The forms of a single column: as `fn` returned it, and as a list of tensors that we stacked.
_AS_GIVEN, _STACKED = "as given", "stacked"
# Past this many tensors, or tuples of them, `compute` gets a list that makes them as it is read.
_MOST_MADE = 100_000


@dataclass(frozen=True)
class Collect(Metric):
    """A list of everything that `fn(output, target)` returns, in dataset order.

    `fn` returns a list, tensor or array with one item for each row. Items may be strings, ragged
    tensors or anything else that can be pickled.

    With `compute`, rank 0 alone gets the list, with its tensors on the CPU, and every rank gets
    only `compute(items)`. Without it, every rank gets the list, as plain Python values.

    Example:
        >>> validate(model, loader, {"targets": Collect(lambda output, target: target)})
        {'targets': [0.0, 0.0, 0.0]}
        >>> validate(model, loader, {"top": Collect(lambda output, target: output, compute=max)})
        {'top': 3.0}
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    compute: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        require_callable("Collect", fn=self.fn, compute=self.compute)

    def _accumulator(self, build: Build) -> Accumulator:
        return CollectAccumulator(self)


def _is_columns(items: Any, args: tuple[Any, ...]) -> bool:
    """Whether `items` is like (output, target), and not like the rows that `unbind` gives."""
    if not (isinstance(items, tuple) and items and args and isinstance(args[0], Tensor)):
        return False
    rows = args[0].shape[:1]
    return (len(items),) != rows and all(getattr(item, "shape", ())[:1] == rows for item in items)


class CollectAccumulator(RowStore):
    def __init__(self, collect: Collect) -> None:
        super().__init__()
        self._collect = collect

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        items = self._collect.fn(*args, **kwargs)
        if not isinstance(items, list | tuple | Tensor | np.ndarray) or not getattr(
            items, "ndim", 1
        ):
            raise SetupError(
                f"Its function returned {str(items)[:80]}. "
                "Collect needs a list, tensor or array with one item for each row."
            )
        if _is_columns(items, args):
            raise SetupError(
                "Its function returned a tuple of whole batches. Collect needs one item for each "
                "row, as from list(zip(output, target))."
            )
        if isinstance(items, list | tuple):
            self._keep(position, *_packed(items))
        else:
            self._keep(position, _AS_GIVEN, [items])

    def state(self) -> list[Chunk]:
        return self._host_chunks()

    def compute(self, states: Sequence[list[Chunk]]) -> Any:
        chunks = [chunk for state in states for chunk in state]
        compute = self._collect.compute
        order = DatasetOrder(chunks)
        if compute is not None and order.count > _MOST_MADE and _are_like_tensors(chunks):
            with suppress(Exception):  # It may want a real list. Any other error comes again.
                return plain(compute(_lazy_items(order, chunks[0])))
        items = order.listed(
            _unpacked(chunk.form, iter(chunk.columns), compute is not None) for chunk in chunks
        )
        return items if compute is None else plain(compute(items))

    def caveats(self, states: Sequence[list[Chunk]]) -> Iterator[Caveat]:
        return order_caveats([chunk for state in states for chunk in state])


def _are_like_tensors(chunks: Sequence[Chunk]) -> bool:
    """Whether the items are tensors of one shape and type, or like tuples of such tensors."""
    form, columns = chunks[0].form, chunks[0].columns
    if not all(isinstance(column, Tensor) for chunk in chunks for column in chunk.columns):
        return False
    kinds = {(c.form, *((each.shape[1:], each.dtype) for each in c.columns)) for c in chunks}
    is_tensor = form == _STACKED or (form == _AS_GIVEN and columns[0].ndim > 1)
    return len(kinds) == 1 and (is_tensor or (form[0] is tuple and set(form[2]) == {_STACKED}))


def _lazy_items(order: DatasetOrder, like: Chunk) -> Any:
    columns = [order.joined(number) for number in range(len(like.columns))]
    return LazyItems(
        order.count,
        lambda rows: _unpacked(like.form, (column[rows] for column in columns), tensors=True),
        columns[0] if like.form in (_AS_GIVEN, _STACKED) else None,
    )


def _packed(items: Sequence[Any]) -> tuple[Any, list[Column]]:
    """Items as a form and columns. Like tensors, also in tuples or dicts, become one tensor."""
    first = items[0] if items else None
    if (outline := _outline(first)) is None or len(set(map(_outline, items))) > 1:
        return _AS_GIVEN, [list(items)]
    if isinstance(first, Tensor):
        return _STACKED, [torch.stack(list(items))]
    kind, keys = outline
    forms, columns = zip(*(_packed([item[key] for item in items]) for key in keys), strict=True)
    return (kind, keys, forms), [column for part in columns for column in part]


def _outline(item: Any) -> Any:
    if type(item) is Tensor:
        return (item.shape, item.dtype, item.device) if item.layout == torch.strided else None
    if type(item) in (tuple, dict) and item:
        return type(item), tuple(item) if isinstance(item, dict) else range(len(item))
    return None


def _unpacked(form: Any, columns: Iterator[Column], tensors: bool) -> Iterable[Any]:
    """A chunk's items, as plain values unless `tensors`."""
    if form not in (_AS_GIVEN, _STACKED):
        kind, keys, forms = form
        rows = zip(*[_unpacked(part, columns, tensors) for part in forms], strict=True)
        return rows if kind is tuple else (dict(zip(keys, row, strict=True)) for row in rows)
    column = next(columns)
    if not tensors or (form == _AS_GIVEN and getattr(column, "ndim", None) == 1):
        return list(plain(column))
    return _rows_of(column) if isinstance(column, Tensor) else list(column)


def _rows_of(tensor: Tensor) -> Sequence[Tensor]:
    """What `unbind` gives, without autograd's record of each view, which would double its size."""
    if tensor.ndim > 1 and tensor.numel():
        return tensor.flatten(0, 1).unsafe_split(tensor.shape[1])
    return [row.data for row in tensor.unbind()]


@dataclass(frozen=True)
class Whole(Metric):
    """`fn(output, target)`, called once on all the rows, joined in dataset order.

    Use it for a score that is no mean over rows, such as any of scikit-learn's. Tensors are joined
    along their first dimension, also inside dicts, tuples and dataclasses, and arrive on the CPU.
    Strings, and rows of different shapes, arrive as a list. Rank 0 alone calls `fn`, and every rank
    gets its result.

    Example:
        >>> validate(model, loader, {"median": Whole(lambda output, target: output.median())})
        {'median': 2.0}
    """

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        require_callable("Whole", fn=self.fn)

    def _accumulator(self, build: Build) -> Accumulator:
        return WholeAccumulator(self.fn)


class _State(NamedTuple):
    chunks: list[Chunk]
    readings: Readings


class WholeAccumulator(RowStore):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        if is_monai_metric(fn):  # A call returns what it keeps for each row, not its result.
            raise accumulates_error(fn)
        self._fn = fn
        self._splitter = Splitter()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        indexed = None if position.rows is None else len(position.rows)
        if count := count_rows([*args, *kwargs.values()], indexed):
            self._keep(position, *self._splitter.split(args, kwargs, count))

    def state(self) -> _State:
        return _State(self._host_chunks(), self._splitter.readings)

    def compute(self, states: Sequence[_State]) -> Any:
        check_guesses([state.readings for state in states])
        if not (chunks := [chunk for state in states for chunk in state.chunks]):
            raise NoData("It has no data: no batch gave it a row.")
        first = chunks[0]
        if any(chunk.form != first.form for chunk in chunks):
            raise SetupError(
                "Its batches are not nested alike, so they cannot be joined. Give each batch the "
                "same keys, in the same order, and the same parts."
            )
        args, kwargs = first.form.filled(
            map(DatasetOrder(chunks).joined, range(len(first.columns)))
        )
        return plain(on_empty_copy(self._fn)(*args, **kwargs))

    def caveats(self, states: Sequence[_State]) -> Iterator[Caveat]:
        yield from order_caveats([chunk for state in states for chunk in state.chunks])
        yield from guess_caveats([state.readings for state in states])
        if takes_truth_first(self._fn):
            yield Caveat(
                "argument-order",
                "Its function takes `y_true` first, but Whole passes the output first. Write "
                "Whole(lambda output, target: fn(target, output)).",
            )


def takes_truth_first(fn: Callable[..., Any]) -> bool:
    try:
        return next(iter(inspect.signature(fn).parameters), None) in ("y_true", "labels_true")
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return False
