"""Carries TensorFlow's data to the sharding code, which reads NumPy, and back to the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
import torch
from torch.utils.data import DataLoader, Dataset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import warn
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._ray.context import origin_of


def batches_of(data: Any, options: DataOptions, exchange: Exchange) -> tuple[Any, bool | None]:
    """The `data` and `presharded` for the torch pass."""
    presharded = options.presharded
    if isinstance(data, tf.distribute.DistributedDataset | tf.distribute.DistributedIterator):
        raise SetupError(
            "The data is already distributed, so the strategy decides which rows each rank sees, "
            "and may repeat them. Pass the tf.data.Dataset that it was made from."
        )
    if tf.is_tensor(data):
        raise SetupError("The data is a tensor. Pass a batched tf.data.Dataset.")
    if isinstance(data, tf.data.Dataset):
        _check_dataset(data, options, exchange)
    if isinstance(data, tf.data.Dataset | tf_keras.utils.Sequence):
        return _on_host(data), False if presharded is None else presharded
    known = (DataLoader, Dataset, Mapping, str, bytes, np.ndarray, torch.Tensor)
    if origin_of(data) or isinstance(data, known) or not isinstance(data, Iterable):
        return data, presharded
    return list(_on_host(data)) if isinstance(data, Sequence) else _on_host(data), presharded


def _check_dataset(dataset: Any, options: DataOptions, exchange: Exchange) -> None:
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY and not options.max_batches:
        raise SetupError("The validation dataset never ends. Remove its `repeat()`.")
    if not _drops_remainder(dataset):
        return
    if options.presharded and exchange.size > 1:
        raise SetupError(
            "drop_remainder=True on each rank's own share would drop other rows at each world "
            "size. Set drop_remainder=False for the validation data."
        )
    if exchange.rank == 0:
        warn(
            "The validation dataset has drop_remainder=True, so the rows of a last short batch are "
            "not scored. Set drop_remainder=False to score all.",
            name="drop-last",
        )


def _drops_remainder(dataset: Any) -> bool:
    drops = bool(getattr(dataset, "_drop_remainder", False))
    return drops or any(map(_drops_remainder, dataset._inputs()))


def _on_host(batches: Iterable[Any]) -> Iterator[Any]:
    return map(as_arrays, batches)


def as_arrays(value: Any) -> Any:
    """`value` with NumPy arrays for its dense tensors."""

    def convert(leaf: Any) -> Any:
        return np.asarray(leaf) if isinstance(leaf, tf.Tensor) else leaf

    return tf.nest.map_structure(convert, value)


def as_tensors(batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.numpy(force=True)
        is_array = isinstance(leaf, np.ndarray) and (
            leaf.dtype != object or all(isinstance(item, str | bytes) for item in leaf.flat)
        )
        return tf.convert_to_tensor(leaf) if is_array else leaf

    return tf.nest.map_structure(convert, batch)
