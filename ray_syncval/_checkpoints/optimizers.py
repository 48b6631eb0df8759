"""An optimizer's state, in the form that an optimizer of the unwrapped model would give it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._checkpoints.files import KeyPath, is_shard, tensors_of
from ray_syncval._checkpoints.holders import Holder, ModuleHolder, Notes, in_shards, is_fsdp1


# Torch's `get_optimizer_state_dict` is not used, as it steps an optimizer that has no state yet.
class OptimizerHolder(Holder):
    """Its notes name the parameters, if their model is in the same call."""

    kind = "optimizer"

    def __init__(self, given: Optimizer, owner: ModuleHolder | None) -> None:
        super().__init__(given)
        self._parameters = [p for group in given.param_groups for p in group["params"]]
        self._owner = owner

    def _names(self) -> list[str] | None:
        if self._owner is None:
            return None
        names = {id(p): self._owner.bare(name) for name, p in self._owner.model.named_parameters()}
        return [names[id(p)] for p in self._parameters]

    def state(self, rank: int) -> tuple[Any, Notes]:
        if is_instance(self._given, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            self._given.consolidate_state_dict(to=0)
            if rank:
                return {}, {}
        return self._given.state_dict(), {"names": self._names()}

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        parameters = dict(zip(self._order(saved, notes), self._parameters, strict=True))
        return {
            ("state", index, *path): _like(parameters[index], tensor)
            for index, state in saved["state"].items()
            if is_shard(parameters.get(index))
            for path, tensor in tensors_of(state).items()
            if tensor.dim()
        }

    def restore(self, state: Any, notes: Notes) -> None:
        order = iter(self._order(state, notes))
        groups = [
            {**group, "params": [next(order) for _ in group["params"]]}
            for group in state["param_groups"]
        ]
        self._given.load_state_dict({**state, "param_groups": groups})

    def _order(self, saved: Any, notes: Notes) -> list[Any]:
        """The saved index of each of our parameters. FSDP lists them in an order of its own."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != (own := [len(group["params"]) for group in self._given.param_groups]):
            raise SetupError(f"Its groups have {own} parameters, and the saved ones {sizes}.")
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        ours, theirs = self._names(), notes.get("names")
        if not ours or not theirs or sorted(ours) != sorted(theirs):
            return indices
        by_name = dict(zip(theirs, indices, strict=True))
        return [by_name[name] for name in ours]


def _like(parameter: Tensor, saved: Tensor) -> Tensor:
    if saved.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=saved.dtype)
    return parameter.new_empty(saved.shape, dtype=saved.dtype)  # As Adafactor's factors are made.


class FlatOptimizerHolder(Holder):
    """The optimizer of a model in the older FSDP, which translates its state by names."""

    kind = OptimizerHolder.kind

    def __init__(self, given: Optimizer, owner: ModuleHolder) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        super().__init__(given)
        self._owner = owner
        self._fsdp = FullyShardedDataParallel

    def state(self, rank: int) -> tuple[Any, Notes]:
        with in_shards(self._owner.model):
            state = self._fsdp.optim_state_dict(self._owner.model, self._given)
        names = [name for group in state["param_groups"] for name in group["params"]]
        indices = {name: index for index, name in enumerate(names)}
        return _rekeyed(state, indices), {"names": [self._owner.bare(name) for name in names]}

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        weights = self._owner.own_state()
        keys = {self._owner.bare(key): key for key in weights}
        if not notes.get("names") or not keys.keys() >= set(notes["names"]):
            raise SetupError(
                "It optimizes a FullyShardedDataParallel model, so it loads only a state that was "
                "saved in one call with the same model."
            )
        self._keys = {index: keys[name] for index, name in enumerate(notes["names"])}
        return {
            ("state", index, *path): weight.clone()
            for index, state in saved["state"].items()
            if is_shard(weight := weights[self._keys[index]])
            for path, tensor in tensors_of(state).items()
            if tensor.shape == weight.size()
        }

    def restore(self, state: Any, notes: Notes) -> None:
        model, named = self._owner.model, _rekeyed(state, self._keys)
        with in_shards(model):
            flat = self._fsdp.optim_state_dict_to_load(model, self._given, named)
        self._given.load_state_dict(flat)


def _rekeyed(state: Any, keys: dict[Any, Any]) -> dict[str, Any]:
    groups = [{**g, "params": [keys[key] for key in g["params"]]} for g in state["param_groups"]]
    return {"state": {keys[key]: s for key, s in state["state"].items()}, "param_groups": groups}


def optimizer_holder(given: Optimizer, modules: Sequence[ModuleHolder]) -> Holder:
    own = {id(p) for group in given.param_groups for p in group["params"]}
    owner = next((m for m in modules if own <= set(map(id, m.model.parameters()))), None)
    if owner is not None and is_fsdp1(owner.model):
        return FlatOptimizerHolder(given, owner)
    if any(hasattr(p, "_fsdp_flattened") for g in given.param_groups for p in g["params"]):
        raise SetupError(
            "An optimizer's state cannot be read without its FullyShardedDataParallel model. "
            "Pass that model in the same call."
        )
    return OptimizerHolder(given, owner)


# Where schedulers note the rates that they started from: in a group, and in themselves.
_GROUP_RATES = ("initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs")


def setting_names(keep: Collection[str], objects: Collection[Any]) -> list[str]:
    """The value of the `keep` option, checked."""
    names = [keep] if isinstance(keep, str) else list(keep)
    known = {key for group in _groups(objects) for key in group} - {"params"}
    if unknown := [name for name in names if name not in known]:
        raise SetupError(
            f"`keep` names {unknown[0]!r}, which is no setting of an optimizer in this call. "
            f"Their settings are {sorted(known)}."
        )
    return names


@contextmanager
def keeping(names: Collection[str], objects: Collection[Any]) -> Iterator[None]:
    """A schedule goes on from where it was saved, scaled to the rate that it now starts from."""
    before = [{key: _copy(value) for key, value in group.items()} for group in _groups(objects)]
    schedulers = list(_schedulers(objects)) if "lr" in names else []
    rates = [{k: v for k, v in vars(each).items() if k in _SCHEDULER_RATES} for each in schedulers]
    yield
    for old, group in zip(before, _groups(objects), strict=True):
        kept = {name: old[name] for name in names if name in old}
        if "lr" in kept:
            kept |= _rates(old, group)
        group.update(kept)
    for scheduler, own in zip(schedulers, rates, strict=True):
        vars(scheduler).update(own)
        scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def _rates(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A group's rates, at the saved point of its own schedule."""
    if "initial_lr" in own:
        rates = {key: own[key] for key in _GROUP_RATES if key in own}
        if started := saved.get("initial_lr"):
            rates["lr"] = saved["lr"] * (own["initial_lr"] / started)
        return rates
    # A scheduler that is built after the load starts from these, and not from "lr".
    if started := saved.get("max_lr", saved.get("initial_lr")):
        scale = own["lr"] / started
        return {key: saved[key] * scale for key in ("lr", *_GROUP_RATES) if key in saved}
    return {}


def _copy(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value


def _groups(objects: Iterable[Any]) -> list[dict[str, Any]]:
    return [g for each in objects if isinstance(each, Optimizer) for g in each.param_groups]


def _schedulers(objects: Iterable[Any]) -> Iterator[LRScheduler]:
    for each in objects:
        if isinstance(each, LRScheduler):
            yield each
            yield from _schedulers(getattr(each, "_schedulers", ()))
