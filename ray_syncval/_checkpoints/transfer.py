"""Saves and loads named objects on all ranks.

Taking or restoring a state may communicate. So each such step ends in an exchange, and no rank
starts the next one after another has failed.
"""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ray_syncval._base.errors import SetupError, by_rank, describe, kind_of, odd_ranks
from ray_syncval._checkpoints import engines, files, per_rank
from ray_syncval._checkpoints.files import VALUES, Manifest, SavedItem, Stored, is_shard, tensors_of
from ray_syncval._checkpoints.holders import (
    AS_RANK_ZERO,
    Holder,
    ModuleHolder,
    Values,
    WrapperHolder,
    has_state,
)
from ray_syncval._checkpoints.optimizers import optimizer_holder
from ray_syncval._checkpoints.pending import Pending
from ray_syncval._checkpoints.settings import Config, Resume, built_with
from ray_syncval._checkpoints.wrappers import is_engine, layers
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._tensors.batches import Path as KeyPath
from ray_syncval._tensors.checksums import checksums, is_dense, is_large
from ray_syncval._validation.model import is_partitioned

T = TypeVar("T")
_OPTIONS = ("checkpoint", "keep")


def save(exchange: Exchange, named: Mapping[str, Any], config: Config = None) -> Pending:
    """Write this rank's part into a directory of its own. Together they are the checkpoint."""
    objects = {name: each for name, each in named.items() if has_state(each)}
    holders: dict[str, Holder] = {}
    made: list[Pending] = []
    built: dict[str, Any] = {}
    later: list[Callable[[], None]] = []  # Rank 0's large files, which are written side by side.

    def begin() -> tuple[list[str], int]:
        if bad := [name for name in objects if not name.isidentifier() or name in _OPTIONS]:
            raise SetupError(
                f"{bad[0]!r} cannot name an object. Use a Python identifier other than {_OPTIONS}."
            )
        holders.update(_holders(objects, may_be_sharded=True))
        holders[VALUES] = Values({n: each for n, each in named.items() if n not in objects})
        made.append(Pending(named.get("model")))
        built.update(built_with(_with_engines_own(objects), config))
        return sorted(holders.keys() - {VALUES}), checksums([ascii(sorted(built.items()))])[0]

    def end() -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda write: write(), later))
        manifest.write(directory)

    try:
        names, marks = zip(*exchange.all_gather(begin), strict=True)
        _require_same_names(list(names))
        directory = made[0].directory
        entries = {n: _save_one(exchange, n, holders[n], directory, later) for n in sorted(holders)}
        for name, engine in _engines(objects).items():
            _step(exchange, name, partial(engines.save, engine, directory, name))
            entries[name].notes.update(engine=True, stage=engines.stage_of(engine))
        records = exchange.all_gather(lambda: built) if odd_ranks(marks) else []
        manifest = Manifest(entries, exchange.size, built, records)
        exchange.from_root(end)
    except BaseException:
        for pending in made:
            pending.discard()
        raise
    writers = sorted({0}.union(*(each.own_files for each in entries.values())))
    made[0].writers = range(exchange.size) if manifest.is_split else writers
    return made[0]


def _save_one(
    exchange: Exchange, name: str, holder: Holder, directory: Path, later: list[Callable[[], None]]
) -> SavedItem:
    rank = exchange.rank
    state: Any = None
    tensors: dict[KeyPath, Tensor] = {}
    notes: dict[str, Any] = {}

    def take() -> per_rank.Marks | None:
        nonlocal state, notes, tensors
        state, notes = holder.state(rank)
        if state is AS_RANK_ZERO:
            return None
        tensors = tensors_of(state)
        _require_values(tensors, is_gathered=isinstance(holder, ModuleHolder))
        if rank == 0:  # Its file is the same whatever the others hold.
            sharded = any(map(is_shard, tensors.values()))
            outlines = {key: files.outline(t) for key, t in tensors.items()} if sharded else {}
            file = directory / files.file_of(name, sharded)
            write = partial(files.write_state, file, files.replace(state, outlines))
            if exchange.size > 1 and _is_large_on_host(tensors.values()):
                later.append(partial(_named, name, write))
            else:
                write()
        if exchange.size == 1:  # There is nothing to compare it with.
            return per_rank.Marks({}, {}, {p: {} for p, t in tensors.items() if is_shard(t)})
        return per_rank.marks_of(state, tensors, holder.in_step())

    def write_others() -> None:
        if rank == 0:
            per_rank.require_one_model(marks)
        elif rank in own_files:
            per_rank.write_own(directory / files.file_of(name, sharded, rank), state, marks, rank)

    found: list[Any] = _step(exchange, name, take)
    marks = [each or found[0] for each in found]
    sharded = any(each.shards for each in marks)
    own_files, keys, pieces = per_rank.differences(marks)
    if sharded or own_files:
        _step(exchange, name, write_others)
    if sharded:
        mine = {path: t for path, t in tensors.items() if rank == 0 or is_shard(t)}
        files.write_shards(mine, directory / name, rank, partial(_step, exchange, name))
    return SavedItem(holder.kind, sharded, notes, own_files, keys, pieces)


