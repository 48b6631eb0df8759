"""Reads a Ray Dataset's shard for validation, without the rows lost that make shards equal.

Ray's streaming split cannot give that. So the split's coordinator runs the dataset to its end, and
each rank takes a range of the rows.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

import pandas as pd
import ray

from ray_syncval._data.share import Origin
from ray_syncval._ray.context import DATASET_MARK
from ray_syncval._ray.worker.splits import DROP_LAST, TOO_FEW, Split, even_sizes
from ray_syncval._tensors.batches import count_rows

# A larger dataset is left to stream, so as not to fill the object store.
_MOST_BYTES = 2 * 2**30
_Blocks = list[tuple[Any, int]]  # Each one's reference and rows.


def _run_once(coordinator: Any, dataset: Any, read: int, ranks: int) -> _Blocks | None:
    """In the coordinator. All ranks get the blocks of one run, so their order is the same."""
    lock, runs = vars(coordinator).setdefault("_syncval_runs", (threading.Lock(), {}))
    with lock:
        if read not in runs:
            runs[read] = [_blocks_of(dataset)] * ranks
        blocks: _Blocks | None = runs[read].pop()
        return blocks


def _blocks_of(dataset: Any) -> _Blocks | None:
    blocks: _Blocks = []
    size = 0
    bundles, *_, executor = dataset.iterator()._to_ref_bundle_iterator()
    for bundle in bundles:
        blocks += zip(bundle.block_refs, (each.num_rows for each in bundle.metadata), strict=True)
        if (size := size + bundle.size_bytes()) > _MOST_BYTES:
            if executor is not None:
                executor.shutdown(force=True)
            return None
    return blocks


class Shard:
    """This rank's shard of one dataset, over all of its reads."""

    def __init__(self, iterator: Any, origin: Origin) -> None:
        self.origin = origin
        self.iterator = iterator
        self.is_too_large = False
        self._runs = 0

    def blocks(self, ranks: int) -> _Blocks | None:
        """All of the dataset, for a read that every rank makes. None if we cannot have that."""
        if (dataset := vars(self.iterator).get(DATASET_MARK)) is None or self.is_too_large:
            return None
        self._runs += 1
        call = self.iterator._coord_actor.__ray_call__
        blocks: _Blocks | None = ray.get(call.remote(_run_once, dataset, self._runs, ranks))
        self.is_too_large = blocks is None
        return blocks


class ShardSplit(Split):
    """`usual` starts the read that Ray gives, and `make` is its method for a shard's batches."""

    def __init__(
        self,
        shard: Shard,
        options: Mapping[str, Any],
        usual: Callable[[], Iterator[Any]],
        make: Callable[..., Any],
        rank: int,
        ranks: int,
    ) -> None:
        self.usual, self._make = usual, make
        self.rank, self.ranks = rank, ranks
        self._shard = shard
        self._options = options
        self._blocks: _Blocks = []
        self._whole: int | None = None
        self._size: int | None = options.get("batch_size", 256)
        # The rows of each run of equal batches, and the size of those.
        self._runs: list[tuple[int, int | None]] | None = None
        self.divides = ranks == 1

    def make_even(self, done: int) -> bool:
        size = self._size
        if done or size is None or self._options.get("drop_last") or not self.make_lossless():
            return False
        assert self._whole is not None
        batches = -(-self._whole // (self.ranks * size))
        sizes = even_sizes(self._whole, batches, self.ranks) if batches else None
        if sizes is None:
            self.obstacle, self._runs = TOO_FEW, None
            return False
        self.sizes = sizes[self.rank]
        self._runs = [(sum(same), size) for size, same in groupby(self.sizes)]
        return True

    def make_lossless(self) -> bool:
        """Every row, in the batches that were asked for. Ranks may then differ by a batch."""
        if (blocks := self._shard.blocks(self.ranks)) is None:
            return False
        self._blocks, self._whole = blocks, sum(rows for _, rows in blocks)
        self.divides = self._whole % self.ranks == 0
        own = len(range(self.rank, self._whole, self.ranks))
        self._runs = [(own, self._size)]
        return True

    def read(self) -> Iterator[Any]:
        if self._runs is None or self._whole is None:
            for batch in self.usual():
                rows = None if self.rows is None else count_rows(batch)
                self.rows = None if rows is None or self.rows is None else self.rows + rows
                yield batch
            return
        each, spare = divmod(self._whole, self.ranks)
        start, self.rows = self.rank * each + min(self.rank, spare), sum(n for n, _ in self._runs)
        for rows, size in self._runs:
            options = {**self._options, "batch_size": size, "local_shuffle_buffer_size": None}
            yield from self._make(self._shard_of(start, start + rows), **options)
            start += rows
        self._blocks = []

    def _shard_of(self, start: int, stop: int) -> Any:
        """A shard of these rows, so that Ray's own code formats, collates and moves its batches."""

        def batch_iterator(references: Iterator[Any], **options: Any) -> Any:
            batches = type(shard)._create_batch_iterator(shard, references, **options)
            batches._prefetch_blocks = iter  # They are blocks already, and not bundles of them.
            return batches

        shard = copy.copy(self._shard.iterator)
        shard._checkpointer = shard._active_epoch = None
        shard._create_batch_iterator = batch_iterator
        _, *rest = shard._to_ref_bundle_iterator()  # Ray's versions differ in the rest.
        shard._to_ref_bundle_iterator = lambda: (self._pieces(start, stop), *rest)
        return shard

    def _pieces(self, start: int, stop: int) -> Iterator[Any]:
        for reference, rows in self._blocks:
            first, end = max(start, 0), min(stop, rows)
            if end - first == rows > 0:
                yield reference
            elif first < end:
                piece: Any = ray.get(reference)[first:end]  # Of an Arrow table, or a DataFrame.
                is_pandas = isinstance(piece, pd.DataFrame)
                yield ray.put(piece.reset_index(drop=True) if is_pandas else piece)
            start, stop = start - rows, stop - rows

    def fault(self) -> str | None:
        origin = self._shard.origin
        begins = f"The loop validates on the dataset {origin.name!r}"
        if self._options.get("drop_last"):
            return f"{begins} by a call that {DROP_LAST.format('its last rows')}"
        if self.has_repeated:
            return (
                f"{begins}, and gathers tensors that must have one shape on all ranks. So up to "
                f"{self.ranks - 1} rows are in them twice. Gather with all_gather_object."
            )
        if self.is_even or self.divides or origin.split != "equal":
            return None
        if self._shard.is_too_large:
            cause = "It is too large to be split evenly. Name it in `exact_datasets`."
        elif self._size is None:
            cause = "Read it in batches of a given size."
        else:
            cause = self.obstacle
        return (
            f"{begins}, of which Ray drops up to {self.ranks - 1} rows to make the shards equal. "
            f"{cause}"
        )
