"""The model under its wrappers, and the state that a pass must leave as it found it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._data.plan import generators_of
from ray_syncval._distributed.groups import Layout, ParallelGroups, Ranks
from ray_syncval._tensors.batches import map_tensors

# Which part of a tensor a rank holds: its place on, and the length of, each axis that splits it.
Piece = tuple[tuple[int, int], ...]
# Copies of buffers beyond this many bytes go to the host. Checksums need less than as much again.
_SAVED_ON_DEVICE = 2**27


def is_spread(tensor: Tensor) -> bool:
    """Whether each rank may hold only a part of the tensor."""
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 holds its values. What it shows may be empty or stale, so we leave it."""
    return hasattr(tensor, "ds_id")


def is_flattened(tensor: Tensor) -> bool:
    """Whether the older FSDP holds it, as a flat tensor or a piece of one."""
    return hasattr(tensor, "_fsdp_flattened")


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_spread(tensor) else tensor  # type: ignore[no-any-return]


def spec_of(tensor: Any) -> Any:
    """The mesh and placements of a DTensor, also of one that was made local for DDP. Or None."""
    return tensor._spec if is_spread(tensor) else getattr(tensor, "_st_info", None)


def flattened_specs(wrapper: Any) -> list[Any]:
    """Those of the DTensors whose local parts an FSDP1 wrapper holds in its flat parameter."""
    noted = wrapper._handle.flat_param._param_extensions if wrapper._handle else ()
    return [spec for spec in noted if hasattr(spec, "placements")]


def ranks_of(group: Any) -> Ranks:
    return tuple(dist.get_process_group_ranks(group))


class Meshes:
    """This rank's groups on meshes. They are slow to look up, and many tensors share a mesh."""

    def __init__(self) -> None:
        self._axes: dict[Any, list[Ranks]] = {}

    def axes(self, mesh: Any) -> list[Ranks]:
        """For each axis, the ranks in line with this one."""
        if mesh not in self._axes:
            place, ranks = mesh.get_coordinate(), mesh.mesh
            if place is None:
                raise SetupError(
                    f"The model's mesh holds only {name_ranks(ranks.flatten().tolist())}. "
                    "Give each rank its own slice of one mesh over all ranks."
                )
            lines = ((*place[:axis], slice(None), *place[axis + 1 :]) for axis in range(mesh.ndim))
            self._axes[mesh] = [tuple(ranks[line].tolist()) for line in lines]
        return self._axes[mesh]

    def parallel_groups(
        self,
        tensors: Iterable[Tensor],
        fsdp1: Iterable[Any],
        fsdp2: Iterable[Any],
        wrapped: set[Ranks],
    ) -> ParallelGroups:
        """The groups behind `tensors`, given the modules under FSDP and the wrappers' groups."""
        by_fsdp = {id(tensor): self.axes(mesh) for tensor, mesh in _fsdp_meshes(fsdp2)}
        wrapped = wrapped.union(*by_fsdp.values())
        split, replicated = set(), set()
        specs = [
            (spec, by_fsdp.get(id(t), [])) for t in tensors if (spec := spec_of(t)) is not None
        ]
        specs += [(spec, []) for wrapper in fsdp1 for spec in flattened_specs(wrapper)]
        for spec, fsdp_axes in specs:
            for ranks, placement in zip(self.axes(spec.mesh), spec.placements, strict=True):
                if placement.is_replicate():
                    if not _within(ranks, wrapped):
                        replicated.add(ranks)
                elif not _within(ranks, fsdp_axes):
                    split.add(ranks)
        return ParallelGroups(_real(split), _real(replicated), _real(wrapped))

    def whole(self, value: Any, layout: Layout) -> Any:
        """`value` with plain tensors that hold all of this dp_rank's batch. It communicates."""
        return map_tensors(value, lambda tensor: self._whole(tensor, layout))

    def _whole(self, tensor: Any, layout: Layout) -> Tensor:
        if is_spread(tensor):
            from torch.distributed.tensor import Replicate

            wanted = []
            for ranks, now in zip(self.axes(tensor.device_mesh), tensor.placements, strict=True):
                inside = layout.dp_ranks_among(ranks) == 1
                if not (inside or now.is_replicate() or now.is_shard(0)):
                    raise SetupError(
                        f"`step` returned a DTensor that is split between {name_ranks(ranks)}, "
                        "which got different batches. Pass data_parallel=, the ranks that get "
                        "different data."
                    )
                wanted.append(Replicate() if inside else now)
            tensor = tensor.redistribute(placements=wanted).to_local()
        pending = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
        return tensor.wait() if is_instance(tensor, *pending) else tensor  # type: ignore[no-any-return]


def piece_of(spec: Any) -> Piece:
    axes = zip(spec.mesh.get_coordinate(), spec.mesh.shape, spec.placements, strict=True)
    return tuple((at, length) for at, length, placement in axes if not placement.is_replicate())


def _real(groups: set[Ranks]) -> tuple[Ranks, ...]:
    return tuple(sorted(group for group in groups if len(group) > 1))


def _within(ranks: Ranks, groups: Iterable[Ranks]) -> bool:
    return any(set(ranks) <= set(group) for group in groups)


