"""Copies of a user's loader, which a pass can steer while the original stays as it is."""

import copy
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, MapDataPipe, Subset, TensorDataset, default_collate

# Where torchdata's StatefulDataLoader keeps its place. A copy starts from the beginning.
_FRESH = {"next_iter_state": None, "_initial_iter_for_state_dict": False}
# Copies of loaders with persistent workers, kept so that the workers do persist. The workers hold
# the collate, so there is one for each function that we put around that with `partial`.
_kept: "weakref.WeakKeyDictionary[Any, dict[Any, DataLoader[Any]]]" = weakref.WeakKeyDictionary()


class Feed:
    """The sampler of our copy of a loader. It yields whatever the present pass wants."""

    def __init__(self) -> None:
        self.source: Callable[[], Iterable[Any]] = list
        self.count = 0
        self.taken = 0

    def __iter__(self) -> Iterator[Any]:
        self.taken = 0
        for indices in self.source():
            self.taken += 1
            yield indices

    def __len__(self) -> int:
        return self.count


def yields_what_it_collates(loader: Any) -> bool:
    """Whether no code of the loader's own would see what a collate of ours adds to a batch."""
    return type(loader).__iter__ is DataLoader.__iter__ or _keeps_its_place(loader)


def _keeps_its_place(loader: DataLoader[Any]) -> bool:
    return _FRESH.keys() <= vars(loader).keys()


def copy_of(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    own = copy.copy(loader)
    vars(own).update(_FRESH if _keeps_its_place(loader) else {}, _iterator=None, in_order=True)
    vars(own).update(settings)
    return own


def lasting_copy(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy, or the last pass's with its settings if the loader's workers persist."""
    if not loader.persistent_workers:
        return copy_of(loader, **settings)
    kept, kind = _kept.setdefault(loader, {}), getattr(settings.get("collate_fn"), "func", None)
    if kind not in kept:
        kept[kind] = copy_of(loader, **settings)
    return kept[kind]


def direct_fetch(loader: DataLoader[Any], collate: Any) -> Callable[[Any], Any] | None:
    """What makes a batch from its indices, if the loader does nothing more than that.

    torch's iterator costs as much for each batch as all the rest of a pass.
    """
    dataset = loader.dataset
    is_plain = type(loader) is DataLoader and not isinstance(dataset, MapDataPipe)
    if not is_plain or loader.num_workers or loader.pin_memory or loader.batch_sampler is None:
        return None
    # The iterator draws a seed, which moves on the numbers that random transforms get.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    get_many = getattr(dataset, "__getitems__", None)

    def fetch(indices: Any) -> Any:
        if collate is default_collate and (batch := _sliced(dataset, indices)):
            return batch
        return collate(get_many(indices) if get_many else [dataset[index] for index in indices])

    return fetch


def _sliced(dataset: Any, indices: Any) -> list[torch.Tensor] | None:
    """Tensors in memory give a batch in one operation, where torch takes one for each row."""
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    tensors = dataset.tensors if type(dataset) is TensorDataset else ()
    if {*map(type, tensors), *map(type, indices)} != {torch.Tensor, int}:
        return None
    rows = torch.from_numpy(np.array(indices))
    return [each[rows].contiguous() for each in tensors]


def seeded(loader: DataLoader[Any]) -> Iterator[Any]:
    """The batches of a loader of our own, with the same random numbers on every rank."""
    loader.generator = torch.Generator().manual_seed(0)
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return iter(loader)
