"""The files of a checkpoint.

syncval.json       The format's version, and what is stored under each name.
syncval-values.pt  The plain values.
NAME.pt            A state dict, as `torch.save` writes it.
NAME/              A sharded one: its tensors as `torch.distributed.checkpoint` writes them, and
                   outline.pt, the state dict with a meta tensor in the place of each.
"""

import json
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._checkpoints.trees import KeyPath, map_leaves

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
