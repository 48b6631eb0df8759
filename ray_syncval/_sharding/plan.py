"""The batches of a map-style loader, as dataset indices, without shuffling or padding."""

import pickle
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from ray_syncval._tensors.values import plain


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
        return self.units


def plan_of(loader: DataLoader[Any]) -> Plan:
    batches = _batch_sampler(loader)
    if batches is None:
        return Plan(_rows(loader.sampler), batched=False)
    if not _iterates_as(batches, BatchSampler):
        return Plan([plain(list(batch)) for batch in batches])
    rows = _rows(batches.sampler)
    return Plan(rows, batches.batch_size, len(rows) % batches.batch_size * batches.drop_last)


def splits_itself(loader: DataLoader[Any]) -> bool:
    """Whether the loader has torch's DistributedSampler, and so the whole dataset behind it."""
    batches = _batch_sampler(loader)
    sampler: Any = batches.sampler if _iterates_as(batches, BatchSampler) else loader.sampler
    return _iterates_as(sampler, DistributedSampler) and sampler.num_replicas > 1


def _batch_sampler(loader: DataLoader[Any]) -> Any:
    """With batch_size=None, a BatchSampler in the sampler's place has the dataset batch itself."""
    if loader.batch_sampler is None and _iterates_as(loader.sampler, BatchSampler):
        return loader.sampler
    return loader.batch_sampler


def _iterates_as(sampler: Any, kind: Any) -> bool:
    return isinstance(sampler, kind) and getattr(type(sampler), "__iter__", None) is kind.__iter__


def _rows(sampler: Any) -> Sequence[Any]:
    if _iterates_as(sampler, DistributedSampler):
        return range(len(sampler.dataset))
    if _iterates_as(sampler, SequentialSampler) or (
        _iterates_as(sampler, RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return range(len(sampler.data_source))
    if _iterates_as(sampler, SubsetRandomSampler):
        return in_order(plain(sampler.indices))
    # Any other sampler keeps its order, unless a second look shows that it shuffles.
    rows, again = plain(list(sampler)), plain(list(sampler))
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


def behind_subsets(dataset: Any, rows: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The dataset inside any Subsets, and `rows` as its indices."""
    while isinstance(dataset, Subset) and all(isinstance(row, int) for row in rows):
        dataset, rows = dataset.dataset, [plain(dataset.indices[row]) for row in rows]
    return dataset, rows


def hides_uneven_sampler(stream: Any) -> bool:
    """Whether `stream` iterates over a loader whose DistributedSampler repeats or drops rows.

    It sees a loader's iterator, and the loaders that a generator holds. It sees no others.
    """
    frame = getattr(stream, "gi_frame", None)
    for holder in [stream, *(frame.f_locals.values() if frame else ())]:
        sampler: Any = getattr(holder, "_index_sampler", None)
        sampler = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
        if _iterates_as(sampler, DistributedSampler) and sampler.total_size != len(sampler.dataset):
            return True
    return False
