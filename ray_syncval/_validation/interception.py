"""Sees the collectives that users' code starts, under whatever name it imported them.

Every function of `torch.distributed` ends in a method of ProcessGroup, and every functional
collective in an operator. DDP has a call of its own for buffers. Our exchange uses none of these.
"""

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
