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

    # For each row, the place of its sample. None if rows were moved and cannot be followed.
    places: Sequence[int] | None
    proven: Sequence[bool]  # For each row, whether no other sample fits it.
    telling: bool  # Whether another order of the rows would have shown.
    samples: int
    rows: int  # The rows that the batch seems to have.
    # By its path, whether a list of n items that are each n long has one item for each sample.
    squares: Sequence[tuple[Any, bool | None]] = ()


# Given n, the batch's lists of n items that are each n long, and whether those items are rows.
Squares = Callable[[int], Iterable[tuple[Sequence[Any], bool | None]]]


class StepTrace(NamedTuple):
    """What a target that `step` has copied from its batch shows of the order of its rows."""

    moved: bool
    proven: bool  # Whether every row has a target of its own.
    telling: bool  # Whether any two differ.
    copied: bool = True  # If not, the target was worked out, and shows nothing.


class BatchPosition(NamedTuple):
    """Where a batch lies in the whole data."""

    order: tuple[int, int]  # Sorts all ranks' batches as one process would meet them.
    # The dataset indices, where there are any, in the order of the batch as far as that is known.
    rows: Sequence[Any] | None = None
    trace: Trace | None = None  # None if the collate is one that keeps its samples' order.
    step: StepTrace | None = None
    squares: Squares | None = None  # It answers only while the batch is being scored.

    @property
    def asked(self) -> int | None:
        """How many rows the batch should have."""
        if self.trace is not None:
            return self.trace.rows
        return None if self.rows is None else len(self.rows)

    @property
    def is_shuffled(self) -> bool:
        """Whether the batch is known not to be in the order of `rows`."""
        return self.trace is not None and self.trace.places is None


# Gets a batch's float64 totals and weights, on the device of the values, and must not change them.
# They follow the first dimension of the values, which need not be the rows.
RowSink = Callable[[Tensor, Tensor], None]


class Accumulator(ABC):
    """One metric's state on one rank, during one pass."""

    # States that grow with the rows go to rank 0 alone, which sends back only the result.
    at_root = False
    # Whether it needs each row's index, which takes time to find after a collate of the user's.
    follows_rows = False
    # Whether it takes 16-bit floats as they are. Others get a copy in 32 bits.
    widens = False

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
