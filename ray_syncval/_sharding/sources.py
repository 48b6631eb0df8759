"""What a pass must be told about data that a launcher, such as Ray, has wrapped or split."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol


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
