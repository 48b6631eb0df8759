"""An optimizer's state, in the form that an optimizer of the unwrapped model would give it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance
from ray_syncval._checkpoints.files import is_shard, tensors_of
from ray_syncval._checkpoints.holders import AS_RANK_ZERO, Holder, ModuleHolder, Notes
from ray_syncval._checkpoints.wrappers import layers
from ray_syncval._tensors.batches import Path as KeyPath
from ray_syncval._tensors.checksums import is_dense
from ray_syncval._validation.model import is_flattened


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
        bare = layers(self._given)[-1]
        if is_instance(bare, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            bare.consolidate_state_dict(to=0)
            if rank:
                return AS_RANK_ZERO, {}
        return self._given.state_dict(), {"names": self._names()}

    def in_step(self) -> set[int]:
        kept = self._owner.in_step() if self._owner else set()
        held = getattr(self._given, "state", {})
        states = (s for p, s in held.items() if is_dense(p) and p.data_ptr() in kept)
        return {each.data_ptr() for state in states for each in state.values() if is_dense(each)}

    def shards_for(self, saved: Any, notes: Notes) -> dict[KeyPath, Tensor]:
        if not _has_torchs_layout(saved):
            return super().shards_for(saved, notes)
        parameters = dict(zip(self._order(saved, notes), self._parameters, strict=True))
        return {
            ("state", index, *path): _like(parameters[index], tensor)
            for index, state in saved["state"].items()
            if is_shard(parameters.get(index))
            for path, tensor in tensors_of(state).items()
            if tensor.dim()
        }

    def restore(self, state: Any, notes: Notes) -> None:
        if _has_torchs_layout(state):
            order = iter(self._order(state, notes))
            groups = [
                {**group, "params": [next(order) for _ in group["params"]]}
                for group in state["param_groups"]
            ]
            state = {**state, "param_groups": groups}
        self._given.load_state_dict(state)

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


def _has_torchs_layout(state: Any) -> bool:
    """A subclass that wraps other optimizers, such as a Lookahead, may have any other."""
    return isinstance(state, dict) and state.keys() >= {"state", "param_groups"}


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
        with self._owner.in_shards():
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
        with self._owner.in_shards():
            flat = self._fsdp.optim_state_dict_to_load(model, self._given, named)
        self._given.load_state_dict(flat)


def _rekeyed(state: Any, keys: dict[Any, Any]) -> dict[str, Any]:
    groups = [{**g, "params": [keys[key] for key in g["params"]]} for g in state["param_groups"]]
    return {"state": {keys[key]: s for key, s in state["state"].items()}, "param_groups": groups}


def optimizer_holder(given: Any, modules: Sequence[ModuleHolder]) -> Holder:
    if any(type(each).__module__.startswith("deepspeed.runtime") for each in layers(given)):
        raise SetupError(
            "DeepSpeed's optimizer is a part of its engine. Pass that in the same call."
        )
    own = {id(p): p for group in given.param_groups for p in group["params"]}
    owner = next((m for m in modules if own.keys() <= set(map(id, m.model.parameters()))), None)
    if owner is not None and owner.fsdp1:
        return FlatOptimizerHolder(given, owner)
    if any(map(is_flattened, own.values())):
        raise SetupError(
            "An optimizer's state cannot be read without its FullyShardedDataParallel model. "
            "Pass that model in the same call."
        )
    if given is not layers(given)[-1] and not isinstance(given, Optimizer):
        return Holder(given)  # It may lay its state out in any way.
    return OptimizerHolder(given, owner)
