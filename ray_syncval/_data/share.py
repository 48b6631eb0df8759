"""What a pass needs from any kind of data, and the count of its rows against the user's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any, Literal, Protocol

from ray_syncval._base.errors import SetupError, by_rank, odd_ranks
from ray_syncval._base.warn import warn
from ray_syncval._metrics.base import BatchPosition


@dataclass(frozen=True)
class DataOptions:
    """The options of `validate` that concern the data."""

    presharded: bool | None = None
    expected_rows: int | None = None
    max_batches: int | None = None

    def check(self) -> None:
        if self.presharded not in (None, True, False):
            raise SetupError(f"`presharded` must be True, False or None, not {self.presharded!r}.")
        for name in ("expected_rows", "max_batches"):
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_count and value > 0):
                raise SetupError(f"`{name}` must be a whole number above 0 or None, not {value!r}.")

    def facts(self) -> dict[str, str]:
        """Those given, which must be the same on every rank."""
        given = {"expected_rows": self.expected_rows, "max_batches": self.max_batches}
        return {"their options": ", ".join(f"{k}={v}" for k, v in given.items() if v) or "none"}


@dataclass(frozen=True)
class Origin:
    """How the rows of a Ray Dataset came to this rank."""

    name: str
    # "equal" is Ray's default split, which drops rows. "whole" is not split at all.
    split: Literal["exact", "equal", "whole", "unknown"]
    drop_last: bool = False


class Sources(Protocol):
    def unwrapped(self, data: Any) -> Any:
        """The loader inside a wrapper that only moves batches, or else `data` itself."""

    def origin_of(self, data: Any) -> Origin | None:
        """Where `data` comes from, or None if the launcher did not split it."""

    def batches_of(self, data: Any) -> Iterable[Any]:
        """The batches of data that has an origin."""

    def recording_reads(self) -> AbstractContextManager[list[Origin]]:
        """A list that receives the origin of each shard whose reading begins, however hidden."""


# Runs a function on every rank, and returns one result for each dp_rank, in order.
Gather = Callable[[Callable[[], Any]], list[Any]]
# The fact that every kind of share gives first.
SPLIT = "how the data is split"


class Share(ABC):
    """This rank's share of the data, for one pass."""

    # How many batches this rank will score, if that is known.
    length: int | None = None
    # Whether anybody needs to know where a collate has put each row.
    follows_rows = True

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """What must be the same on every rank before the pass, in words."""

    def settle(self, facts: Sequence[dict[str, str]], gather: Gather) -> None:
        """Refuse, on every rank, unless the ranks' facts agree."""
        require_same(facts)

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]: ...

    @abstractmethod
    def count(self, target: Any) -> None:
        """Take the target of the batch that was yielded last, or None if `step` skipped it."""

    def identity(self) -> str | None:
        """A name for the rows scored, whatever the batch and world size. None without indices."""
        return None

    @abstractmethod
    def evidence(self) -> Any:
        """What this rank saw during the pass."""

    @abstractmethod
    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        """Refuse, on every rank, if the evidence shows that rows were lost or counted twice."""


def owner(batch: int, size: int) -> int:
    """The rank that scores a batch when their number is unknown: they are dealt back and forth."""
    lap, dp_rank = divmod(batch, size)
    return size - 1 - dp_rank if lap % 2 else dp_rank


def owned(count: int, rank: int, size: int) -> Iterator[int]:
    """This rank's batches out of `count`, in order. Batch 0 is always rank 0's.

    The deal evens out data that is sorted by length, either way. A batch goes with its mirror
    image from the other end, so a steady rise cancels. A long tail does not, so the rank that gets
    the outermost pair gets the innermost one of each later lap. Spare batches are the middle ones.
    """
    edge = count // (2 * size) * size
    if not edge:
        return (batch for batch in range(count) if owner(batch, size) == rank)
    dp_rank = size - 1 - rank
    later = range(size + dp_rank, edge, size)
    middle = range(edge + dp_rank, count - edge, size)
    mirrored = (count - 1 - batch for batch in chain(reversed(later), [rank]))
    return chain([rank], later, middle, mirrored)