def _is_large_on_host(tensors: Collection[Tensor]) -> bool:
    """State on a device is written at once, so that the host holds a copy of one at a time."""
    return any(map(is_large, tensors)) and all(is_dense(each) and each.is_cpu for each in tensors)


def _require_values(tensors: Mapping[KeyPath, Tensor], *, is_gathered: bool) -> None:
    """Refuse what a library has left in the place of a weight that it keeps elsewhere."""
    # A copy of a weight that ZeRO-3 holds is empty, and bears no mark of its origin.
    may_be_copy = not is_gathered and engines.has_partitioned()
    for path, tensor in tensors.items():
        key = ".".join(map(str, path))
        is_weight = key.endswith("weight") or (may_be_copy and tensor.is_floating_point())
        is_emptied = is_weight and tensor.size() == (0,)
        is_freed = is_dense(tensor) and tensor.numel() and not tensor.untyped_storage().size()
        if is_emptied or is_freed or is_partitioned(tensor) or files.is_meta(tensor):
            raise SetupError(
                f"{key!r} is a placeholder with no values. If DeepSpeed or FSDP holds it, pass the "
                "engine or the model itself, not its state dict. If it is offloaded or on the meta "
                "device, load it first."
            )


def load(
    exchange: Exchange,
    find: Callable[[], Stored | None],
    objects: Mapping[str, Any],
    keep: Collection[str] = (),
    config: Config = None,
) -> dict[str, Any]:
    """Restore the objects from the checkpoint that `find` gives, and return the values."""
    holders: dict[str, Holder] = {}
    values: dict[str, Any] = {}
    stored: Any = None
    manifest: Any = None
    resume: Any = None

    def begin() -> tuple[list[str], bool]:
        nonlocal stored, manifest, resume
        if plain := [name for name, each in objects.items() if not has_state(each)]:
            raise SetupError(
                f"{plain[0]!r} has no state dict to load into. Plain values are returned: "
                f"load_checkpoint(...).get({plain[0]!r})."
            )
        resume = Resume(_with_engines_own(objects), keep, config)
        if (stored := find()) is not None:
            manifest = stored.manifest()
            sharded = any(entry.sharded for entry in manifest.entries.values())
            for name, holder in _holders(objects, may_be_sharded=sharded).items():
                if name in objects or name in manifest.entries:
                    _require_saved(name, holder, manifest)
                    _require_fit(name, holder, manifest, exchange.size, trains=config is not None)
                    holders[name] = holder
            holders[VALUES] = Values(values, may_be_sharded=False)
        return sorted(objects), stored is not None

    names, found = zip(*exchange.all_gather(begin), strict=True)
    _require_same_names(list(names))
    if odd := odd_ranks(found):
        told = by_rank(["a checkpoint" if each else "none" for each in found])
        raise SetupError(f"Only some ranks have a checkpoint ({told}).", ranks=odd)
    if stored is None:
        return {}
    # A scheduler may write to its optimizer as it loads, so it comes after it.
    for name in sorted(holders, key=lambda name: (holders[name].kind == "object", name)):
        entry, engine = manifest.entries[name], _engines(objects).get(name)
        if engine is not None and "engine" in entry.notes:
            _step(exchange, name, partial(engines.load, engine, stored, name))
            if not entry.own_files:  # Or it has given every rank rank 0's.
                continue
        _load_one(exchange, name, holders[name], manifest, stored)
    exchange.all_gather(lambda: resume.finish(manifest.built_on(exchange.rank, exchange.size)))
    if manifest.ranks != exchange.size and (entry := manifest.entries[VALUES]).per_rank:
        return per_rank.LoadedValues(values, entry, manifest.ranks, exchange.size)
    return values


def _require_saved(name: str, holder: Holder, manifest: Manifest) -> None:
    if (entry := manifest.entries.get(name)) is None:
        raise SetupError(
            f"The checkpoint has no object named {name!r}. It has "
            f"{sorted(filter(str.isidentifier, manifest.entries))}. What was saved as "
            f"`{name}=x.state_dict()` is a plain value, and is returned: call "
            f"x.load_state_dict(load_checkpoint(...)[{name!r}]), and in future save `{name}=x`."
        )
    if entry.kind != holder.kind and "object" not in (entry.kind, holder.kind):
        raise SetupError(
            f"The {holder.kind} {name!r} cannot load the state of the saved {entry.kind}."
        )


