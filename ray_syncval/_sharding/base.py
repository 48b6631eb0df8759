"""What a pass needs from any kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ray_syncval._errors import SyncValError, by_rank
from ray_syncval._metrics.base import Place

# Runs a function on every rank, and returns all the results in rank order.
Ask = Callable[[Callable[[], Any]], list[Any]]
# The fact that every kind of share gives first.
SPLIT = "how the data is split"


class Share(ABC):
    """This rank's share of the data, for one pass."""

    # How many batches this rank will score, if that is known.
    length: int | None = None

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """What must be the same on every rank before the pass, in words."""

    def settle(self, facts: Sequence[dict[str, str]], ask: Ask) -> None:
        """Refuse, on every rank, unless the ranks' facts agree."""
        require_same(facts)

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[Place, Any]]: ...

    @abstractmethod
    def evidence(self) -> Any:
        """What this rank saw during the pass."""

    @abstractmethod
    def verify(self, evidence: Sequence[Any], ask: Ask) -> None:
        """Refuse, on every rank, if the evidence shows that rows were lost or counted twice."""


def owner(batch: int, size: int) -> int:
    """The rank that scores a batch. Dealing back and forth evens out data sorted by length."""
    lap, seat = divmod(batch, size)
    return size - 1 - seat if lap % 2 else seat


def owned(count: int, rank: int, size: int) -> Iterator[int]:
    """The batches, out of `count`, whose owner is `rank`."""
    for start in range(0, count, size):
        batch = start + owner(start + rank, size)
        if batch < count:
            yield batch


def require_same(facts: Sequence[dict[str, str]]) -> None:
    for topic in facts[0]:
        found = [each.get(topic, "none") for each in facts]
        if found.count(found[0]) != len(found):
            raise disagreement(topic, by_rank(found))


def disagreement(topic: str, detail: str) -> SyncValError:
    return SyncValError(
        f"The ranks hold different validation data. They differ in {topic} ({detail}). "
        "Give every rank the same data: an unseeded `random_split`, or any other unseeded split or "
        "shuffle, gives each rank other rows, so seed it. If each rank holds its own share on "
        "purpose, pass presharded=True."
    )
