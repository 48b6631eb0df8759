"""Finds the state that differs between ranks, by checksums, and keeps each rank's own."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ray_syncval._base.errors import SetupError, name_ranks, odd_ranks
from ray_syncval._checkpoints import files
from ray_syncval._checkpoints.files import SavedItem, Stored, is_shard, tensors_of
from ray_syncval._tensors.batches import Path as KeyPath
from ray_syncval._tensors.batches import children, map_leaves
from ray_syncval._tensors.checksums import checksums, is_dense
from ray_syncval._validation.model import is_spread

# They drift apart as replicas train, and rank 0's are the ones that are scored.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Marks(NamedTuple):
    """What the other ranks learn of a state."""

    tensors: dict[KeyPath, Any]  # Each one's checksum and form, or None if DDP keeps it in step.
    rest: dict[Any, int]  # By key, a checksum of all but the tensors.
    shards: dict[KeyPath, dict[Any, int]]  # By offsets, checksums of parts that may have copies.


def marks_of(state: Any, tensors: dict[KeyPath, Tensor], in_step: set[int]) -> Marks:
    whole = {path: tensor for path, tensor in tensors.items() if not is_shard(tensor)}
    unsure = {p: t for p, t in whole.items() if not (is_dense(t) and t.data_ptr() in in_step)}
    marks: dict[KeyPath, Any] = dict.fromkeys(whole)
    for (path, tensor), checksum in zip(unsure.items(), checksums(unsure.values()), strict=True):
        marks[path] = checksum, str(tensor.dtype), tuple(tensor.shape)
    items = children(state) if isinstance(state, dict) else None
    rest = {
        key: repr(map_leaves(item, _without_tensors))
        for key, item in items or [("", state)]
        if not isinstance(item, Tensor) or not items
    }
    shards = {path: _copied_parts(t) for path, t in tensors.items() if path not in whole}
    return Marks(marks, dict(zip(rest, checksums(rest.values()), strict=True)), shards)


def _without_tensors(leaf: Any) -> Any:
    # Each process lists a set in an order of its own.
    return (
        ... if isinstance(leaf, Tensor) else sorted(map(repr, leaf)) if type(leaf) is set else leaf
    )


def _copied_parts(shard: Any) -> dict[Any, int]:
    if is_spread(shard):
        spread_over = shard.device_mesh.size()
    else:
        spread_over = dist.get_world_size(shard._process_group)
    parts = files.local_parts(shard) if spread_over < dist.get_world_size() else []
    return {offsets: checksums([local])[0] for local, offsets in parts if local.numel()}


def require_one_model(marks: list[Marks]) -> None:
    """Shards are stored by their keys, so the ranks must mean the same tensors by them."""
    odd = list(odd_ranks([sorted(map(repr, each.shards)) for each in marks]))
    first: dict[Any, int] = {}
    for rank, each in enumerate(marks):
        for path, parts in each.shards.items():
            odd += [
                rank for at, mark in parts.items() if first.setdefault((path, at), mark) != mark
            ]
    if odd:
        raise SetupError(
            f"It is sharded, and is another model on {name_ranks(sorted(set(odd)))} than on rank "
            "0. Save the sharded stages of a pipeline yourself, each in its own files."
        )


def differences(marks: list[Marks]) -> tuple[tuple[int, ...], tuple[str, ...], tuple[str, ...]]:
    """A `SavedItem`'s `own_files`, `per_rank` and `pieces`."""
    ranks, keys, pieces = [], set(), set()
    for rank, each in enumerate(marks):
        tensors = each.tensors.items() ^ marks[0].tensors.items()
        others = each.rest.items() ^ marks[0].rest.items()
        if tensors or others:
            ranks.append(rank)
        keys |= {str(key) for key, _ in others}
        for path, mark in tensors:
            key, last = (str(path[0]), str(path[-1])) if path else ("", "")
            if not last.endswith(_STATISTICS):
                keys.add(key)
                # Not a single number, nor the bytes of a random generator's state.
                if mark is None or (math.prod(mark[2]) > 1 and mark[1] != "torch.uint8"):
                    pieces.add(key)
    return tuple(ranks), tuple(sorted(keys)), tuple(sorted(pieces))


def write_own(path: Path, state: Any, marks: list[Marks], rank: int) -> None:
    owners = dict.fromkeys(marks[rank].shards, 0)
    for key, mark in marks[rank].tensors.items():
        holders = (lower for lower in range(rank) if marks[lower].tensors.get(key, ()) == mark)
        if (owner := next(holders, None)) is not None:
            owners[key] = owner
    # By their places among the leaves, since a path may hold keys that cannot be stored.
    places = [owners.get(key) for key in tensors_of(state)]
    stubs = {key: files.outline(t) for key, t in tensors_of(state).items() if key in owners}
    files.write_state(path, files.replace(state, stubs), owners=places)


def read(stored: Stored, name: str, entry: SavedItem, rank: int, *, mapped: bool) -> Any:
    """The state that `rank` saved. It has meta tensors for those that lie among the shards."""
    if rank not in entry.own_files:
        return stored.load(files.file_of(name, entry.sharded), mapped=mapped)
    own = stored.load(files.file_of(name, entry.sharded, rank), mapped=mapped)
    owners = dict(zip(tensors_of(own["state"]), own["owners"], strict=True))
    found: dict[KeyPath, Tensor] = {}
    for owner in set(owners.values()) - {None}:
        theirs = stored.load(files.file_of(name, entry.sharded, owner), mapped=mapped)
        tensors = tensors_of(theirs["state"] if owner else theirs)
        found |= {path: tensors[path] for path in owners if owners[path] == owner}
    return files.replace(own["state"], found)


def _is_measurement(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() == 1
    return isinstance(value, float)


def refusal(name: str, keys: Any, saved: int, now: int) -> SetupError:
    return SetupError(
        f"Each of {saved} ranks saved its own {', '.join(map(repr, keys[:3]))}, so it cannot be "
        f"loaded on {now}. Load it on {saved} ranks, or leave it out. To take rank 0's for all, "
        f"read the checkpoint's {name} with torch.load."
    )


class LoadedValues(dict[str, Any]):
    """Rank 0's plain values at another world size, without those that cannot stand for all.

    One process takes any but the piece of a whole. Several ranks take only a measurement, such as
    a loss, since they would all get the same random numbers or the same place in the data. Only
    asking for a withheld value is refused, so that the rest of the checkpoint still loads.
    """

    def __init__(self, values: dict[str, Any], entry: SavedItem, saved: int, now: int) -> None:
        own = [key for key in entry.per_rank if not _is_measurement(values.get(key))]
        self._withheld, self._sizes = entry.pieces if now == 1 else own, (saved, now)
        super().__init__({key: v for key, v in values.items() if key not in self._withheld})

    def __missing__(self, key: str) -> Any:
        if key in self._withheld:
            raise refusal(f"{files.VALUES}.pt", [key], *self._sizes)
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._withheld else super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)
