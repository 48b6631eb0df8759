"""The model under its wrappers, and the state that a pass must leave as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance


def is_spread(tensor: torch.Tensor) -> bool:
    """Whether each rank holds only a part of the tensor."""
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


class Model:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, nn.Module):
            raise SetupError(f"The model must be a torch.nn.Module, not {type(given).__name__}.")
        self.modules = list(given.modules())
        self.replicas = [m for m in self.modules if isinstance(m, DistributedDataParallel)]
        self._fsdp2 = self._of_fsdp("FSDPModule")
        self._fsdp1 = self._of_fsdp("FullyShardedDataParallel")
        # A sharded model communicates inside `forward`, so all ranks must call it equally often.
        self.sharded = bool(self._fsdp1 or self._fsdp2)
        self.inner = _inside_ddp(given)
        self._reshard()
        self.device = self._find_device()

    def _of_fsdp(self, kind: str) -> list[Any]:
        return [m for m in self.modules if is_instance(m, "torch.distributed.fsdp", kind)]

    def _find_device(self) -> torch.device | None:
        """Where inputs go. Refuses a model that is split in a way that needs the same batch."""
        meshes = []
        parameter: Any
        for name, parameter in self.inner.named_parameters():
            if is_spread(parameter):
                *outer, last = parameter.placements
                if not (self._fsdp2 and last.is_shard() and all(p.is_replicate() for p in outer)):
                    raise SetupError(
                        f"The parameter {name!r} is split by something other than FSDP, such as "
                        "tensor parallelism, where ranks must see the same batch. `validate` gives "
                        "each rank its own, so it takes plain, DDP and FSDP models only."
                    )
                meshes.append(parameter.device_mesh)
        if meshes:  # The shards themselves may be offloaded to the CPU.
            return torch.empty(0, device=meshes[0].device_type).device
        if self._fsdp1:
            return torch.device(self._fsdp1[0].compute_device)
        first = next(chain(self.inner.parameters(), self.inner.buffers()), None)
        return None if first is None else first.device

    def whole_parameters(self) -> dict[str, torch.Tensor]:
        """The parameters of which each rank should hold a full and equal copy."""
        if self._fsdp1:  # Its shards are plain tensors.
            return {}
        return {name: p for name, p in self.inner.named_parameters() if not is_spread(p)}

    def _reshard(self) -> None:
        """Free what a forward left gathered: FSDP would use it even after an optimizer's step."""
        for module in self._fsdp2:
            module.reshard()
        for module in self._fsdp1:
            handle = module._handle if module._is_root is not None else None  # None: never run.
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                from torch.distributed.fsdp._runtime_utils import _reshard

                _reshard(module, handle, free_unsharded_flat_param=True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients. Afterwards modes and buffers are as before."""
        modes = [(module, module.training) for module in self.modules]
        syncs = [(ddp, ddp.require_forward_param_sync) for ddp in self.replicas]
        buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self.modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        try:
            torch.clear_autocast_cache()  # It may hold weights from before the optimizer's step.
            self.inner.eval()
            for ddp in self.replicas:  # One deeper in the model would broadcast its buffers.
                ddp.require_forward_param_sync = False
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:
                if module.training != training:
                    module.train(training)  # An override may have work to undo, as LoRA's has.
            for module, training in modes:
                if module.training != training:  # A module with two parents was switched again.
                    module.training = training
            for ddp, sync in syncs:
                ddp.require_forward_param_sync = sync
            for module, name, buffer, saved in buffers:
                # A module that replaced a buffer, to grow a cache, may also have noted its size.
                current = module._buffers.get(name)
                if current is not None and current.shape == saved.shape:
                    overwrite(buffer, saved)
                    module._buffers[name] = buffer
            self._reshard()
            # Autocast caches weights that it cast without gradients, and training would reuse them.
            torch.clear_autocast_cache()


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Set a tensor's values without telling autograd, as the old ones will be back in time."""
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if tensor.layout != torch.strided:
            tensor.copy_(values)
            return
        target = tensor.data
        if 0 in tensor.stride():  # An expanded tensor can be written only where it is stored.
            stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
            target, values = target[stored], values[stored]
        target.copy_(values)


def _inside_ddp(model: nn.Module) -> nn.Module:
    compiled = getattr(model, "_orig_mod", None)
    if isinstance(compiled, DistributedDataParallel):
        model = compiled
    return model.module if isinstance(model, DistributedDataParallel) else model
