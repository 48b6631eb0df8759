"""What a pass needs from any metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat


class NoData(SetupError):
    """A metric had nothing to score."""


class Trace(NamedTuple):
    """What a batch's values show of where its rows came from, after a collate of the user's."""

    # For each row, the place of its sample. None if the rows were moved, and cannot be followed.
    places: Sequence[int] | None
    proven: Sequence[bool]  # For each row, whether no other sample fits it.
    telling: bool  # Whether another order of the rows would have shown.


class BatchPosition(NamedTuple):
    """Where a batch lies in the whole data."""

    order: tuple[int, int]  # Sorts all ranks' batches as one process would meet them.
    # The dataset indices, where there are any, in the order of the batch as far as that is known.
    rows: Sequence[Any] | None = None
    trace: Trace | None = None  # None if the collate is one that keeps its samples' order.


# Gets a batch's position, and a float64 total and weight for each of its rows, on the device of
# the values. Both are None if the values cannot be traced to rows. It must not change them.
RowSink = Callable[[BatchPosition, Tensor | None, Tensor | None], None]


class Accumulator(ABC):
    """One metric's state on one rank, during one pass."""

    @property
    def at_root(self) -> bool:
        """States that grow with the rows go to rank 0 alone, which sends back only the result."""
        return False

    @property
    def merges(self) -> bool:
        """Whether it has a `merge`."""
        return False

    def merge(self, states: Sequence[Any]) -> Any:
        """One state that gives the same bits and caveats as those of some consecutive ranks."""
        raise NotImplementedError

    def held_bytes(self) -> int:
        """A lower bound on the size of such a state, so that a pass over the limit ends early."""
        return 0

    def settings(self) -> str:
        """What must be the same on every rank for the states to belong together, in words."""
        return ""

    def observe_rows(self, sink: RowSink) -> bool:
        """Tell `sink` of each later batch, if the score is all rows' totals over their weights."""
        return False

    def caveats(self, states: Sequence[Any]) -> Iterable[Caveat]:
        """Why the result that `compute` has just given for these states may be wrong."""
        return ()

    @abstractmethod
    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        """Take in one batch."""

    @abstractmethod
    def state(self) -> Any:
        """What this rank has seen, in host memory."""

    @abstractmethod
    def compute(self, states: Sequence[Any]) -> Any:
        """The plain result of all ranks' states."""


# Makes an empty accumulator for anything that `validate` takes as a metric.
Build = Callable[[Any], Accumulator]


class Metric(ABC):
    """One of our own descriptions of what to score. It holds no state."""

    @abstractmethod
    def _accumulator(self, build: Build) -> Accumulator:
        """An empty state. A metric that is made of others gets theirs from `build`."""


def require_callable(owner: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function) and (name in ("fn", "key") or function is not None):
            raise SetupError(f"{owner}'s `{name}` must be a function, not {function!r}.")
