"""`Collect` and `Whole`: scores from all the rows at once, in dataset order."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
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
from ray_syncval._metrics.columns import (
    COLUMN,
    Column,
    Readings,
    Split,
    Splitter,
    check_guesses,
    guess_caveats,
    stacked,
)
from ray_syncval._metrics.objects import accumulates_error, is_monai_metric, on_empty_copy
from ray_syncval._metrics.rows import Chunk, DatasetOrder, RowStore, order_caveats
from ray_syncval._tensors.batches import count_rows, leaves, plain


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


def _is_squeezed(items: Any, position: BatchPosition, args: tuple[Any, ...]) -> bool:
    """Whether `items` is what `squeeze` leaves of a batch of one row."""
    if not isinstance(items, Tensor | np.ndarray | np.generic) or items.shape[:1] == (1,):
        return False
    count = count_rows(*args[::-1], asked=position.asked) or position.asked or 1
    # Any other vector is taken for several items of that row, such as its tokens.
    return count == 1 and (not items.ndim or any(items is leaf for leaf in leaves(args[:1])))


class CollectAccumulator(RowStore):
    def __init__(self, collect: Collect) -> None:
        super().__init__()
        self._collect = collect

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        items = self._collect.fn(*args, **kwargs)
        if _is_squeezed(items, position, args):
            items = items[None]
        is_listed = isinstance(items, list | tuple | Tensor | np.ndarray)
        if not is_listed or not getattr(items, "ndim", 1):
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
            self._keep(position, *stacked(items))
        else:
            self._keep(position, None, [items])

    def state(self) -> list[Chunk]:
        return self._host_chunks()

    def compute(self, states: Sequence[list[Chunk]]) -> Any:
        chunks = [chunk for state in states for chunk in state]
        compute = self._collect.compute
        items = DatasetOrder(chunks).listed(_items(each, compute is not None) for each in chunks)
        return items if compute is None else plain(compute(items))

    def caveats(self, states: Sequence[list[Chunk]]) -> Iterator[Caveat]:
        return order_caveats([chunk for state in states for chunk in state])


def _items(chunk: Chunk, tensors: bool) -> Iterable[Any]:
    """A chunk's items, as plain values unless `tensors`. A vector gives numbers either way."""
    if not tensors or (chunk.form is None and chunk.columns[0].ndim == 1):
        columns = [plain(column) for column in chunk.columns]
    else:
        columns = [_rows_of(column) for column in chunk.columns]
    if chunk.form in (None, COLUMN):
        return list(columns[0])
    return (chunk.form.filled(iter(row)) for row in zip(*columns, strict=True))


def _rows_of(column: Column) -> Sequence[Any]:
    """What `unbind` gives, without autograd's record of each view, which would double its size."""
    if not isinstance(column, Tensor):
        return list(column)
    if column.ndim > 1 and column.numel():
        return column.flatten(0, 1).unsafe_split(column.shape[1])
    return [row.data for row in column.unbind()]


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


class _WholeState(NamedTuple):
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
        call = args, kwargs
        self._keep_all(self._splitter.split(position, call, position.asked, position.squares))

    def _keep_all(self, batches: list[Split]) -> None:
        for position, _, form, columns in batches:
            self._keep(position, form, columns)

    def state(self) -> _WholeState:
        self._keep_all(self._splitter.rest())
        return _WholeState(self._host_chunks(), self._splitter.readings)

    def compute(self, states: Sequence[_WholeState]) -> Any:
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

    def caveats(self, states: Sequence[_WholeState]) -> Iterator[Caveat]:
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
