"""Which ranks get different data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ray_syncval._base.errors import SetupError, by_rank, name_ranks
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import warn

T = TypeVar("T")
Ranks = tuple[int, ...]
GROUP_ADVICE = (
    "data_parallel=, the ranks that get different data, as a 1-D DeviceMesh or a ProcessGroup"
)


@dataclass(frozen=True)
class Layout:
    """The data is split into one share for each data-parallel rank."""

    dp_rank: int
    dp_size: int
    dp_rank_of: Ranks = ()  # By global rank. Empty if that is the rank itself.

    @cached_property
    def members(self) -> list[list[int]]:
        """The ranks that get each share."""
        members: list[list[int]] = [[] for _ in range(self.dp_size)]
        for rank, dp_rank in enumerate(self.dp_rank_of or range(self.dp_size)):
            members[dp_rank].append(rank)
        return members

    @property
    def shared(self) -> bool:
        """Whether any ranks get the same batch."""
        return len(self.dp_rank_of) > self.dp_size

    def by_dp_rank(self, by_rank: Sequence[T]) -> list[T]:
        """For each share, the entry of the first rank that gets it."""
        return [by_rank[ranks[0]] for ranks in self.members] if self.dp_rank_of else list(by_rank)

    def dp_ranks_among(self, ranks: Iterable[int]) -> int:
        return len({self.dp_rank_of[rank] if self.dp_rank_of else rank for rank in ranks})


class ParallelGroups(NamedTuple):
    """The groups that one rank is in."""

    tensor_parallel: tuple[Ranks, ...] = ()  # Each holds a part of a layer, and needs one batch.
    replicated: tuple[Ranks, ...] = ()  # Their DTensors are replicated, and no wrapper says why.
    data_parallel: tuple[Ranks, ...] = ()  # DDP's and FSDP's, which work with any batches.
    given: Ranks | None = None  # `data_parallel`.
    copies: Ranks = ()  # Of a DDP that makes all parameters and buffers equal.

    @property
    def plain(self) -> bool:
        return not self.tensor_parallel and not self.replicated and self.given is None


class RunLayout:
    """What a trainer's run knows of its layout: the trainer's option, or else its last pass."""

    def __init__(self, make_group: Callable[[], Any] | None = None) -> None:
        self._make_group = make_group
        self.last: Layout | None = None
        self.declared: Layout | None = None  # The trainer's option, once a report has shown it.
        self.summed_blindly = False  # Whether a "sum" was taken before anything showed the layout.

    @property
    def is_awaited(self) -> bool:
        """Whether the trainer has an option that no report or pass has shown yet."""
        return self._make_group is not None and not (self.declared or self.last)

    def note(self, layout: Layout, rank: int) -> None:
        """Take the layout of a pass."""
        before, self.last = self.last, layout
        if rank or self._make_group:
            return
        if before is None and self.summed_blindly and layout.shared:
            warn(
                'A "sum" was reduced before the first pass showed that ranks share a batch, so it '
                "counted their copies more than once. Give the trainer `data_parallel`.",
                name="copies-counted",
            )
        elif before is not None and before.members != layout.members:
            warn(
                "The passes of this run differ in which ranks share a batch, and a report is "
                'reduced as in the last pass, so a "sum" may count ranks too often or not at all. '
                "Give the trainer `data_parallel`.",
                name="copies-counted",
            )

    @cached_property
    def data_parallel(self) -> Any:
        return self._make_group() if self._make_group else None


def given_ranks(data_parallel: Any, run: RunLayout | None = None) -> Ranks | None:
    """The ranks of a call's `data_parallel` option, or else of the trainer's."""
    if data_parallel is None and run is not None:
        data_parallel = run.data_parallel
    if data_parallel is None:
        return None
    if is_instance(data_parallel, "torch.distributed.device_mesh", "DeviceMesh"):
        if data_parallel.ndim != 1:
            raise SetupError(
                f"`data_parallel` is a mesh of {data_parallel.ndim} dimensions. Pass only the one "
                "along which the data differs, as in mesh['dp']."
            )
        ranks = tuple(data_parallel.mesh.tolist())
    elif isinstance(data_parallel, dist.ProcessGroup):
        ranks = tuple(dist.get_process_group_ranks(data_parallel))
    else:
        raise SetupError(
            "`data_parallel` must be a 1-D DeviceMesh or a ProcessGroup that this rank is in, "
            f"not {data_parallel!r}."
        )
    if dist.get_rank() not in ranks:
        raise SetupError(f"`data_parallel` holds {name_ranks(ranks)}. Pass this rank's own group.")
    return ranks


def largest_in(group: Any, numbers: Sequence[int], device: torch.device) -> list[int]:
    """The maximum of each number over a user's group, all of whose ranks must make the call."""
    found = torch.tensor(numbers, device=device)
    dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return found.tolist()


def layout_of(parallel_groups: Sequence[ParallelGroups], rank: int) -> Layout:
    """The layout that all ranks' groups imply. It refuses on all ranks or on none."""
    if any(each.given is not None for each in parallel_groups):
        dp_rank_of = _given_dp_ranks(parallel_groups)
    else:
        same = (
            group for each in parallel_groups for group in each.tensor_parallel + each.replicated
        )
        dp_rank_of = joined(same, len(parallel_groups))
    return Layout(dp_rank_of[rank], max(dp_rank_of) + 1, dp_rank_of)


def joined(groups: Iterable[Ranks], size: int) -> Ranks:
    """A number for each rank, which is the same for ranks that a chain of groups links."""
    parent = list(range(size))

    def root(rank: int) -> int:
        while parent[rank] != rank:
            rank = parent[rank]
        return rank

    for group in set(groups):
        roots = {root(rank) for rank in group}
        lowest = min(roots)
        for each in roots:
            parent[each] = lowest
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(root(rank), len(numbers)) for rank in range(size))


def _given_dp_ranks(parallel_groups: Sequence[ParallelGroups]) -> Ranks:
    groups = [each.given or () for each in parallel_groups]
    whole = all(groups[member] == group for group in set(groups) for member in group)
    if not whole or len(set(map(len, groups))) > 1:
        found = by_rank([str(list(group)) if group else "none" for group in groups])
        raise SetupError(
            f"The ranks' `data_parallel` groups do not fit together ({found}). Every rank must "
            "pass its own group along the same axis, as in mesh['dp']."
        )
    dp_rank_of = tuple(group.index(rank) for rank, group in enumerate(groups))
    for each in parallel_groups:
        for group in each.tensor_parallel:
            if len({dp_rank_of[rank] for rank in group}) > 1:
                raise SetupError(
                    f"`data_parallel` gives {name_ranks(group)} different data, but a layer is "
                    "split between them, so they need the same batch. Pass the axis along which "
                    "the data differs, or leave `data_parallel` out if the model shows every axis.",
                    ranks=group,
                )
    return dp_rank_of
