"""Answers collectives for the pass of Lightning's own, and goes with it."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ray_syncval._base.errors import SetupError
from ray_syncval._tensors.batches import leaves
from ray_syncval._tensors.checksums import checksums

# Every function of `torch.distributed` ends in a method of ProcessGroup, and every functional
# collective in an operator. DDP has a call of its own for buffers. Our exchange uses none of these.
_COLLECTIVES = (
    "allreduce", "all_reduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce",
    "broadcast", "gather", "scatter", "send", "recv", "isend", "irecv", "batch_p2p", "barrier",
    "monitored_barrier",
)  # fmt: skip
QUESTIONS = ("rank", "size")
_PLUMBING = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch.distributed._functional_collectives",
    "torch.distributed.nn",
    "torch._",
    "torch.utils",
    "torch.autograd",
    "typing_extensions",
    "ray_syncval._validation",
)
_WRAPPERS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "torch.nn.parallel.distributed",
)


class Call(NamedTuple):
    name: str
    group: Any
    args: tuple[Any, ...]  # For a method, those after the group.
    kwargs: dict[str, Any]
    functional: bool
    proceed: Callable[[], Any]


class Interceptor:
    """While `handler` is set, it gets the calls of this thread and of those that work for it.

    Other threads, such as one that saves a checkpoint, are left alone.
    """

    def __init__(self) -> None:
        self.handler: Callable[[Call], Any] | None = None
        self._threads = WeakSet([threading.current_thread()])

    @contextmanager
    def installed(self) -> Iterator[None]:
        patches: list[tuple[Any, str, Any]] = [
            (threading.Thread, "start", self._starter(threading.Thread.start)),
            (ThreadPoolExecutor, "submit", self._submitter(ThreadPoolExecutor.submit)),
        ]
        patches += [(holder, name, self._method(holder, name)) for holder, name in _methods()]
        patches += [(op, "_op", self._operator(name, op._op)) for name, op in _operators()]
        # `replaced` would copy the holder's dict for each name, which a small pass would feel.
        originals = [vars(holder)[name] for holder, name, _ in patches]
        try:
            for holder, name, patch in patches:
                setattr(holder, name, patch)
            yield
        finally:
            self.handler = None
            for (holder, name, _), original in zip(patches, originals, strict=True):
                setattr(holder, name, original)

    def _watching(self) -> bool:
        return (
            self.handler is not None
            and threading.current_thread() in self._threads
            # A compiler that traces a collective would keep our stand-in for training too.
            and torch._guards.TracingContext.try_get() is None
        )

    def _handle(self, call: Call) -> Any:
        handler, thread = self.handler, threading.current_thread()
        self._threads.discard(thread)  # The handler itself sees the real groups.
        try:
            return handler(call) if handler else call.proceed()
        finally:
            self._threads.add(thread)

    def _method(self, holder: Any, name: str) -> Callable[..., Any]:
        original = getattr(holder, name)

        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._watching():
                return original(group, *args, **kwargs)
            return self._handle(
                Call(name, group, args, kwargs, False, lambda: original(group, *args, **kwargs))
            )

        return method

    def _operator(self, name: str, original: Any) -> Callable[..., Any]:
        def operator(*args: Any, **kwargs: Any) -> Any:
            if not self._watching():
                return original(*args, **kwargs)
            group = kwargs.get("group_name") or args[-1]
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
            return self._handle(
                Call(name, group, args, kwargs, True, lambda: original(*args, **kwargs))
            )

        return operator

    def _starter(self, original: Callable[..., None]) -> Callable[..., None]:
        def start(thread: threading.Thread) -> None:
            if self._watching():
                self._threads.add(thread)
            original(thread)

        return start

    def _submitter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def submit(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Any:
            def watched() -> Any:
                self._threads.add(threading.current_thread())
                try:
                    return task(*args, **kwargs)
                finally:
                    self._threads.discard(threading.current_thread())

            if self._watching():
                return original(pool, watched)
            return original(pool, task, *args, **kwargs)

        return submit


def _is_collective(name: str) -> bool:
    return name.lstrip("_").startswith(_COLLECTIVES)


@cache
def _methods() -> list[tuple[Any, str]]:
    """The functions that take a group first, each with its holder."""
    names = [*QUESTIONS, *filter(_is_collective, vars(dist.ProcessGroup))]
    return [*((dist.ProcessGroup, name) for name in names), (dist, "_broadcast_coalesced")]


@cache
def _operators() -> list[tuple[str, Any]]:
    """Each operator twice: as Python calls it, and as compiled code does."""
    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space.startswith("_c10d_functional") and _is_collective(name) and "." not in name:
            packet = getattr(getattr(torch.ops, space), name)
            if packet.default._schema.arguments[-1].name == "group_name":
                found += [(name, packet), (name, packet.default)]
    return found


class CallSite(NamedTuple):
    function: str  # Of torch.distributed.
    module: str  # From which it was called.
    place: str

    @property
    def is_fsdp(self) -> bool:
        """Whether FSDP or DDP makes it. Then it carries weights, and no batch."""
        return self.module.startswith(_WRAPPERS)

    def __str__(self) -> str:
        return f"torch.distributed's {self.function} (called at {self.place})"


def call_site(call: Call) -> CallSite:
    """Who makes the call that is being handled."""
    function = call.name
    frame: FrameType = sys._getframe()
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith(_PLUMBING):
        if module.endswith(("distributed_c10d", "_functional_collectives")):
            function = frame.f_code.co_name
        frame = frame.f_back
    return CallSite(function, module, f"{frame.f_code.co_filename}:{frame.f_lineno}")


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
