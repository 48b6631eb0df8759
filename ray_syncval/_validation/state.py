"""All that a model's `state_dict()` holds on this rank, read without communicating."""

import copy
import math
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError
from ray_syncval._validation.meshes import Piece, is_spread, local_part, piece_of, spec_of
from ray_syncval._validation.model import Model


class State:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.tensors: dict[str, Tensor] = {}
        self.pieces: dict[str, Piece] = {}
        self.unsaved: dict[str, Tensor | None] = {}  # Buffers that no checkpoint holds.
        if model.fsdp1:
            self._add_flat_parameters()
        else:
            for name, parameter in model.inner.named_parameters():
                self._add(name, parameter)
        self.parameters = set(self.tensors)
        for path, module in model.inner.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is None:  # The pass may fill it, with a first hidden state.
                    self.unsaved[f"{path}.{name}".lstrip(".")] = None
                elif name not in module._non_persistent_buffers_set:
                    self._add(f"{path}.{name}".lstrip("."), buffer)
                elif not nn.parameter.is_lazy(buffer):
                    self.unsaved[f"{path}.{name}".lstrip(".")] = local_part(buffer)
        self._metadata = None

    def _add(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise SetupError(f"{name!r} has no values yet. Run the lazy model once first.")
        if (spec := spec_of(tensor)) is None:
            self.tensors[name] = tensor
        elif spec.mesh.get_coordinate() is not None:
            self._add_piece(name, local_part(tensor), piece_of(spec))

    def _add_flat_parameters(self) -> None:
        wrappers = set(map(id, self._model.fsdp1))  # A module may define ==, as torchmetrics' do.
        for path, module in self._model.inner.named_modules():
            if id(module) in wrappers and (handle := module._handle):
                piece = ((module.rank, module.world_size),) if handle.uses_sharded_strategy else ()
                shard = getattr(handle.flat_param, "_local_shard", handle.flat_param)
                self._add_piece(f"{path}._flat_param".lstrip("."), shard, piece)

    def _add_piece(self, name: str, tensor: Tensor, piece: Piece) -> None:
        # No other rank holds a piece of a tensor that is cut into one for each.
        if math.prod(length for _, length in piece) < dist.get_world_size():
            self.tensors[name], self.pieces[name] = tensor, piece

    def extras(self) -> dict[str, Any]:
        """What modules save beside parameters and buffers, such as packed quantized weights."""
        model = self._model
        if not any(map(_saves_more, model.modules)):
            return {}
        saved: Any = {}
        with suppress(Exception):  # A model that cannot be saved may still be scored.
            if not model.fsdp1:
                saved = model.inner.state_dict()
            else:  # Its `state_dict` gathers the shards.
                for path, module in model.inner.named_modules():
                    if _overrides(module, "get_extra_state"):
                        saved[f"{path}._extra_state".lstrip(".")] = module.get_extra_state()
        self._metadata = getattr(saved, "_metadata", None)
        names = {name for name, _ in model.inner.named_parameters()} | self.tensors.keys()
        known = set(map(_address, self.tensors.values())) - {None}
        return {
            name: value
            for name, value in saved.items()
            if name not in names and not is_spread(value) and _address(value) not in known
        }

    def load_extras(self, extras: dict[str, Any]) -> None:
        given: Any = OrderedDict(copy.deepcopy(extras))
        if self._model.fsdp1:
            for name, value in given.items():
                self._model.inner.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        else:
            given._metadata = self._metadata
            self._model.inner.load_state_dict(given, strict=False)


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _saves_more(module: nn.Module) -> bool:
    methods = "get_extra_state", "_save_to_state_dict", "state_dict"
    return bool(module._state_dict_hooks) or any(_overrides(module, name) for name in methods)


def _address(value: Any) -> int | None:
    try:
        return value.data_ptr() if isinstance(value, Tensor) else None
    except RuntimeError:  # A sparse tensor has none.
        return None
