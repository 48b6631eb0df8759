"""Picks the way to share out whatever the user passed as data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._data.copies import copy_of
from ray_syncval._data.loaders import DealtLoader, OwnLoader
from ray_syncval._data.plan import EndlessSampler, batches_rows, dropped_by, splits_itself
from ray_syncval._data.share import DataOptions, Origin, Share, Sources, drop_last_error
from ray_syncval._data.streams import Mode, StreamShare
from ray_syncval._distributed.groups import Layout

_ACCELERATE = "accelerate.data_loader"
# Where in a loader Accelerate puts which class, and where that holds what was there before.
_SHARDS = [
    ("batch_sampler", "BatchSamplerShard", "batch_sampler"),
    ("sampler", "BatchSamplerShard", "batch_sampler"),
    ("dataset", "IterableDatasetShard", "dataset"),
]
# One for each prepared loader, so that its persistent workers persist.
_wholes: "WeakKeyDictionary[Any, DataLoader[Any]]" = WeakKeyDictionary()


def share_of(data: Any, layout: Layout, sources: Sources, options: DataOptions) -> Share:
    options.check()
    data, options = _unprepared(sources.unwrapped(data), options)
    if _is_indexed(data):
        try:
            if not options.presharded or splits_itself(data):
                return DealtLoader(data, layout, options)
            _check_max_batches(layout, options)
            return OwnLoader(data, layout, options)
        except EndlessSampler:
            if type(data).__iter__ is DataLoader.__iter__:
                raise  # A subclass may know where to stop, and is read as a stream.
    if (origin := sources.origin_of(data)) is not None:
        mode = _ray_mode(origin, layout, options)
        return StreamShare(sources.batches_of(data), layout, mode, sources, options, origin)
    is_rows = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if (
        is_rows
        or isinstance(data, str | bytes | Mapping | torch.Tensor | np.ndarray)
        or not isinstance(data, Iterable)
    ):
        raise SetupError(
            f"The data is a {type(data).__name__}. Pass a DataLoader, an iterable of batches or a "
            "Ray Data shard" + (", as in DataLoader(dataset, batch_size=64)." if is_rows else ".")
        )
    if options.presharded is None and layout.dp_size > 1 and not isinstance(data, Sequence):
        raise _which_error()
    _check_max_batches(layout, options)
    return StreamShare(data, layout, "own" if options.presharded else "dealt", sources, options)


def check_data(data: Any, layout: Layout, sources: Sources, options: DataOptions) -> None:
    """Refuse what `share_of` would, as far as shows without running a sampler."""
    data, options = _unprepared(sources.unwrapped(data), options)
    if not _is_indexed(data):
        share_of(data, layout, sources, options)
    elif options.presharded and layout.dp_size > 1 and not splits_itself(data):
        _check_max_batches(layout, options)
        if batches_rows(data.batch_sampler) and dropped_by(data.batch_sampler):
            raise drop_last_error()


def _unprepared(data: Any, options: DataOptions) -> tuple[Any, DataOptions]:
    """The loader over the whole set that Accelerate has split and padded, or else `data`."""
    if not is_instance(data, _ACCELERATE, "DataLoaderShard", "DataLoaderDispatcher"):
        return data, options
    loader = getattr(data, "base_dataloader", None)
    if loader is None or data.skip_batches:
        return data, options
    whole = {
        slot: getattr(getattr(loader, slot), inner)
        for slot, kind, inner in _SHARDS
        if is_instance(getattr(loader, slot), _ACCELERATE, kind)
    }
    if "dataset" in whole and loader.batch_sampler is not None and loader.dataset.split_batches:
        size = loader.dataset.batch_size
        whole["batch_sampler"] = BatchSampler(loader.sampler, size, loader.drop_last)
    if whole:
        loader = _wholes.setdefault(data, copy_of(loader, **whole))
    elif not is_instance(data, _ACCELERATE, "DataLoaderDispatcher"):
        return loader, options  # It was not split, or its dataset splits itself.
    return loader, replace(options, presharded=False)


def _is_indexed(data: Any) -> bool:
    # Not isinstance: a wrapper, such as Accelerate's, may pose as the loader that it holds.
    return issubclass(type(data), DataLoader) and not isinstance(data.dataset, IterableDataset)


def _check_max_batches(layout: Layout, options: DataOptions) -> None:
    if options.max_batches is not None and options.presharded and layout.dp_size > 1:
        raise SetupError(
            "max_batches cannot pick the same batches at every world size from presharded data. "
            "Give every rank the whole data and pass presharded=False, or leave max_batches out."
        )


def _which_error() -> SetupError:
    return SetupError(
        "The data is a stream or wraps a loader, and nothing shows whether it is already split "
        "between the ranks. Pass presharded=False if every rank reads all of it. Pass "
        "presharded=True if each rank reads its own share; a sampler that pads the shares is then "
        "refused, so build such a loader without it. To SyncValTrainer, that is val_presharded."
    )


def _ray_mode(origin: Origin, layout: Layout, options: DataOptions) -> Mode:
    if origin.drop_last:
        raise drop_last_error()
    if options.max_batches is not None:
        raise SetupError(
            "Ray Data gives its rows in no fixed order, so max_batches would score other rows "
            "each time. Leave it out, and shorten the dataset with limit(rows).materialize()."
        )
    if origin.split != "unknown" or layout.dp_size == 1:
        return "root" if origin.split == "whole" else "own"
    if options.presharded is None:
        raise _which_error()
    return "own" if options.presharded else "root"