def _require_fit(name: str, holder: Holder, manifest: Manifest, size: int, *, trains: bool) -> None:
    """Refuse a state that was split in another way. At another world size all get rank 0's."""
    entry = manifest.entries[name]
    if isinstance(holder, ModuleHolder) and engines.trains(holder.engine):
        engines.require_stage(holder.engine, name, entry.notes.get("stage"))
    if manifest.ranks == size:
        return
    keys = entry.per_rank
    if isinstance(holder, ModuleHolder):
        if size == 1:  # Rank 0's buffers and other state are the ones that were scored.
            named = holder.model.named_parameters(remove_duplicate=False)
            weights = {holder.bare(key) for key, _ in named}
            keys = tuple(key for key in keys if key in weights)
        if engines.trains(holder.engine) and "engine" in entry.notes:
            raise SetupError(
                f"DeepSpeed split the optimizer of {name!r} over {manifest.ranks} ranks, so it "
                f"cannot be loaded on {size}. For the weights alone, load into the plain model."
            )
    elif size == 1 and not trains:  # Nothing goes on from rank 0's place in the data.
        keys = entry.pieces
    if keys:
        error = per_rank.refusal(files.file_of(name, entry.sharded), keys, manifest.ranks, size)
        raise SetupError(f"In {name!r}: {error}")


def _load_one(
    exchange: Exchange, name: str, holder: Holder, manifest: Manifest, stored: Stored
) -> None:
    entry = manifest.entries[name]
    saved: Any = None
    targets: dict[KeyPath, Tensor] = {}

    def read() -> None:
        nonlocal saved
        rank = exchange.rank if manifest.ranks == exchange.size else 0
        # A module copies what it loads. Others keep it, and the file may soon be deleted.
        saved = per_rank.read(stored, name, entry, rank, mapped=isinstance(holder, ModuleHolder))

    def prepare() -> None:
        shards, among_shards = holder.shards_for(saved, entry.notes), {}
        for path, tensor in tensors_of(saved).items():
            if (target := shards.get(path)) is not None and target.size() != tensor.shape:
                raise SetupError(
                    f"It does not fit what was saved: {path[-1]!r} has the shape "
                    f"{tuple(target.size())}, and had {tuple(tensor.shape)}."
                )
            if tensor.is_meta and entry.sharded:
                target = torch.empty_like(tensor, device="cpu") if target is None else target
                among_shards[path] = target
            elif target is not None:
                files.fill(target, tensor)
            if target is not None:
                targets[path] = target
        if among_shards:
            files.read_shards(among_shards, stored, name)

    _step(exchange, name, read)
    _step(exchange, name, prepare)
    _step(exchange, name, lambda: holder.restore(files.replace(saved, targets), entry.notes))


def _holders(objects: Mapping[str, Any], *, may_be_sharded: bool) -> dict[str, Holder]:
    modules = {n: ModuleHolder(each) for n, each in objects.items() if isinstance(each, nn.Module)}
    may_be_sharded |= any(each.is_sharded for each in modules.values())
    in_engines = [layers(each.optimizer)[-1] for each in _engines(objects).values()]
    holders: dict[str, Holder] = dict(modules)
    for name, each in objects.items():
        if name in modules:
            if (wrappers := WrapperHolder(modules[name])).stateful:
                holders[f"{name}.wrappers"] = wrappers
        elif any(layers(each)[-1] is own for own in in_engines):
            continue  # Its engine saves and loads it.
        elif isinstance(layers(each)[-1], Optimizer):
            holders[name] = optimizer_holder(each, list(modules.values()))
        else:
            holders[name] = Holder(each, may_be_sharded=may_be_sharded)
    return holders


def _engines(objects: Mapping[str, Any]) -> dict[str, Any]:
    found = ((n, each) for n in sorted(objects) for each in layers(objects[n]) if is_engine(each))
    return {name: engine for name, engine in found if engines.trains(engine)}


def _with_engines_own(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects, and the optimizers and schedulers that engines among them hold."""
    parts = ("optimizer", "lr_scheduler")
    held = {f"{n}.{part}": getattr(e, part) for n, e in _engines(objects).items() for part in parts}
    return {**held, **objects}


def _require_same_names(names: list[list[str]]) -> None:
    if odd := odd_ranks(names):
        found = by_rank([str(each) for each in names])
        raise SetupError(f"The ranks passed different objects ({found}).", ranks=odd)


def _step(exchange: Exchange, name: str, work: Callable[[], T]) -> list[T]:
    return exchange.all_gather(partial(_named, name, work))


def _named(name: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:
        where = "" if name == VALUES else f"In {name!r}: "
        raise kind_of(error)(where + describe(error)) from error
