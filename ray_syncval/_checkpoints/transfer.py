"""Saves and loads named objects on all ranks.

Taking or restoring a state may communicate. So each such step ends in an exchange, and no rank
starts the next one after another has failed.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_syncval._base.errors import SetupError, by_rank, describe, kind_of, name_ranks, odd_ranks
from ray_syncval._checkpoints import files
from ray_syncval._checkpoints.files import VALUES, KeyPath, SavedItem, map_leaves, tensors_of
from ray_syncval._checkpoints.holders import Holder, ModuleHolder, Values, has_state, is_sharded
from ray_syncval._checkpoints.optimizers import keeping, optimizer_holder, setting_names
from ray_syncval._checkpoints.pending import Pending
from ray_syncval._distributed.exchange import Exchange

T = TypeVar("T")
_OPTIONS = ("checkpoint", "keep")


def save(exchange: Exchange, named: Mapping[str, Any]) -> Pending:
    """Write this rank's part into a directory of its own. Together they are the checkpoint."""
    holders: dict[str, Holder] = {}
    made: list[Pending] = []

    def begin() -> dict[str, str]:
        objects = {name: each for name, each in named.items() if has_state(each)}
        if bad := [name for name in objects if not name.isidentifier() or name in _OPTIONS]:
            raise SetupError(
                f"{bad[0]!r} cannot name an object. Use a Python identifier other than {_OPTIONS}."
            )
        holders.update(_holders(objects, may_be_sharded=True))
        holders[VALUES] = Values({n: each for n, each in named.items() if n not in objects})
        made.append(Pending(named.get("model")))
        return {n: hashlib.sha256(repr(h.parts()).encode()).hexdigest() for n, h in holders.items()}

    try:
        _require_alike(exchange.all_gather(begin))
        directory = made[0].directory
        entries = {n: _save_one(exchange, n, holders[n], directory) for n in sorted(holders)}
        exchange.from_root(lambda: files.write_manifest(directory, entries))
    except BaseException:
        for pending in made:
            pending.discard()
        raise
    if any(entry.sharded for entry in entries.values()):
        made[0].writers = range(exchange.size)
    return made[0]


def _require_alike(parts: list[dict[str, str]]) -> None:
    _require_same_names([sorted(each.keys() - {VALUES}) for each in parts])
    for name in parts[0]:
        if odd := odd_ranks([each[name] for each in parts]):
            raise SetupError(
                f"{name!r} has other parameters on {name_ranks(odd)} than on rank 0, and only rank "
                "0's would be saved. Save the stages of a pipeline yourself, each in its own file.",
                ranks=odd,
            )


def _require_same_names(names: list[list[str]]) -> None:
    if odd := odd_ranks(names):
        found = by_rank([str(each) for each in names])
        raise SetupError(f"The ranks passed different objects ({found}).", ranks=odd)


def _save_one(exchange: Exchange, name: str, holder: Holder, directory: Path) -> SavedItem:
    state: Any = None
    notes: dict[str, Any] = {}

    def take() -> bool:
        nonlocal state, notes
        state, notes = holder.state(exchange.rank)
        return any(map(files.is_shard, tensors_of(state).values()))

    def write_outline() -> None:
        if exchange.rank == 0:
            files.write_outline(files.outline_path(directory, name, sharded), state, sharded)

    sharded = any(_step(exchange, name, take))
    _step(exchange, name, write_outline)
    if sharded:
        tensors = tensors_of(state)
        _step(exchange, name, lambda: files.write(tensors, directory / name, exchange.rank))
    return SavedItem(holder.kind, sharded, notes)


