"""What DTensors and wrappers show of the ranks that a model is spread over."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.optional import is_instance
from ray_syncval._exchange.layout import Layout, Ranks, Ties
from ray_syncval._tensors.values import map_tensors

# Which part of a tensor a rank holds: its place on, and the length of, each axis that splits it.
Piece = tuple[tuple[int, int], ...]


def is_spread(tensor: Tensor) -> bool:
    """Whether each rank may hold only a part of the tensor."""
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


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

    def ties(
        self,
        tensors: Iterable[Tensor],
        fsdp1: Iterable[Any],
        fsdp2: Iterable[Any],
        wrapped: set[Ranks],
    ) -> Ties:
        """The groups behind `tensors`, given the modules under FSDP and the wrappers' groups."""
        by_fsdp = {id(tensor): self.axes(mesh) for tensor, mesh in _fsdp_meshes(fsdp2)}
        wrapped = wrapped.union(*by_fsdp.values())
        split, mirrored = set(), set()
        specs = [
            (spec, by_fsdp.get(id(t), [])) for t in tensors if (spec := spec_of(t)) is not None
        ]
        specs += [(spec, []) for wrapper in fsdp1 for spec in flattened_specs(wrapper)]
        for spec, fsdp_axes in specs:
            for ranks, placement in zip(self.axes(spec.mesh), spec.placements, strict=True):
                if placement.is_replicate():
                    if not _within(ranks, wrapped):
                        mirrored.add(ranks)
                elif not _within(ranks, fsdp_axes):
                    split.add(ranks)
        return Ties(_real(split), _real(mirrored), _real(wrapped))

    def whole(self, value: Any, layout: Layout) -> Any:
        """`value` with plain tensors that hold all of this seat's batch. It communicates."""
        return map_tensors(value, lambda tensor: self._whole(tensor, layout))

    def _whole(self, tensor: Any, layout: Layout) -> Tensor:
        if is_spread(tensor):
            from torch.distributed.tensor import Replicate

            wanted = []
            for ranks, now in zip(self.axes(tensor.device_mesh), tensor.placements, strict=True):
                inside = layout.seats_among(ranks) == 1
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
