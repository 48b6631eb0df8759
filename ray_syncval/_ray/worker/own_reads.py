"""Notices where a loop evaluates on its own share of the data, without changing what it reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, wraps
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import BatchSampler, DataLoader

from ray_syncval._base.optional import is_instance
from ray_syncval._base.patching import replaced
from ray_syncval._ray.stack import callers, variables
from ray_syncval._ray.worker.split_faults import LoaderRead, Read, ShardRead
from ray_syncval._sharding.sources import Origin

_READING = "_syncval_reading"
# Models are looked for among the variables of this many frames above a read.
_DEPTH = 12


@dataclass
class _Use:
    """What the loop has done with one loader or shard."""

    read: Read
    trains: bool = False


class _Reading:
    """One run through it."""

    def __init__(self, owner: "OwnReads", use: _Use, batches: int | None) -> None:
        self.use = use
        self.batches = batches
        self.taken = 0
        self.with_gradients = False
        self._owner = owner

    def before_batch(self) -> None:
        if not self.use.trains:
            self._owner.look_at(self)

    def after_batch(self) -> None:
        self.taken += 1
        if self.taken == self.batches:  # A loop that looks at a few batches computes no score.
            self._owner.finished(self.use)


class OwnReads:
    """Data is evaluated on if it is read to its end with gradients off or a model in eval mode.

    It is training data for good once it is read in any other way, or an optimizer steps meanwhile.
    """

    def __init__(
        self, models: Callable[[], Iterable[nn.Module]], in_framework: Callable[[], bool]
    ) -> None:
        self._models = models
        self._in_framework = in_framework
        self._loaders: WeakKeyDictionary[object, _Use] = WeakKeyDictionary()
        self._shards: dict[Origin, _Use] = {}
        self._evaluated: dict[Read, _Use] = {}
        self._latest: _Reading | None = None

    def evaluated(self) -> list[Read]:
        self._latest = None
        return [read for read, use in self._evaluated.items() if not use.trains]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(register_optimizer_step_post_hook(self._on_step))
            for kind in _loader_classes(DataLoader):
                undo.enter_context(replaced(kind, __iter__=self._noticing(kind.__iter__)))
            yield

    def watch_shard(self, origin: Origin, batches: Iterator[Any]) -> Iterator[Any]:
        self._latest = None
        if self._is_checked_elsewhere():
            yield from batches
            return
        read = ShardRead(origin.name, origin.split, origin.drop_last)
        reading = _Reading(self, self._shards.setdefault(origin, _Use(read)), None)
        for batch in batches:
            reading.before_batch()
            reading.after_batch()
            yield batch
        reading.batches = reading.taken
        self.finished(reading.use)

    def look_at(self, reading: _Reading) -> None:
        self._latest = reading
        if torch.is_grad_enabled():
            # A loop may switch to eval mode only once it has a batch, and Ray's loader reads one
            # ahead, so look at the third.
            is_time = reading.taken == min(2, (reading.batches or 1) - 1)
            if is_time and not self._has_model_in_eval_mode():
                reading.use.trains = True
            reading.with_gradients = True

    def finished(self, use: _Use) -> None:
        if not use.trains:
            self._evaluated[use.read] = use

    def _on_step(self, *_: object) -> None:
        reading = self._latest
        # After a reading's end the step is another loader's, unless its only batch was prefetched.
        if (
            reading
            and reading.with_gradients
            and (reading.batches == 1 or reading.taken != reading.batches)
        ):
            reading.use.trains = True

    def _has_model_in_eval_mode(self) -> bool:
        nearby: list[Any] = []
        for frame in islice(callers(), _DEPTH):
            values = variables(frame)
            nearby += values
            if values and frame.f_code.co_varnames[:1] == ("self",):
                nearby += _attributes(values[0])
        models = [*self._models(), *(v for v in nearby if issubclass(type(v), nn.Module))]
        return any(map(_is_in_eval_mode, models))

    def _is_checked_elsewhere(self) -> bool:
        modules = (str(frame.f_globals.get("__name__")) for frame in callers())
        return (
            any(name.startswith("ray_syncval._validation.") for name in modules)
            or self._in_framework()
        )

    def _noticing(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(original)
        def __iter__(loader: Any) -> Any:
            iterator = original(loader)
            with suppress(Exception):  # Somebody's loader may be anything, and must still work.
                self._watch_loader(loader, iterator)
            return iterator

        return __iter__

    def _watch_loader(self, loader: Any, iterator: Any) -> None:
        self._latest = None
        is_elsewhere = self._is_checked_elsewhere()
        if (read := _read_of(loader)) is None:
            return
        use = self._loaders.setdefault(loader, _Use(read))
        use.read = read
        is_watched = not (use.trains or is_elsewhere)
        if is_watched and not hasattr(iterator, _READING):
            iterator.__class__ = _watched(iterator.__class__)
        if hasattr(iterator, _READING):  # Persistent workers come with the same iterator each time.
            batches = -(-read.rows // read.batch_size)
            setattr(iterator, _READING, _Reading(self, use, batches) if is_watched else None)


def _read_of(loader: Any) -> LoaderRead | None:
    """What this rank will read, or None if the loader is not distributed."""
    batcher = loader.batch_sampler
    if is_instance(batcher, "accelerate.data_loader", "BatchSamplerShard"):
        return _accelerates_read(batcher)
    sampler = loader.sampler if batcher is None else batcher.sampler
    if getattr(sampler, "num_replicas", 1) < 2:
        return None
    size = 1 if batcher is None else batcher.batch_size
    rows = len(sampler) - (len(sampler) % size if batcher and batcher.drop_last else 0)
    # A sampler that wraps another has that one's rows for its dataset.
    whole = len(getattr(sampler, "dataset", loader.dataset))
    return LoaderRead(whole, size, sampler.rank, len(sampler), rows)


def _accelerates_read(shard: Any) -> LoaderRead:
    """Its batches are counted on a copy, since reading the sampler itself may draw numbers."""
    whole, stand_in = len(shard.batch_sampler.sampler), copy(shard)
    stand_in.batch_sampler = BatchSampler(range(whole), shard.batch_size, shard.drop_last)
    size = shard.batch_size // (shard.num_processes if shard.split_batches else 1)
    rows = sum(map(len, stand_in))
    named = whole // shard.num_processes if shard.drop_last else rows
    return LoaderRead(whole, size, shard.process_index, named, rows, by_accelerate=True)


def _attributes(value: object) -> list[Any]:
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


def _loader_classes(kind: Any) -> set[Any]:
    """`kind` and those of its subclasses that iterate in their own way."""
    below = {found for child in kind.__subclasses__() for found in _loader_classes(child)}
    return below | {kind} if "__iter__" in vars(kind) else below


@cache
def _watched(kind: Any) -> type:
    """A subclass, so that the iterator keeps its type and attributes."""

    def __next__(self: Any) -> Any:
        reading = getattr(self, _READING)
        if reading is None:
            return kind.__next__(self)
        reading.before_batch()
        batch = kind.__next__(self)
        reading.after_batch()
        return batch

    return type(kind.__name__, (kind,), {"__next__": __next__, _READING: None})


def _is_in_eval_mode(model: nn.Module) -> bool:
    """A wrapper keeps its own mode if the loop switches the module inside it, so ask the layers."""
    if "_modules" not in vars(model):  # Its constructor has yet to call Module's.
        return False
    modes = [
        m.training for m in model.modules() if any(p.requires_grad for p in m.parameters(False))
    ]
    return bool(modes) and not any(modes)
