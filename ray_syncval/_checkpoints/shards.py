"""Tensors of which each rank holds a part, stored by `torch.distributed.checkpoint`."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._checkpoints.trees import KeyPath


def is_shard(value: Any) -> bool:
    return _is_dtensor(value) or is_instance(
        value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def _is_dtensor(value: Any) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def write(tensors: Mapping[KeyPath, Tensor], directory: Path, rank: int) -> None:
    """Every rank must make the call. Of a tensor that each holds whole, rank 0's is stored."""
    from torch.distributed import checkpoint as dcp

    with _own_failure(rank):
        dcp.save(
            _by_key(tensors),
            storage_writer=dcp.FileSystemWriter(directory, sync_files=False),
            planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
        )


def read(tensors: Mapping[KeyPath, Tensor], directory: Path, rank: int) -> None:
    """Fill the tensors, however they are sharded now. Every rank must make the call."""
    from torch.distributed import checkpoint as dcp

    with _own_failure(rank):
        dcp.load(_by_key(tensors), storage_reader=dcp.FileSystemReader(directory))


@torch.no_grad()
def fill(sharded: Any, whole: Tensor) -> None:
    """Copy this rank's part out of a whole tensor, with no communication."""
    if _is_dtensor(sharded):
        parts = [(sharded.to_local(), chunk.offsets) for chunk in sharded.__create_chunk_list__()]
    else:
        parts = [(part.tensor, part.metadata.shard_offsets) for part in sharded.local_shards()]
    for local, offsets in parts:
        if local.numel():
            spans = zip(offsets, local.shape, strict=True)
            local.copy_(whole[tuple(slice(start, start + size) for start, size in spans)])


def _by_key(tensors: Mapping[KeyPath, Tensor]) -> dict[str, Any]:
    keyed = {".".join(map(str, path)): tensor for path, tensor in tensors.items()}
    if len(keyed) < len(tensors):
        raise SetupError("Two of its tensors have the same path, once keys are joined by dots.")
    return keyed


@contextmanager
def _own_failure(rank: int) -> Iterator[None]:
    """Torch raises a BaseException on all ranks. Raise the cause, where it happened."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # For one, that there is no process group.
            yield
    except CheckpointException as error:
        if rank in error.failures:
            raise error.failures[rank][0] from None
