"""Tells a pass of Ray's loaders and dataset shards, without importing Ray."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ray_syncval._base.optional import is_instance
from ray_syncval._sharding.sources import Origin

_MARK = "_syncval_origin"
_BATCH_SIZE = 256
Watch = Callable[[Origin, Iterator[Any]], Iterator[Any]]


class RaySources:
    def __init__(self) -> None:
        self._reads: list[Origin] | None = None

    def unwrapped(self, data: Any) -> Any:
        while is_instance(data, "ray.train.torch.train_loop_utils", "_WrappedDataLoader"):
            data = data._dataloader
        return data

    def origin_of(self, data: Any) -> Origin | None:
        return origin_of(data)

    def batches_of(self, data: Any) -> Iterable[Any]:
        return _batches(data) if _has_rows(data) else data

    @contextmanager
    def recording_reads(self) -> Iterator[list[Origin]]:
        self._reads = []
        try:
            yield self._reads
        finally:
            self._reads = None

    def mark(self, shard: Any, origin: Origin, watch: Watch | None = None) -> None:
        """Make a shard and its batch iterables tell their origin, and pass through `watch`."""
        if _MARK in vars(shard):
            return
        setattr(shard, _MARK, origin)
        make_batches = shard._iter_batches

        def marked_batches(**options: Any) -> Any:
            batches = make_batches(**options)
            own = replace(origin, drop_last=bool(options.get("drop_last")))
            start = batches.iterator_gen

            def read() -> Iterator[Any]:
                if self._reads is not None:
                    self._reads.append(own)
                yield from watch(own, start()) if watch else start()

            batches.iterator_gen = read
            setattr(batches, _MARK, own)
            return batches

        shard._iter_batches = marked_batches


def origin_of(data: Any) -> Origin | None:
    """Where `data` comes from, or None if that is not Ray Data."""
    marked: Origin | None = getattr(data, "__dict__", {}).get(_MARK)
    if marked is not None:
        return marked
    if is_instance(data, "ray.data", "Dataset"):
        return Origin("given", "whole")
    if is_instance(data, "ray.data.iterator", "DataIterator", "_IterableFromIterator"):
        return Origin("given", "unknown")
    return None


def _has_rows(data: Any) -> bool:
    """Whether `data` has yet to be asked for batches."""
    return is_instance(data, "ray.data", "DataIterator", "Dataset")


def _batches(shard: Any) -> Iterator[dict[str, Any]]:
    """Dict batches with tensors for numbers. `iter_torch_batches` would fail on text columns."""
    for batch in shard.iter_batches(batch_size=_BATCH_SIZE, batch_format="numpy"):
        yield {
            name: torch.from_numpy(np.array(column))
            if column.dtype.kind in "biuf"
            else list(column)
            for name, column in batch.items()
        }
