"""The model under its wrappers, and the state that a pass must leave as it found it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._base.patching import replaced
from ray_syncval._exchange.layout import Ties
from ray_syncval._validation.meshes import (
    Meshes,
    Piece,
    flattened_specs,
    is_spread,
    local_part,
    piece_of,
    ranks_of,
    spec_of,
)


class Model:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, nn.Module):
            exported = is_instance(given, "torch.export", "ExportedProgram")
            raise SetupError(
                f"The model must be a torch.nn.Module, not {type(given).__name__}."
                + (" Pass its .module()." if exported else "")
            )
        self.modules = list(given.modules())
        self.replicas = [m for m in self.modules if isinstance(m, DistributedDataParallel)]
        self._fsdp2 = self._of_fsdp("FSDPModule")
        self.fsdp1 = self._of_fsdp("FullyShardedDataParallel")
        self.inner = _inside_ddp(given)
        self.reshard()
        self._tensors = list(chain(self.inner.parameters(), self.inner.buffers()))
        if self.replicas and self.inner._forward_pre_hooks:
            # torch's hook for DDP over tensor parallelism turns parameters into plain attributes.
            self._tensors += [v for m in self.modules for v in vars(m).values() if is_spread(v)]
        self._specs = [spec for tensor in self._tensors if (spec := spec_of(tensor)) is not None]
        # A sharded model communicates inside `forward`, so all ranks must call it equally often.
        self.sharded = bool(self.fsdp1 or self._fsdp2 or self._specs)
        self.meshes = Meshes()
        self.device = self._find_device()

    def _of_fsdp(self, kind: str) -> list[Any]:
        return [m for m in self.modules if is_instance(m, "torch.distributed.fsdp", kind)]

    def _find_device(self) -> torch.device | None:
        """Where inputs go."""
        if self._specs:  # The shards themselves may be offloaded to the CPU.
            return torch.empty(0, device=self._specs[0].mesh.device_type).device
        if self.fsdp1:
            return torch.device(self.fsdp1[0].compute_device)
        return self._tensors[0].device if self._tensors else None

    def ties(self) -> Ties:
        """The groups of ranks that this rank's model is spread or copied over."""
        groups = [module.process_group for module in chain(self.replicas, self.fsdp1)]
        groups += [g for module in self.fsdp1 if (g := getattr(module, "_inter_node_pg", None))]
        wrapped = set(map(ranks_of, set(groups)))
        if self.sharded:
            return self.meshes.ties(self._tensors, self.fsdp1, self._fsdp2, wrapped)
        ddp = next((each for each in self.replicas if each.module is self.inner), None)
        whole = ddp is not None and ddp.broadcast_buffers and not ddp.parameters_to_ignore
        copies = ranks_of(ddp.process_group) if ddp is not None and whole else ()
        return Ties(wrapped=tuple(sorted(wrapped)), copies=copies)

    def _wrapper_of(self, flat_parameter: str) -> Any:
        return self.inner.get_submodule(flat_parameter.rpartition(".")[0])

    def piece_within(self, name: str) -> Piece:
        """Which part of its layers a parameter held before FSDP1 flattened and sharded it."""
        flat = self.fsdp1 and name.endswith("_flat_param")
        specs = flattened_specs(self._wrapper_of(name)) if flat else []
        return tuple(cut for spec in specs for cut in piece_of(spec))

    def shards_without(self, name: str, rank: int) -> bool:
        """Whether FSDP keeps a parameter on a group that `rank` is not in, as an expert's."""
        if self.fsdp1:
            module = self._wrapper_of(name)
            is_hybrid = getattr(module, "_inter_node_pg", None) is not None
            return not is_hybrid and rank not in ranks_of(module.process_group)
        spec = spec_of(dict(self.inner.named_parameters())[name]) if self._fsdp2 else None
        return spec is not None and rank not in spec.mesh.mesh

    def reshard(self) -> None:
        """Free what a forward left gathered: FSDP would use it even after an optimizer's step."""
        for module in self._fsdp2:
            module.reshard()
        for module in self.fsdp1:
            handle = module._handle if module._is_root is not None else None  # None: never run.
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                from torch.distributed.fsdp._runtime_utils import _reshard

                _reshard(module, handle, free_unsharded_flat_param=True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients. Afterwards modes and buffers are as before."""
        modes = [(module, module.training) for module in self.modules if _has_mode(module)]
        syncs = [(ddp, ddp.require_forward_param_sync) for ddp in self.replicas]
        buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self.modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        localized = [
            (module, name, parameter)
            for module in (self.modules if self._specs else ())
            for name, parameter in module._parameters.items()
            if hasattr(parameter, "_st_info")
        ]
        try:
            torch.clear_autocast_cache()  # It may hold weights from before the optimizer's step.
            with self._traces_fixed():
                self.inner.eval()
            for ddp in self.replicas:  # One deeper in the model would broadcast its buffers.
                ddp.require_forward_param_sync = False
            with torch.no_grad():
                yield
        finally:
            with self._traces_fixed():
                for module, training in modes:
                    if module.training != training:
                        module.train(training)  # An override may have work to undo, as LoRA's has.
            for module, training in modes:
                if module.training != training:  # A module with two parents was switched again.
                    module.training = training
            for module, name, parameter in localized:  # Their stand-ins would get no gradients.
                setattr(module, name, parameter)
            for ddp, sync in syncs:
                ddp.require_forward_param_sync = sync
            for module, name, buffer, saved in buffers:
                # A module that replaced a buffer, to grow a cache, may also have noted its size.
                current = module._buffers[name] if name in module._buffers else None  # noqa: SIM401
                if current is not None and current.shape == saved.shape:
                    overwrite(buffer, saved)
                    module._buffers[name] = buffer
            self.reshard()
            # Autocast caches weights that it cast without gradients, and training would reuse them.
            torch.clear_autocast_cache()

    def _traces_fixed(self) -> ExitStack:
        """Frozen and exported modules keep the mode that they were traced in."""
        undo = ExitStack()
        for module in self.modules:
            exported = "train" in vars(module) and is_instance(module, "torch.fx", "GraphModule")
            if exported or not _has_mode(module):
                undo.enter_context(replaced(module, train=_stay, eval=_stay))
        return undo


def _stay(mode: bool = True) -> None:
    pass


def _has_mode(module: nn.Module) -> bool:
    return hasattr(module, "training")  # A frozen one has none.


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Set a tensor's values without telling autograd, as the old ones will be back in time."""
    if is_spread(tensor) and is_spread(values):
        tensor, values = local_part(tensor), local_part(values)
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