def _fsdp_meshes(modules: Iterable[Any]) -> Iterator[tuple[Tensor, Any]]:
    """Each parameter that `fully_shard` manages, and the mesh that it does so on."""
    for module in modules:
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for managed in group.fsdp_params:
                home = managed._module_info
                yield getattr(home.module, home.param_name), managed.mesh_info.mesh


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
        self._fsdp2 = self._of_kind("torch.distributed.fsdp", "FSDPModule")
        self.fsdp1 = self._of_kind("torch.distributed.fsdp", "FullyShardedDataParallel")
        self._engines = self._of_kind("deepspeed.runtime.engine", "DeepSpeedEngine")
        self.inner = _inside_ddp(given)
        self.reshard()
        self._tensors = list(chain(self.inner.parameters(), self.inner.buffers()))
        if self.replicas and self.inner._forward_pre_hooks:
            # torch's hook for DDP over tensor parallelism turns parameters into plain attributes.
            self._tensors += [v for m in self.modules for v in vars(m).values() if is_spread(v)]
        self._specs = [spec for tensor in self._tensors if (spec := spec_of(tensor)) is not None]
        # A sharded model communicates inside `forward`, so all ranks must call it equally often.
        self.sharded = bool(
            self.fsdp1 or self._fsdp2 or self._specs or any(map(is_partitioned, self._tensors))
        )
        self.meshes = Meshes()
        self.device = self._find_device()
        self.spans_devices = len({tensor.device for tensor in self._tensors}) > 1
        self.device_type = self.device.type if self.device else "cpu"

    def _of_kind(self, package: str, kind: str) -> list[Any]:
        return [m for m in self.modules if is_instance(m, package, kind)]

    def _find_device(self) -> torch.device | None:
        """Where inputs go."""
        if self._specs:  # The shards themselves may be offloaded to the CPU.
            return torch.empty(0, device=self._specs[0].mesh.device_type).device
        if self.fsdp1:
            return torch.device(self.fsdp1[0].compute_device)
        if self._engines:
            return torch.device(self._engines[0].device)
        # Accelerate leaves offloaded weights on the meta device, and moves the inputs itself.
        return next((tensor.device for tensor in self._tensors if not tensor.is_meta), None)

    def parallel_groups(self) -> ParallelGroups:
        """The groups of ranks that this rank's model is spread or copied over."""
        groups = [module.process_group for module in chain(self.replicas, self.fsdp1)]
        groups += [g for module in self.fsdp1 if (g := getattr(module, "_inter_node_pg", None))]
        groups += [engine.data_parallel_group for engine in self._engines]
        wrapped = set(map(ranks_of, set(groups)))
        if self.sharded:
            return self.meshes.parallel_groups(self._tensors, self.fsdp1, self._fsdp2, wrapped)
        ddp = next((each for each in self.replicas if each.module is self.inner), None)
        whole = ddp is not None and ddp.broadcast_buffers and not ddp.parameters_to_ignore
        copies = ranks_of(ddp.process_group) if ddp is not None and whole else ()
        return ParallelGroups(data_parallel=tuple(sorted(wrapped)), copies=copies)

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
        buffers = _SavedBuffers(self.modules)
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
            buffers.restore()
            self.reshard()
            # Autocast caches weights that it cast without gradients, and training would reuse them.
            torch.clear_autocast_cache()

    def _traces_fixed(self) -> ExitStack:
        """Frozen and exported modules keep the mode that they were traced in."""
        undo, stay = ExitStack(), lambda mode=True: None
        for module in self.modules:
            exported = "train" in vars(module) and is_instance(module, "torch.fx", "GraphModule")
            if exported or not _has_mode(module):
                undo.enter_context(replaced(module, train=stay, eval=stay))
        return undo


class _SavedBuffers:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = [(m, dict(m._buffers.items()), dict(vars(m))) for m in modules]
        found = {id(b): b for _, held, _ in self._modules for b in held.values() if b is not None}
        self._values: dict[int, Tensor] = {}
        room = _SAVED_ON_DEVICE
        for key, buffer in found.items():
            if not nn.parameter.is_lazy(buffer):
                own = local_part(buffer).detach()
                fits = (size := own.numel() * own.itemsize) <= room
                room -= size * fits
                self._values[key] = own.clone() if fits or own.is_meta else own.to("cpu", copy=True)

    def restore(self) -> None:
        for module, held, attributes in self._modules:
            now = dict(module._buffers.items())
            if any(held.get(name) is None and now[name] is not None for name in now):
                _forget_first_forward(module, held, attributes)
            for name, buffer in held.items():
                saved, current = self._values.get(id(buffer)), now.get(name)
                if buffer is None or saved is None or current is None:
                    continue
                # A module that replaced a buffer, to grow a cache, may also have noted its size.
                if local_part(current).shape == saved.shape:
                    overwrite(local_part(buffer), saved)
                    module._buffers[name] = buffer


def _forget_first_forward(module: nn.Module, held: dict[str, Any], before: dict[str, Any]) -> None:
    """Take back the buffers that a module has made, and its notes of them, such as a length."""
    for name, _ in list(module._buffers.items()):
        if name in held:
            module._buffers[name] = held[name]
        else:
            delattr(module, name)
    attributes = vars(module)
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _has_mode(module: nn.Module) -> bool:
    return hasattr(module, "training")  # A frozen one has none.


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
        if values.device != target.device and values.stride() != target.stride():
            values = torch.empty_like(target, device="cpu").copy_(values)  # Or CUDA stages a copy.
        target.copy_(values)


def _inside_ddp(model: nn.Module) -> nn.Module:
    compiled = getattr(model, "_orig_mod", None)
    if isinstance(compiled, DistributedDataParallel):
        model = compiled
    return model.module if isinstance(model, DistributedDataParallel) else model


@contextmanager
def preserved_randomness(data: Any = None) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators, and those of a loader and its samplers."""
    generators = [torch.default_generator, *generators_of(data)]
    for held in getattr(data, "__dict__", {}).values():  # Ray's prepared loader is a wrapper.
        if issubclass(type(held), DataLoader):
            generators += generators_of(held)
    if torch.cuda.is_initialized():  # A model may lie on several devices.
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