def require_same(facts: Sequence[dict[str, str]]) -> None:
    for topic in facts[0]:
        found = [each.get(topic, "none") for each in facts]
        if found.count(found[0]) != len(found):
            raise disagreement(topic, by_rank(found), odd_ranks(found))


def disagreement(topic: str, detail: str, ranks: Sequence[int]) -> SetupError:
    return SetupError(
        f"The ranks hold different validation data. They differ in {topic} ({detail}). "
        "Give every rank the same data: an unseeded `random_split`, or any other unseeded split or "
        "shuffle, gives each rank other rows, so seed it alike on all ranks. If each rank holds "
        "its own share on purpose, pass presharded=True.",
        ranks=ranks,
    )


WHOLE_LOADER = (
    "Give every rank a loader over the whole dataset, with no sampler or Subset that splits it, "
    "and pass presharded=False."
)
_UNCOUNTED = (
    "The validation rows cannot be counted: the loader does not say how many a batch has, and "
    "the target has no one length."
)


def total_of(counts: Iterable[int | None]) -> int | None:
    """The sum, unless a count is unknown."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def unconfirmed(total: int | None, hint: str = "") -> str:
    """The warning for presharded data that nothing vouches for."""
    doubt = (
        "nothing shows that the ranks' shares hold every row once. Libraries drop or repeat rows "
        f"to make shares equal.{hint}"
    )
    if total is None:
        return (
            f"{_UNCOUNTED} With presharded=True, {doubt} Have `step` return a target with one "
            "item for each row, and pass expected_rows."
        )
    return (
        f"The presharded validation data gave {total} rows in all, and {doubt} Pass expected_rows "
        "with the number of rows that the data should have, and any other count is refused. "
        "To SyncValTrainer, that is val_expected_rows."
    )


def check_total(total: int | None, doubt: str | None, options: DataOptions, dp_rank: int) -> None:
    """Refuse another total than the expected one. With none expected, give the `doubt`."""
    expected = options.expected_rows
    if expected is not None and total is not None:
        if total != expected:
            raise _miscount(total, expected, options)
    elif dp_rank == 0 and expected is not None:
        warn(
            f"{_UNCOUNTED} So expected_rows={expected} was not checked. Have `step` return a "
            "target with one item for each row.",
            name="uncounted-rows",
        )
    elif dp_rank == 0 and doubt:
        warn(doubt, name="unconfirmed-rows")


def _miscount(total: int, expected: int, options: DataOptions) -> SetupError:
    if total > expected:
        cause = "Look for a sampler that pads, and for ranks or workers that read the same rows."
    elif options.max_batches is not None:
        cause = f"Only the rows of the first {options.max_batches} batches count (max_batches)."
    else:
        cause = "Look for drop_last=True, which some libraries turn on themselves: set it to False."
    return SetupError(
        f"The validation data gave {total} rows, but expected_rows is {expected}. {cause}"
    )


def warn_of_drop_last(dropped: int | None, rows: int | None) -> None:
    lost = f"the last {dropped} of its {rows} rows" if dropped else "the rows of a last short batch"
    warn(
        f"The validation loader has drop_last=True, so {lost} are not scored. Set drop_last=False.",
        name="drop-last",
    )


def drop_last_error() -> SetupError:
    return SetupError(
        "With presharded data, drop_last=True would drop other rows at each world size. "
        "Set drop_last=False for the validation data."
    )


def warn_of_repeats() -> None:
    # No count, which would differ from pass to pass and so be logged again.
    warn(
        "The validation sampler repeats rows, as one with replacement does, and each counts as "
        "often as it is drawn. To score every row once, remove the sampler.",
        name="repeated-rows",
    )