def load(
    exchange: Exchange,
    find: Callable[[], Path | None],
    objects: Mapping[str, Any],
    keep: Collection[str] = (),
) -> dict[str, Any]:
    """Restore the objects from the local directory that `find` gives, and return the values."""
    holders: dict[str, Holder] = {}
    entries: dict[str, SavedItem] = {}
    values: dict[str, Any] = {}
    kept: list[str] = []
    directory: Path | None = None

    def begin() -> tuple[list[str], bool]:
        nonlocal directory
        if plain := [name for name, each in objects.items() if not has_state(each)]:
            raise SetupError(
                f"{plain[0]!r} has no state dict to load into. Plain values are returned: "
                f"load_checkpoint(...).get({plain[0]!r})."
            )
        kept.extend(setting_names(keep, objects.values()))
        if (directory := find()) is not None:
            entries.update(files.read_manifest(directory))
            sharded = any(entry.sharded for entry in entries.values())
            holders.update(_holders(objects, may_be_sharded=sharded))
            _require_saved(holders, entries)
            holders[VALUES] = Values(values, may_be_sharded=False)
        return sorted(objects), directory is not None

    names, found = zip(*exchange.all_gather(begin), strict=True)
    _require_same_names(list(names))
    if odd := odd_ranks(found):
        told = by_rank(["a checkpoint" if each else "none" for each in found])
        raise SetupError(f"Only some ranks have a checkpoint ({told}).", ranks=odd)
    if directory is None:
        return {}
    with keeping(kept, objects.values()):
        # A scheduler may write to its optimizer as it loads, so it comes after it.
        for name in sorted(holders, key=lambda name: (holders[name].kind == "object", name)):
            _load_one(exchange, name, holders[name], entries[name], directory)
    return values


def _require_saved(holders: Mapping[str, Holder], entries: Mapping[str, SavedItem]) -> None:
    for name, holder in holders.items():
        if name not in entries:
            saved = sorted(entries.keys() - {VALUES})
            raise SetupError(
                f"The checkpoint has no object named {name!r}. It has {saved}. What was saved as "
                f"`{name}=x.state_dict()` is a plain value, and is returned: call "
                f"x.load_state_dict(load_checkpoint(...)[{name!r}]), and in future save `{name}=x`."
            )
        if (kind := entries[name].kind) != holder.kind and "object" not in (kind, holder.kind):
            raise SetupError(
                f"The {holder.kind} {name!r} cannot load the state of the saved {kind}."
            )


def _load_one(
    exchange: Exchange, name: str, holder: Holder, entry: SavedItem, directory: Path
) -> None:
    saved: Any = None
    targets: dict[KeyPath, Tensor] = {}

    def read_outline() -> None:
        nonlocal saved
        # A module copies what it loads. Others keep it, and the file may soon be deleted.
        path = files.outline_path(directory, name, entry.sharded)
        saved = files.read_outline(path, mapped=isinstance(holder, ModuleHolder))

    def prepare() -> None:
        sharded = holder.shards_for(saved, entry.notes)
        for path, tensor in tensors_of(saved).items():
            if (target := sharded.get(path)) is None:
                targets[path] = torch.empty_like(tensor, device="cpu") if entry.sharded else tensor
                continue
            if target.size() != tensor.shape:
                raise SetupError(
                    f"It does not fit what was saved: {path[-1]!r} has the shape "
                    f"{tuple(target.size())}, and had {tuple(tensor.shape)}."
                )
            targets[path] = target
            if not entry.sharded:
                files.fill(target, tensor)

    _step(exchange, name, read_outline)
    _step(exchange, name, prepare)
    if entry.sharded:
        _step(exchange, name, lambda: files.read(targets, directory / name, exchange.rank))
    _step(exchange, name, lambda: holder.restore(map_leaves(saved, targets.get), entry.notes))


def _holders(objects: Mapping[str, Any], *, may_be_sharded: bool) -> dict[str, Holder]:
    modules = {n: ModuleHolder(each) for n, each in objects.items() if isinstance(each, nn.Module)}
    may_be_sharded = may_be_sharded or any(is_sharded(each.model) for each in modules.values())
    holders: dict[str, Holder] = dict(modules)
    for name, each in objects.items():
        if isinstance(each, Optimizer):
            holders[name] = optimizer_holder(each, list(modules.values()))
        elif name not in modules:
            holders[name] = Holder(each, may_be_sharded=may_be_sharded)
    return holders


def _step(exchange: Exchange, name: str, work: Callable[[], T]) -> list[T]:
    def named() -> T:
        try:
            return work()
        except Exception as error:
            where = "" if name == VALUES else f"In {name!r}: "
            raise kind_of(error)(where + describe(error)) from error

    return exchange.all_gather(named)
