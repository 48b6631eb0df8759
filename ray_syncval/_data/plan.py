"""The batches of a map-style loader, as dataset indices, without shuffling or padding."""

import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ray_syncval._base.errors import SetupError
from ray_syncval._tensors.batches import plain

_NESTED = 8
# torchdata's samplers that yield what torch's do, and also keep their place.
_STATEFUL = {BatchSampler: "BatchSampler", DistributedSampler: "StatefulDistributedSampler"}


class EndlessSampler(SetupError):
    """A loader whose indices cannot be listed."""


@dataclass(frozen=True)
class Plan:
    """Batches, each made on demand, so that a plan over a range takes no memory."""

    units: Sequence[Any]  # Rows if there is a `batch_size`, and whole batches if not.
    batch_size: int | None = None
    dropped: int = 0
    batched: bool = True  # False if the loader hands each index to the dataset as it is.

    def __len__(self) -> int:
        if self.batch_size is None:
            return len(self.units)
        return -(-(len(self.units) - self.dropped) // self.batch_size)

    def __getitem__(self, batch: int) -> Any:
        if self.batch_size is None:
            return self.units[batch]
        return list(self.units[batch * self.batch_size : (batch + 1) * self.batch_size])

    def rows(self) -> Sequence[Any]:
        if self.batch_size is None and self.batched:
            return [row for batch in self.units for row in batch]
        return self.units[: len(self.units) - self.dropped] if self.dropped else self.units

    def first(self, batches: int | None) -> "Plan":
        if batches is None or batches >= len(self):
            return self
        units = self.units[: batches * (self.batch_size or 1)]
        return Plan(units, self.batch_size, 0, self.batched)


def plan_of(loader: DataLoader[Any]) -> Plan:
    batches = _batch_sampler(loader)
    if batches is None:
        return Plan(_rows(loader.sampler, loader), batched=False)
    if not iterates_as(batches, BatchSampler):
        with place_kept(batches):
            return Plan([plain(list(batch)) for batch in _bounded(batches, loader)])
    rows = _rows(batches.sampler, loader)
    return Plan(rows, batches.batch_size, len(rows) % batches.batch_size * batches.drop_last)


def splits_itself(loader: DataLoader[Any]) -> bool:
    """Whether the loader has torch's DistributedSampler, and so the whole dataset behind it."""
    batches = _batch_sampler(loader)
    sampler: Any = batches.sampler if iterates_as(batches, BatchSampler) else loader.sampler
    return iterates_as(sampler, DistributedSampler) and sampler.num_replicas > 1


def _batch_sampler(loader: DataLoader[Any]) -> Any:
    """With batch_size=None, a BatchSampler in the sampler's place has the dataset batch itself."""
    if loader.batch_sampler is None and iterates_as(loader.sampler, BatchSampler):
        return loader.sampler
    return loader.batch_sampler


def iterates_as(sampler: Any, kind: Any) -> bool:
    if not isinstance(sampler, kind):
        return False
    iterate = getattr(type(sampler), "__iter__", None)
    if iterate is kind.__iter__:
        return True
    module = sys.modules.get("torchdata.stateful_dataloader.sampler")
    return iterate is getattr(getattr(module, _STATEFUL.get(kind, ""), None), "__iter__", None)


def batches_rows(sampler: Any) -> bool:
    return iterates_as(sampler, BatchSampler)


@contextmanager
def place_kept(sampler: Any) -> Iterator[None]:
    """A sampler with a state dict is saved in checkpoints, so listing it must not move it on."""
    stateful = [each for each in samplers_in(sampler) if hasattr(each, "state_dict")]
    before = [dict(getattr(each, "__dict__", {})) for each in stateful]
    yield
    for each, attributes in zip(stateful, before, strict=True):
        getattr(each, "__dict__", {}).update(attributes)


def _bounded(sampler: Any, loader: DataLoader[Any]) -> Iterator[Any]:
    """What a sampler yields, unless that is far more than it or the dataset accounts for."""
    lengths = [0]
    holders: tuple[Any, Any] = sampler, loader.dataset
    for sized in holders:
        with suppress(Exception):  # Many have a `__len__` that only raises.
            lengths.append(len(sized))
    most = 10 * max(lengths) + 100_000 if len(lengths) > 1 else None
    items = iter(sampler)
    yield from islice(items, most)
    for _ in items:
        raise EndlessSampler(
            f"The validation loader's {type(sampler).__name__} does not seem to end: it has named "
            f"{most} rows or batches. Use a sampler that names each row once, or none."
        )


def _rows(sampler: Any, loader: DataLoader[Any]) -> Sequence[Any]:
    if iterates_as(sampler, DistributedSampler):
        return range(len(sampler.dataset))
    if iterates_as(sampler, SequentialSampler) or (
        iterates_as(sampler, RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return range(len(sampler.data_source))
    if iterates_as(sampler, SubsetRandomSampler):
        return in_order(plain(sampler.indices))
    # Any other sampler keeps its order, unless a second look shows that it shuffles.
    with place_kept(sampler):
        rows, again = (plain(list(_bounded(sampler, loader))) for _ in range(2))
    return rows if rows == again or not again else in_order(rows)


def in_order(rows: Iterable[Any]) -> list[Any]:
    rows = list(rows)
    try:
        return sorted(rows)
    except TypeError:
        return sorted(rows, key=repr)


def digest(indices: Sequence[Any]) -> str:
    """A short description of `indices` that changes if they or their order do."""
    if isinstance(indices, range) and indices == range(len(indices)):
        return f"all of {len(indices)}"
    try:
        data = np.asarray(indices, dtype=np.int64).tobytes()
    except (TypeError, ValueError, OverflowError):  # Ragged batches, or keys that are not numbers.
        data = (
            repr(indices).encode() if " at 0x" not in repr(indices[:1]) else pickle.dumps(indices)
        )
    return (
        f"{len(indices)} from {str(plain(list(indices[:3])))[:40]}, checksum {zlib.crc32(data):08x}"
    )


def subsets(dataset: Any) -> list[str]:
    """The indices of each Subset inside a dataset."""
    if isinstance(dataset, Subset):
        return [digest(dataset.indices), *subsets(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [found for part in dataset.datasets for found in subsets(part)]
    return []


def as_integers(rows: Sequence[Any]) -> np.ndarray[Any, np.dtype[np.int64]] | None:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return np.array(rows, np.int64) if all(isinstance(row, Integral) for row in rows) else None


def has_repeats(rows: Sequence[Any]) -> bool:
    if isinstance(rows, range):
        return False
    try:
        return len(set(rows)) < len(rows)
    except TypeError:
        return len(set(map(repr, rows))) < len(rows)


def samplers_in(sampler: Any) -> list[Any]:
    """A sampler or loader, and the samplers inside it."""
    found = [sampler]
    for holder in found:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(holder, name, None)
            if inner is not None and len(found) < _NESTED and all(inner is not s for s in found):
                found.append(inner)
    return found


def shuffles(loader: DataLoader[Any]) -> bool:
    return any(
        isinstance(each, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        or getattr(each, "shuffle", None) is True
        for each in samplers_in(loader)
    )


def replaces(sampler: Any) -> bool:
    return any(getattr(each, "replacement", None) is True for each in samplers_in(sampler))


def generators_of(loader: Any) -> list[torch.Generator]:
    found = (getattr(holder, "generator", None) for holder in samplers_in(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def dropped_by(sampler: Any) -> int | None:
    """The rows that torch's own samplers leave out for drop_last. None with other samplers."""
    dropped = 0
    for each in samplers_in(sampler):
        if getattr(each, "drop_last", None) is not True:
            continue
        if iterates_as(each, DistributedSampler):
            dropped += len(each.dataset) - each.total_size
        elif batches_rows(each) and hasattr(each.sampler, "__len__"):
            dropped += len(each.sampler) % each.batch_size
        else:
            return None
    return dropped
