"""Collectives that are carried out on this rank alone, in a world that is made up."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ray_syncval._base.errors import SetupError
from ray_syncval._tensors.values import leaves
from ray_syncval._validation.checksums import checksums
from ray_syncval._validation.interception import QUESTIONS, Call, CallSite, call_site

_REDUCE = ("allreduce", "allreduce_coalesced", "reduce")
_GATHER = ("allgather", "gather")
_GATHER_INTO_ONE = ("all_gather_single", "_allgather_base")
_UNCHANGED_BY_COPIES = (ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BAND, ReduceOp.BOR)


class _Done:
    """Stands in for the handle of a collective."""

    def __init__(self, result: Any) -> None:
        self._future: Any = torch.futures.Future()
        self._future.set_result(result)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        return self._future


class MadeUpWorld:
    """Either every other rank holds just what this one does, or this process is `alone`.

    FSDP's and DDP's collectives are real, once `meet` has made sure that all ranks come to them.
    """

    def __init__(
        self,
        meet: Callable[[CallSite], None] | None = None,
        *,
        alone: bool,
        keeps_rank: bool = False,
        garbles_broadcasts: bool = False,
    ) -> None:
        self._meet = meet
        self._alone = alone
        self._keeps_rank = keeps_rank
        self._garbles = garbles_broadcasts
        self.first: CallSite | None = None  # The first collective that carried values.
        self.refused: CallSite | None = None
        self.asked_size = False
        self.writes: list[tuple[Tensor, Tensor]] = []  # What we changed, and its earlier values.
        self.sent: set[int] = set()  # Checksums of what this rank broadcast.
        self.kept: set[int] = set()  # And of what it kept, in place of another rank's values.

    def __call__(self, call: Call) -> Any:
        if call.name in QUESTIONS:
            if not self._alone or self._keeps_rank or call_site(call).is_fsdp:
                return call.proceed()
            self.asked_size |= call.name == "size"
            return int(call.name == "size")
        if call.group.size() == 1:
            return call.proceed()
        if call.name.endswith("barrier"):
            return _Done([])
        origin = call_site(call)
        if origin.is_fsdp:
            if self._meet is None:
                raise unequal_calls(origin)
            self._meet(origin)
            return call.proceed()
        self.first = self.first or origin
        try:
            if call.functional:
                return self._functional(call)
            self._in_place(call, origin)
        except NotImplementedError:
            self.refused = origin
            raise SetupError(f"{origin} needs the other ranks.") from None
        return _Done(call.args[0])

    def _in_place(self, call: Call, origin: CallSite) -> None:
        name, group, args = call.name, call.group, (*call.args, *call.kwargs.values())
        tensors = list(leaves(args[0]))
        if name in _REDUCE:
            for tensor in tensors:
                self._write(tensor, self._reduced(tensor, reduction_of(call), group))
        elif name in _GATHER:
            if tensors:  # Only the root of a gather has any.
                parts = self._gathered(next(leaves(args[1])), len(tensors), group)
                for tensor, part in zip(tensors, parts, strict=True):
                    self._write(tensor, part)
        elif name in _GATHER_INTO_ONE:
            count = args[0].numel() // max(args[1].numel(), 1)
            self._write(args[0], torch.stack(self._gathered(args[1], count, group)))
        elif name == "broadcast":
            self._broadcast(tensors, getattr(args[1], "rootRank", args[1]) == group.rank(), origin)
        else:
            raise NotImplementedError

    def _functional(self, call: Call) -> Tensor:
        tensor: Tensor = call.args[0]
        if call.name == "all_gather_into_tensor":
            return torch.cat(self._gathered(torch.atleast_1d(tensor), call.args[1], call.group))
        if call.name not in ("all_reduce", "all_reduce_"):
            raise NotImplementedError
        reduced = self._reduced(tensor, reduction_of(call), call.group)
        if call.name == "all_reduce":
            return reduced.clone()
        self._write(tensor, reduced)
        return tensor

    def _reduced(self, tensor: Tensor, reduction: Any, group: Any) -> Tensor:
        if self._alone or any(reduction == each for each in _UNCHANGED_BY_COPIES):
            return tensor
        copies: int = group.size()
        if reduction == ReduceOp.SUM:
            return (tensor * copies).to(tensor.dtype)
        if reduction == ReduceOp.PRODUCT:
            return (tensor**copies).to(tensor.dtype)
        raise NotImplementedError

    def _gathered(self, own: Tensor, count: int, group: Any) -> list[Tensor]:
        own = own.detach().clone()
        if not self._alone or count == 1:
            return [own] * count
        # The code did not ask how many ranks there are, so the absent ones hold zeros.
        return [own if rank == group.rank() else torch.zeros_like(own) for rank in range(count)]

    def _broadcast(self, tensors: list[Tensor], is_source: bool, origin: CallSite) -> None:
        if not is_source and origin.function == "broadcast_object_list":
            raise NotImplementedError
        (self.sent if is_source else self.kept).update(checksums(tensors))
        for tensor in tensors if self._garbles and not is_source else ():
            self._write(tensor, ~tensor if tensor.dtype == torch.bool else tensor * 2 + 1)

    def _write(self, tensor: Tensor, values: Tensor) -> None:
        if values is not tensor:
            self.writes.append((tensor, tensor.detach().clone()))
            tensor.detach().copy_(values.reshape(tensor.shape))


def unequal_calls(origin: CallSite | str) -> SetupError:
    return SetupError(
        f"A sharded or DDP model communicates through {origin}, but not every rank calls it at "
        "that point, so the pass would hang. Call it in `step`, and make it part of the model that "
        "you pass, as in nn.ModuleDict({'student': student, 'teacher': teacher})."
    )


def reduction_of(call: Call) -> Any:
    if call.functional:
        return getattr(ReduceOp, call.args[1].upper())
    for given in (*call.args[1:], *call.kwargs.values()):
        if isinstance(reduction := getattr(given, "reduceOp", given), ReduceOp):
            return reduction
    return ReduceOp.SUM
