"""`Whole`: a function of all the rows at once."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import (
    Accumulator,
    BatchPosition,
    Build,
    Metric,
    NoData,
    require_callable,
)
from ray_syncval._metrics.columns import (
    Readings,
    Splitter,
    check_guesses,
    count_rows,
    guess_caveats,
)
from ray_syncval._metrics.metric_objects import accumulates_error, is_monai_metric, on_empty_copy
from ray_syncval._metrics.row_store import Chunk, DatasetOrder, RowStore, order_caveats
from ray_syncval._tensors.values import plain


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
