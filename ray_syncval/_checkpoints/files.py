"""The files of a checkpoint.

    syncval.json       The format's version, and what is stored under each name.
    NAME.pt            Rank 0's state, as `torch.save` writes it. The plain values have a name too.
    NAME/              The same if it is sharded: its tensors as `torch.distributed.checkpoint`
                       writes them, and outline.pt, which has a meta tensor in the place of each.
    NAME.rank3.pt      A state that differs from rank 0's. For a tensor that a lower rank has too,
                       it names that rank.
    NAME.deepspeed/    What a DeepSpeed engine saves of itself.

Version 1 had only the first three.
"""

import io
import json
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pyarrow.fs import FileSystem, LocalFileSystem
from torch import Tensor

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._tensors.batches import Path as KeyPath
from ray_syncval._tensors.batches import children, named_leaves, with_children
from ray_syncval._tensors.checksums import is_dense
from ray_syncval._validation.model import is_spread

VERSION = 2
MANIFEST = "syncval.json"
VALUES = "syncval-values"
_SAFE = {dict, OrderedDict, list, tuple, bool, int, float, str, type(None), Tensor}


class SavedItem(NamedTuple):
    """What is stored under a name."""

    kind: str
    sharded: bool
    notes: dict[str, Any]  # What loading needs, and the bare state dict has no place for.
    own_files: tuple[int, ...] = ()  # The ranks whose state differs from rank 0's.
    per_rank: tuple[str, ...] = ()  # The keys under which the ranks' states differ.
    pieces: tuple[str, ...] = ()  # Of those, the ones that may hold a piece of a larger whole.


class Manifest(NamedTuple):
    entries: dict[str, SavedItem]
    ranks: int
    built_with: dict[str, Any]  # Rank 0's optimizers and schedulers.
    built_by_rank: Sequence[dict[str, Any]] = ()  # Each rank's, if they differ.

    def built_on(self, rank: int, size: int) -> dict[str, Any]:
        """The record that goes with the state that this rank loads."""
        return self.built_by_rank[rank] if len(self.built_by_rank) == size else self.built_with

    @property
    def is_split(self) -> bool:
        """Whether every rank has written a part."""
        return any(each.sharded or "engine" in each.notes for each in self.entries.values())

    def write(self, directory: Path) -> None:
        entries = {name: entry._asdict() for name, entry in self.entries.items()}
        content = {"version": VERSION, **self._asdict(), "entries": entries}
        (directory / MANIFEST).write_text(json.dumps(content))


class Stored(NamedTuple):
    """A checkpoint where it lies. Only what is asked for is read."""

    fs: FileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def open(self, name: str) -> io.BufferedReader:
        return io.BufferedReader(self.fs.open_input_file(f"{self.path}/{name}"), 2**16)

    def load(self, name: str, *, mapped: bool = False) -> Any:
        if self.is_local:
            return torch.load(f"{self.path}/{name}", "cpu", weights_only=True, mmap=mapped)
        with self.open(name) as file:
            return torch.load(file, "cpu", weights_only=True)

    def manifest(self) -> Manifest:
        if not storage.exists(self.fs, self.path):
            raise SetupError(f"The checkpoint {self.path!r} is not a directory that exists.")
        if not storage.exists(self.fs, f"{self.path}/{MANIFEST}"):
            raise SetupError(
                f"The checkpoint {self.path!r} has no {MANIFEST}, so `save_checkpoint` did not "
                f"write it. Read its files, {storage.names_in(self.fs, self.path)[:8]}, inside "
                "`with checkpoint.as_directory()`."
            )
        content = json.loads(storage.read(self.fs, f"{self.path}/{MANIFEST}"))
        if content["version"] > VERSION:
            raise SetupError(
                f"The checkpoint has format version {content['version']}, and this ray_syncval "
                f"reads up to {VERSION}. Upgrade ray-syncval."
            )
        entries = {name: SavedItem(**entry) for name, entry in content["entries"].items()}
        built = content.get("built_with", {}), content.get("built_by_rank", ())
        return Manifest(entries, content.get("ranks", 1), *built)


def file_of(name: str, sharded: bool, rank: int = 0) -> str:
    return f"{name}.rank{rank}.pt" if rank else f"{name}/outline.pt" if sharded else f"{name}.pt"


def tensors_of(state: Any) -> dict[KeyPath, Tensor]:
    return {path: leaf for path, leaf in named_leaves(state) if isinstance(leaf, Tensor)}


def replace(state: Any, new: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """A copy with other leaves at some paths."""
    if (items := children(state)) is None or not new:
        return new.get(path, state)
    return with_children(state, {key: replace(item, new, (*path, key)) for key, item in items})


def outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.size(), dtype=tensor.dtype, device="meta")


