"""Picks the way to share out whatever the user passed as data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import warn_once
from ray_syncval._exchange.layout import Layout
from ray_syncval._sharding.base import Share
from ray_syncval._sharding.loaders import LoaderShare
from ray_syncval._sharding.options import DataOptions
from ray_syncval._sharding.plan import splits_itself
from ray_syncval._sharding.sources import Origin, Sources
from ray_syncval._sharding.streams import Mode, StreamShare, refuse_loss


def share_of(
    data: Any, layout: Layout, sources: Sources, options: DataOptions | bool | None
) -> Share:
    options = options if isinstance(options, DataOptions) else DataOptions(options)
    options.check()
    rank, size, presharded = layout.seat, layout.seats, options.presharded
    data = sources.unwrapped(data)
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        return LoaderShare(data, rank, size, bool(presharded) and not splits_itself(data))
    if (origin := sources.origin_of(data)) is not None:
        mode = _ray_mode(origin, rank, size, presharded)
        return StreamShare(sources.batches_of(data), rank, size, mode, sources)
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
    if presharded is None and size > 1 and not isinstance(data, Sequence):
        raise _which_error()
    return StreamShare(data, rank, size, "own" if presharded else "dealt", sources)


def _which_error() -> SetupError:
    return SetupError(
        "The data is a stream, and nothing shows whether it is already split between the ranks. "
        "Pass presharded=True if each rank reads its own share, or presharded=False if every "
        "rank reads all of it. To SyncValTrainer, that is val_presharded."
    )


def _ray_mode(origin: Origin, rank: int, size: int, presharded: bool | None) -> Mode:
    refuse_loss(origin, size)
    if origin.split != "unknown" or size == 1:
        return "root" if origin.split == "whole" else "own"
    if presharded is None:
        raise _which_error()
    if presharded and rank == 0:
        warn_once(
            "This Ray Data shard was not split by SyncValTrainer, so rows may be missing from the "
            "score: Ray Train drops rows to make shards equal. Use SyncValTrainer with "
            "`exact_datasets`, or streaming_split(n, equal=False)."
        )
    return "own" if presharded else "root"
