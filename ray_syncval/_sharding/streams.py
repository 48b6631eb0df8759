"""Shares of data that can only be read from start to end."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError, by_rank, odd_ranks
from ray_syncval._base.log import warn_once
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._sharding.base import SPLIT, Gather, Share, disagreement, owned, owner
from ray_syncval._sharding.loaders import refuse_copies
from ray_syncval._sharding.plan import hides_uneven_sampler
from ray_syncval._sharding.sketch import Sketch, alike, sketch, warn_if_blind
from ray_syncval._sharding.sources import Origin, Sources
from ray_syncval._tensors.values import leaves

# "dealt": every rank reads all batches and scores some. "own": it scores all that it reads.
# "root": every rank could read everything, but in no fixed order, so rank 0 scores it alone.
Mode = Literal["dealt", "own", "root"]
_MODES = {"dealt": "a whole stream", "own": "presharded", "root": "a whole Ray Dataset"}


class StreamShare(Share):
    def __init__(
        self, batches: Iterable[Any], rank: int, size: int, mode: Mode, sources: Sources
    ) -> None:
        self._sources = sources
        self._batches = batches
        self._rank = rank
        self._size = size
        self._mode = mode
        self._count = self._checksum = 0
        self._first: Sketch = []
        self._last: Any = None
        self._loader_workers = batches.num_workers if isinstance(batches, DataLoader) else 0
        self._scores: Callable[[int], bool] = lambda number: owner(number, size) == rank
        if isinstance(batches, Sequence):
            seat, seats = (rank, size) if mode == "dealt" else (0, 1)
            count, mine = len(batches), set(owned(len(batches), seat, seats))
            self.length = len(mine)
            # If it yields more than its length says, the rest must still be scored.
            self._scores = lambda number: number in mine or (number >= count and rank == 0)
        if mode == "own" and hides_uneven_sampler(batches):
            raise SetupError(
                "The stream reads a loader whose DistributedSampler repeats or drops rows to make "
                "the shares equal. Pass that loader itself, and do the stream's work in `step`."
            )
        if isinstance(batches, DataLoader) and batches.drop_last:
            if mode == "own" and size > 1:
                raise _drop_last_error()
            if rank == 0:
                warn_once(
                    "The validation loader has drop_last=True, so the rows of a last short batch "
                    "are not scored. Set drop_last=False to score all."
                )

    def facts(self) -> dict[str, str]:
        facts = {SPLIT: _MODES[self._mode]}
        if self._mode == "dealt" and isinstance(self._batches, Sequence):
            facts["the number of batches"] = str(len(self._batches))
        return facts

    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]:
        if self._mode == "root" and self._rank:
            return
        with self._sources.recording_reads() as reads:
            yield from self._read(reads)

    def _read(self, reads: list[Origin]) -> Iterator[tuple[BatchPosition, Any]]:
        dealt = self._mode == "dealt" and self._size > 1
        for number, batch in enumerate(self._batches):
            self._check_reads(reads)
            if number == 0:
                self._first = sketch(batch)
            elif number == 1 and self._loader_workers > 1:
                self._refuse_worker_copies(batch)
            self._count, self._last = number + 1, batch
            if not dealt:
                yield BatchPosition((self._rank, number)), batch
                continue
            # Reading a batch that is on a device would make the host wait for it.
            if number == 0 or all(getattr(leaf, "is_cpu", True) for leaf in leaves(batch)):
                self._checksum = zlib.crc32(repr(sketch(batch)).encode(), self._checksum)
            if self._scores(number):
                yield BatchPosition((0, number)), batch
        self._check_reads(reads)

    def _check_reads(self, reads: list[Origin]) -> None:
        while reads:
            refuse_loss(reads.pop(), self._size)

    def _refuse_worker_copies(self, second: Any) -> None:
        if self._first and alike(self._first, sketch(second)):
            raise SetupError(
                f"The loader's {self._loader_workers} workers each yield the same batches, so each "
                "row would count more than once. Split the IterableDataset with "
                "torch.utils.data.get_worker_info(), or set num_workers to 0 or 1."
            )

    def evidence(self) -> Any:
        if self._mode == "own":
            return self._first, sketch(self._last), self._count
        return f"{self._count} batches with checksum {self._checksum:08x}"

    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        if self._rank == 0 and self._size > 1 and self._mode != "root":
            warn_if_blind(self._first, self._count)
        if self._mode == "own" and self._size > 1:
            refuse_copies(evidence)
        elif self._mode == "dealt" and len(set(evidence)) > 1:
            raise disagreement("the batches that they read", by_rank(evidence), odd_ranks(evidence))


def refuse_loss(origin: Origin, size: int) -> None:
    """Refuse a Ray Dataset shard from which rows are missing."""
    if origin.drop_last:
        raise _drop_last_error()
    if origin.split == "equal" and size > 1:
        raise SetupError(
            f"Ray split the dataset {origin.name!r} into equal shards, which drops up to "
            f"{size - 1} of its rows. Pass exact_datasets=[{origin.name!r}] to SyncValTrainer."
        )


def _drop_last_error() -> SetupError:
    return SetupError(
        "drop_last=True on each rank's own share would drop other rows at each world size. "
        "Set drop_last=False for the validation data."
    )
