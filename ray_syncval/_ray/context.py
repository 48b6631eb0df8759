"""What the calls in a rank's loop share. Importing it imports no Ray.

`validate` and its siblings are plain functions, so they look the context up here, once, and pass
on what is in it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from ray_syncval._base.libraries import is_instance
from ray_syncval._base.limits import Limits
from ray_syncval._data.share import Origin
from ray_syncval._distributed.channel import Connection
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._validation.loop import PassObserver
from ray_syncval._validation.run import PassOptions

# The attributes of a shard that hold its `Origin`, and a reference to the dataset behind it.
ORIGIN_MARK, DATASET_MARK = "_syncval_origin", "_syncval_dataset"
_BATCH_SIZE = 256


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
        return _batches(data) if is_instance(data, "ray.data", "DataIterator", "Dataset") else data

    @contextmanager
    def recording_reads(self) -> Iterator[list[Origin]]:
        self._reads = []
        try:
            yield self._reads
        finally:
            self._reads = None

    def note_read(self, origin: Origin) -> None:
        if self._reads is not None:
            self._reads.append(origin)


def origin_of(data: Any) -> Origin | None:
    """Where `data` comes from, or None if that is not Ray Data."""
    marked: Origin | None = getattr(data, "__dict__", {}).get(ORIGIN_MARK)
    if marked is not None:
        return marked
    if is_instance(data, "ray.data", "Dataset"):
        return Origin("given", "whole")
    if is_instance(data, "ray.data.iterator", "DataIterator", "_IterableFromIterator"):
        return Origin("given", "unknown")
    return None


def _batches(shard: Any) -> Iterator[dict[str, Any]]:
    """Dict batches with tensors for numbers. `iter_torch_batches` would fail on text columns."""
    for batch in shard.iter_batches(batch_size=_BATCH_SIZE, batch_format="numpy"):
        yield {
            name: torch.from_numpy(np.array(column))
            if column.dtype.kind in "biuf"
            else list(column)
            for name, column in batch.items()
        }


class LoopSession(Protocol):
    """What a loop has only under one of our trainers."""

    def log(self, values: Mapping[str, Any]) -> None: ...

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]: ...

    def note_scored(self, model: object) -> None: ...

    def reduce(
        self, exchange: Exchange, values: Mapping[str, Any], rules: Any, data_parallel: Any = None
    ) -> dict[str, Any]: ...


@dataclass(frozen=True)
class RankContext:
    """A worker of our trainers has one for each run. The default serves any other process."""

    connection: Connection = field(default_factory=Connection)
    limits: Limits = field(default_factory=Limits)
    sources: RaySources = field(default_factory=RaySources)
    layout: RunLayout | None = None
    session: LoopSession | None = None

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]:
        return self.session.observers(options, model) if self.session else []

    def exchange(self, call: str, **limits: float | None) -> Exchange:
        """The exchanges of one public call, which may have limits of its own."""
        exchange = Exchange(call, self.connection.channel(), self.limits)
        exchange.override_limits(**limits)
        return exchange


_context = RankContext()


def current_context() -> RankContext:
    return _context


def training_config() -> Mapping[str, Any] | None:
    """The config of the training function that is running, under any of Ray Train's trainers."""
    from ray.train.v2._internal.execution.context import get_train_context

    try:
        return get_train_context().train_run_context.train_loop_config or {}
    except RuntimeError:
        return None


def set_context(context: RankContext) -> None:
    global _context
    _context = context
