"""The files of a checkpoint."""

import copy
import json
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance

KeyPath = tuple[Any, ...]


def map_leaves(tree: Any, fn: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy in which `fn(path, leaf)` stands for each leaf, and Python's keys for NumPy's."""
    if isinstance(tree, dict):
        result = copy.copy(tree)  # A module's state dict has its version in an attribute.
        result.clear()
        for key, item in tree.items():
            own = key.item() if isinstance(key, np.generic) else key
            result[own] = map_leaves(item, fn, (*path, own))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(item, fn, (*path, index)) for index, item in enumerate(tree))
    return fn(path, tree)


def tensors_of(tree: Any) -> dict[KeyPath, Tensor]:
    found: dict[KeyPath, Any] = {}
    map_leaves(tree, found.setdefault)
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, Tensor)}


# syncval.json       The format's version, and what is stored under each name.
# syncval-values.pt  The plain values.
# NAME.pt            A state dict, as `torch.save` writes it.
# NAME/              A sharded one: its tensors as `torch.distributed.checkpoint` writes them, and
#                    outline.pt, the state dict with a meta tensor in the place of each.
VERSION = 1
MANIFEST = "syncval.json"
VALUES = "syncval-values"
_OUTLINE = "outline.pt"
_ATOMS = (bool, int, float, complex, str, bytes, set, torch.Size, torch.dtype, torch.device)


class SavedItem(NamedTuple):
    """What is stored under a name."""

    kind: str
    sharded: bool
    notes: dict[str, Any]  # What loading needs, and the bare state dict has no place for.


def write_manifest(directory: Path, entries: dict[str, SavedItem]) -> None:
    listed = {name: entry._asdict() for name, entry in entries.items()}
    (directory / MANIFEST).write_text(json.dumps({"version": VERSION, "entries": listed}))


def read_manifest(directory: Path) -> dict[str, SavedItem]:
    if not directory.is_dir():
        raise SetupError(f"The checkpoint {str(directory)!r} is not a directory that exists.")
    if not (directory / MANIFEST).exists():
        held = sorted(path.name for path in directory.iterdir())[:8]
        raise SetupError(
            f"The checkpoint {str(directory)!r} has no {MANIFEST}, so `save_checkpoint` did not "
            f"write it. Read its files, {held}, inside `with checkpoint.as_directory()`."
        )
    manifest = json.loads((directory / MANIFEST).read_text())
    if manifest["version"] > VERSION:
        raise SetupError(
            f"The checkpoint has format version {manifest['version']}, and this ray_syncval reads "
            f"up to {VERSION}. Upgrade ray-syncval."
        )
    return {name: SavedItem(**entry) for name, entry in manifest["entries"].items()}


def outline_path(directory: Path, name: str, sharded: bool) -> Path:
    return directory / name / _OUTLINE if sharded else directory / f"{name}.pt"


def write_outline(path: Path, state: Any, sharded: bool) -> None:
    """Store all of a state but its shards, in a form that loads safely and with no GPU."""
    moved: dict[Any, Tensor] = {}

    def storable(_: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, np.generic):  # A rate that NumPy worked out, for one.
            return leaf.item()
        if not isinstance(leaf, Tensor):
            return leaf
        if sharded:
            return torch.empty(leaf.size(), dtype=leaf.dtype, device="meta")
        if leaf.is_cpu or type(leaf.data) is not Tensor or leaf.layout != torch.strided:
            return leaf.detach().cpu()
        tied = (leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride())
        if tied not in moved:
            moved[tied] = leaf.detach().cpu()
        return moved[tied]

    state = map_leaves(state, storable)
    path.parent.mkdir(exist_ok=True)
    try:
        torch.save(state, path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _not_plain(state, error) from error
    try:
        read_outline(path, mapped=True)
    except pickle.UnpicklingError as error:
        raise _not_plain(state, error) from error


def _not_plain(state: Any, error: Exception) -> SetupError:
    odd = []

    def look(path: KeyPath, leaf: Any) -> None:
        if not isinstance(leaf, Tensor) and type(leaf) not in (*_ATOMS, type(None)):
            odd.append(f"{'.'.join(map(str, path))!r} is of type {type(leaf).__name__}")

    map_leaves(state, look)
    refused = re.search(r"GLOBAL (\S+)", str(error))
    what = odd[0] if odd else f"It holds {refused[1] if refused else 'an object'}"
    return SetupError(
        f"{what}, which torch.load(weights_only=True) cannot load. Save numbers, strings, "
        "tensors, and lists and dicts of them. An object with a state dict needs a name of its own."
    )


def read_outline(path: Path, *, mapped: bool) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=mapped)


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
