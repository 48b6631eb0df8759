"""Notices where a loop evaluates on its own share of the data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, wraps
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import BatchSampler, DataLoader

from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._base.warn import Caveat
from ray_syncval._data.share import Origin
from ray_syncval._ray.contract import callers, variables

_METRICS = '{"val_loss": nn.CrossEntropyLoss()}'
_WRONG = (
    "Its scores are not exact, whatever it does with all_reduce or WeightedBy, and may rank "
    "trials and epochs wrongly."
)
_UNLESS_TRIMMED = (
    "A score is not exact unless it is worked out from one value for each row, passed through "
    "Accelerate's gather_for_metrics."
)
_LOADER_FIX = (
    "For exact scores, leave the loop as it is and give the trainer the data and your metrics:\n"
    f"    SyncValTrainer(..., val_data=val_loader, val_metrics={_METRICS})\n"
    "or report what this returns in the loop:\n"
    f"    ray_syncval.validate(model, val_loader, {_METRICS})\n"
)
_ACCELERATE_FIX = (
    "For exact scores, report what this returns, on a loader that Accelerate has not prepared:\n"
    f"    ray_syncval.validate(model, val_loader, {_METRICS})\n"
)


class LoaderRead(NamedTuple):
    """One rank's part of a distributed loader."""

    whole: int  # The rows in the dataset.
    batch_size: int
    dp_rank: int  # The sampler's rank.
    named: int  # The rows that the sampler names, and those that reach the loop.
    rows: int
    by_accelerate: bool = False


class ShardRead(NamedTuple):
    """A shard of a Ray Dataset."""

    name: str
    split: str
    drop_last: bool


Read = LoaderRead | ShardRead


def split_faults(reads: Sequence[Sequence[Read]], dataset_rows: Mapping[str, int]) -> list[Caveat]:
    """`reads` has one entry for each rank."""
    loaders: dict[tuple[int, int], dict[int, LoaderRead]] = defaultdict(dict)
    shards: dict[ShardRead, None] = {}
    for read in (read for own in reads for read in own):
        if isinstance(read, LoaderRead):
            loaders[read.whole, read.batch_size][read.dp_rank] = read
        else:
            shards[read] = None
    faults = [fault for dp_size in loaders.values() for fault in _of_loader([*dp_size.values()])]
    for shard in shards if len(reads) > 1 else ():
        faults += _of_shard(shard, dataset_rows.get(shard.name), len(reads))
    return faults


def _of_loader(parts: Sequence[LoaderRead]) -> Iterator[Caveat]:
    whole, size = parts[0].whole, parts[0].batch_size
    fix = _ACCELERATE_FIX if parts[0].by_accelerate else _LOADER_FIX
    rows, named = sum(part.rows for part in parts), sum(part.named for part in parts)
    last = min(part.rows % size or size for part in parts)
    # Batches of one size have one weight, even if that is not the size asked for.
    is_short = last < size and any(part.rows != last for part in parts)
    found = f"{rows} rows read, {whole} in the set"
    found += f", and a last batch of {last} where the others have up to {size}" if is_short else ""
    if rows != whole or named != whole:
        causes = ["counts some rows twice"] * (named > whole) + ["leaves rows out"] * (
            rows < max(named, whole)
        )
        drop = "Set drop_last=False on that loader. " if rows < named else ""
        verdict = _UNLESS_TRIMMED if parts[0].by_accelerate and rows > whole else _WRONG
        yield Caveat(
            "inexact-validation",
            f"The loop validates on a distributed loader that {' and '.join(causes)}: {found}. "
            f"{verdict} {drop}{fix}",
        )
    elif is_short:
        yield Caveat(
            "short-batch",
            f"The loop validates on a distributed loader that ends in a short batch: {found}. "
            "If it takes a mean of batch means, which ray_syncval cannot see, those rows "
            f"count too much and its scores are not exact. {fix}",
        )


def _of_shard(shard: ShardRead, whole: int | None, ranks: int) -> Iterator[Caveat]:
    if shard.split == "equal" and whole is None:
        found = f"Ray splits into equal shards by dropping up to {ranks - 1} of its rows"
        verdict = f"Unless its rows divide by {ranks}, the loop's scores are not exact."
    elif shard.split == "equal" and whole and whole % ranks:
        found = (
            f"Ray splits into equal shards: {whole - whole % ranks} rows read, {whole} in the set"
        )
        verdict = _WRONG
    elif shard.drop_last and shard.split != "whole":
        found, verdict = "it reads with drop_last=True", "That leaves out each rank's last rows."
    else:
        return
    yield Caveat(
        "inexact-validation",
        f"The loop validates on the dataset {shard.name!r}, which {found}. {verdict} For exact "
        "scores, leave the loop as it is and give the trainer that name and your metrics:\n"
        f"    SyncValTrainer(..., val_data={shard.name!r}, val_metrics={_METRICS},\n"
        '                   val_step=lambda model, batch: (model(batch["x"]), batch["y"]))\n',
    )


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