def write_state(path: Path, state: Any, **beside: Any) -> None:
    """Store it in a form that loads safely, and with no GPU."""
    moved: dict[Any, Tensor] = {}
    odd: list[str] = []

    def storable(value: Any, keys: KeyPath) -> Any:
        if isinstance(value, np.generic):  # A rate that NumPy worked out, for one.
            return storable(value.item(), keys)
        if isinstance(value, Tensor) and not value.is_meta:
            value = _on_host(value, moved)
        if type(value) not in _SAFE:
            odd.append(f"{'.'.join(map(str, keys))!r} is of type {type(value).__name__}")
        if (items := children(value)) is None:
            return value
        value = with_children(value, {key: storable(item, (*keys, key)) for key, item in items})
        if isinstance(value, dict) and not _SAFE.issuperset(map(type, value)):
            pairs = [(storable(key, keys), value.pop(key)) for key in list(value)]
            value.update(dict(pairs))
        return value

    state = storable(state, ())
    path.parent.mkdir(exist_ok=True)
    try:
        torch.save({"state": state, **beside} if beside else state, path)
        if odd:
            torch.load(path, "cpu", weights_only=True, mmap=True)  # It may know these types.
    except (pickle.PickleError, AttributeError, TypeError) as error:
        refused = re.search(r"GLOBAL \S*?(\w+) ", str(error))
        what = [each for each in odd if refused and each.endswith(refused[1])] or odd
        raise SetupError(
            f"{what[0] if what else 'It holds an object'}, which torch.load(weights_only=True) "
            "cannot load. Save numbers, strings, tensors, and lists and dicts of them. An object "
            "with a state dict needs a name of its own."
        ) from error


def _on_host(tensor: Tensor, moved: dict[Any, Tensor]) -> Tensor:
    if tensor.is_cpu or not is_dense(tensor):
        return tensor.detach().cpu()
    tied = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    if tied not in moved:
        moved[tied] = tensor.detach().cpu()
    return moved[tied]


def is_shard(value: Any) -> bool:
    """Whether it is a tensor that knows which part of a larger one it is."""
    older = "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    return is_spread(value) or is_instance(value, *older)


def is_meta(tensor: Tensor) -> bool:
    # A ShardedTensor's own `is_meta` raises on a rank that has no part of it.
    return tensor.device.type == "meta"


def local_parts(shard: Any) -> list[tuple[Tensor, tuple[int, ...]]]:
    """What this rank holds of it, and at which offsets."""
    if is_spread(shard):
        return [(shard.to_local(), tuple(each.offsets)) for each in shard.__create_chunk_list__()]
    return [(each.tensor, tuple(each.metadata.shard_offsets)) for each in shard.local_shards()]


@torch.no_grad()
def fill(shard: Any, whole: Tensor) -> None:
    """Copy this rank's part out of a whole tensor, with no communication."""
    for local, offsets in local_parts(shard):
        if local.numel():
            spans = zip(offsets, local.shape, strict=True)
            local.copy_(whole[tuple(slice(start, start + size) for start, size in spans)])


# Torch's `save` and `load` take these steps too, but talk over the default group. On NCCL that
# needs device memory, and a wait for a slow disk or a dead rank lasts until the watchdog aborts.
def write_shards(
    tensors: Mapping[KeyPath, Tensor], directory: Path, rank: int, on_all: Callable[[Any], Any]
) -> None:
    """Every rank must make the call. `on_all` calls a function, and gives each rank's result."""
    from torch.distributed import checkpoint as dcp

    # To copy ahead, it would start CUDA, and pin as much host memory as the shards take, for good.
    writer = dcp.FileSystemWriter(directory, sync_files=False, per_thread_copy_ahead=0)
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)

    def plan() -> Any:
        planner.set_up_planner(_by_key(tensors))
        return writer.prepare_local_plan(planner.create_local_plan())

    plans, metadata = planner.create_global_plan(on_all(plan))
    own = planner.finish_plan(writer.prepare_global_plan(plans)[rank])
    written = on_all(lambda: writer.write_data(own, planner).wait())
    on_all(lambda: None if rank else writer.finish(metadata, written))


def read_shards(tensors: Mapping[KeyPath, Tensor], stored: Stored, name: str) -> None:
    """Fill the tensors, however they are sharded now, from only the ranges that they need."""
    from torch.distributed import checkpoint as dcp

    def read_at_once(file: Any, place: Any) -> io.BytesIO:
        """`torch.load` jumps about in it, and each jump would be a request to the storage."""
        file.seek(place.offset)
        return io.BytesIO(file.read(place.length))

    reader: Any = dcp.FileSystemReader(name)
    reader.fs.create_stream = lambda path, mode: stored.open(f"{name}/{Path(path).name}")
    reader._slice_file = read_at_once
    metadata, planner = reader.read_metadata(), dcp.DefaultLoadPlanner()
    planner.set_up_planner(_by_key(tensors), metadata)
    reader.set_up_storage_reader(metadata, False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def _by_key(tensors: Mapping[KeyPath, Tensor]) -> dict[str, Any]:
    keyed = {".".join(map(str, path)): tensor for path, tensor in tensors.items()}
    if len(keyed) < len(tensors):
        raise SetupError("Two of its tensors have the same path, once keys are joined by dots.")
    return keyed
