"""What a pass needs from any kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from ray_syncval._base.errors import SetupError, by_rank, odd_ranks
from ray_syncval._metrics.base import BatchPosition

# Runs a function on every rank, and returns one result for each seat, in order.
Gather = Callable[[Callable[[], Any]], list[Any]]
# The fact that every kind of share gives first.
SPLIT = "how the data is split"


class Share(ABC):
    """This rank's share of the data, for one pass."""

    # How many batches this rank will score, if that is known.
    length: int | None = None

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
    lap, seat = divmod(batch, size)
    return size - 1 - seat if lap % 2 else seat


def owned(count: int, rank: int, size: int) -> Iterator[int]:
    """This rank's batches out of `count`, in order. Batch 0 is always rank 0's.

    The deal evens out data that is sorted by length, either way. A batch goes with its mirror
    image from the other end, so a steady rise cancels. A long tail does not, so the rank that gets
    the outermost pair gets the innermost one of each later lap. Spare batches are the middle ones.
    """
    edge = count // (2 * size) * size
    if not edge:
        return (batch for batch in range(count) if owner(batch, size) == rank)
    seat = size - 1 - rank
    later = range(size + seat, edge, size)
    middle = range(edge + seat, count - edge, size)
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
