"""Keeps users' code from communicating while the ranks work on different batches."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._distributed.groups import GROUP_ADVICE
from ray_syncval._tensors.batches import leaves

T = TypeVar("T")
# Every function of `torch.distributed` ends in a method of ProcessGroup, and every functional
# collective in an operator. DDP has a call of its own for buffers. Our exchange uses none of these.
_COLLECTIVES = (
    "allreduce", "all_reduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce",
    "broadcast", "gather", "scatter", "send", "recv", "isend", "irecv", "batch_p2p", "barrier",
    "monitored_barrier",
)  # fmt: skip
_IN_PLACE = ("allreduce", "allreduce_coalesced", "reduce", "broadcast")
_GATHERS = ("allgather", "gather", "all_gather_single", "_allgather_base")
_PLUMBING = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch.distributed._functional_collectives",
    "torch.distributed.nn",
    "torch._",
    "torch.utils",
    "torch.autograd",
    "typing_extensions",
    "deepspeed.comm",
    "deepspeed.utils",
    "ray_syncval._validation",
)
_WRAPPERS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "torch.nn.parallel.distributed",
    "deepspeed.runtime.zero",
)
# Autograd hands torch's thread-local objects on to the threads that run a backward pass.
_THREAD_KEY = "ray_syncval.guard"
# The functions of `threading` in which a thread stands while it waits for another.
_WAITS = ("wait", "join", "_wait_for_tstate_lock")

STEP_FIX = (
    "Skip that call in evaluation mode, as `validate` combines the ranks itself. If ranks share "
    f"one batch on purpose, as under tensor or context parallelism, pass {GROUP_ADVICE}."
)
_METRIC_FIX = "Turn its communication off, as `validate` combines the ranks itself."
_WRAPPER_FIX = (
    "That is a sharded or DDP model. Call it in `step`, and make it part of the model that you "
    "pass, as in nn.ModuleDict({'student': student, 'teacher': teacher})."
)


class CallSite(NamedTuple):
    function: str  # Of torch.distributed.
    module: str  # From which it was called.
    place: str

    @property
    def is_wrapper(self) -> bool:
        """Whether FSDP, DDP or ZeRO makes it. Then it carries weights, and no batch."""
        return self.module.startswith(_WRAPPERS)

    def __str__(self) -> str:
        return f"torch.distributed's {self.function} (called at {self.place})"


class Call(NamedTuple):
    name: str
    group: Any
    args: tuple[Any, ...]  # For a method, those after the group.
    functional: bool
    proceed: Callable[[], Any]

    def site(self) -> CallSite:
        """Who makes the call, while it is being handled."""
        function = self.name
        frame: FrameType = sys._getframe()
        while frame.f_back and (module := _module_of(frame)).startswith(_PLUMBING):
            if module.endswith(("distributed_c10d", "_functional_collectives")):
                function = frame.f_code.co_name
            frame = frame.f_back
        return CallSite(function, module, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def floats(self) -> list[Tensor]:
        return [t for t in leaves(self.args) if isinstance(t, Tensor) and t.is_floating_point()]


class Done:
    """The handle of a collective that had nobody to wait for."""

    def __init__(self, result: Any) -> None:
        self._future: Any = torch.futures.Future()
        self._future.set_result(result)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        return self._future


Rule = Callable[[Call], Any]


class Guard:
    """Hands the collectives of the code that it runs to a rule. Other threads are left alone."""

    def __init__(self) -> None:
        self.rule: Rule | None = None
        self.refusal: SetupError | None = None
        self.on_another_thread: str | None = None  # A collective that may have been the step's.
        self.wrappers_may_communicate = False  # Whether all ranks are known to run the same code.
        self._thread = threading.current_thread()
        self._older_threads = threading.enumerate()
        self._handling: set[int] = set()
        self._runs = 0
        self.in_step: Rule = partial(self._isolate, "The model or `step`", STEP_FIX)
        self.in_metric: Rule = partial(self._isolate, "it", _METRIC_FIX)

    def run(self, rule: Rule, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn`. A refusal is raised even if `fn` caught it, or raised something else."""
        self.rule = rule
        self._runs += 1
        try:
            result = fn(*args)
        except Exception as error:
            if self.refusal is None or str(self.refusal) in str(error):
                raise
            raise self.refusal from error
        finally:
            self.rule = None
        if self.refusal is not None:
            raise self.refusal
        return result

    def alone(self, compute: Callable[..., T], *args: Any) -> T:
        """Run what takes all ranks' rows, or all of this rank's, as in a group of one rank."""
        asked: set[str] = set()  # The packages that have been told of that size.
        unsized: list[CallSite] = []

        def as_one_process(call: Call) -> Any:
            site = call.site()
            if call.name in ("rank", "size"):
                if site.function in ("get_world_size", "size"):
                    asked.add(site.module.partition(".")[0])
                return call.proceed() if site.is_wrapper else int(call.name == "size")
            if not call.functional and not site.is_wrapper and call.group.size() > 1:
                if call.name in _IN_PLACE:
                    unsized.append(site)
                    return Done(call.args[0])
                if call.name in _GATHERS and _gathered_alone(*call.args[:2]):
                    return Done(call.args[0])
            return self._isolate("A metric's `compute`", _METRIC_FIX, call)

        groups, self.wrappers_may_communicate = dist.get_pg_count(), False
        with _patched([self._method(dist.ProcessGroup, name) for name in ("rank", "size")]):
            result = self.run(as_one_process, compute, *args)
        if dist.get_pg_count() != groups:
            raise SetupError(
                "A metric's `compute` made a process group, but it runs without the other ranks, "
                "so a later `new_group` would hang. Make the group before the pass."
            )
        for site in unsized:  # Code that did not ask for the size may divide by an earlier one.
            if site.module.partition(".")[0] not in asked:
                self._refuse("A metric's `compute`", _METRIC_FIX, site)
        return result

    def _isolate(self, subject: str, fix: str, call: Call) -> Any:
        if call.group.size() == 1:
            return call.proceed()
        if call.name.endswith("barrier"):
            return Done([])
        site = call.site()
        if site.is_wrapper and self.wrappers_may_communicate:
            return call.proceed()
        self._refuse(subject, _WRAPPER_FIX if site.is_wrapper else fix, site)

    def _refuse(self, subject: str, fix: str, site: CallSite) -> NoReturn:
        self.refusal = self.refusal or SetupError(
            f"{subject} communicates with other ranks, through {site}. The ranks score different "
            f"batches, so that would hang or mix them up. {fix}"
        )
        raise self.refusal

    @contextmanager
    def installed(self) -> Iterator[None]:
        patches = [self._method(holder, name) for holder, name in _methods()]
        patches += [self._operator(*each) for each in _operators()]
        with _patched(patches), ExitStack() as undo:
            if not torch._C._is_key_in_tls(_THREAD_KEY):
                torch._C._stash_obj_in_tls(_THREAD_KEY, True)
                if remove := getattr(torch._C, "_remove_obj_from_tls", None):  # Not in older torch.
                    undo.callback(remove, _THREAD_KEY)
            yield

    def _method(self, holder: Any, name: str) -> tuple[Any, str, Any]:
        original = getattr(holder, name)

        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            proceed = partial(original, group, *args, **kwargs)
            return self._handle(Call(name, group, (*args, *kwargs.values()), False, proceed))

        return holder, name, method

    def _operator(self, name: str, holder: Any, group_at: int) -> tuple[Any, str, Any]:
        original = holder._op

        def operator(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            return self._handle(
                Call(name, given[group_at], given, True, partial(original, *args, **kwargs))
            )

        return holder, "_op", operator

    def _handle(self, call: Call) -> Any:
        rule, thread = self.rule, threading.get_ident()
        # A rule itself sees the real groups. So does a compiler, which only traces the call.
        if rule is None or thread in self._handling or torch._guards.TracingContext.try_get():
            return call.proceed()
        if not self._works_for_us(call):
            return call.proceed()
        if isinstance(call.group, str):
            call = call._replace(group=dist.distributed_c10d._resolve_process_group(call.group))  # type: ignore[arg-type]
        self._handling.add(thread)
        try:
            return rule(call)
        finally:
            self._handling.discard(thread)

    def _works_for_us(self, call: Call) -> bool:
        """Whether this is the pass's thread, autograd's, or a new one for which the pass waits."""
        thread = threading.current_thread()
        if thread is self._thread or torch._C._is_key_in_tls(_THREAD_KEY):
            return True
        is_older = thread in self._older_threads
        if call.name in ("rank", "size") or (is_older and not call.floats()):
            return False
        # An older thread may have work of its own, which a refusal or a long hold would break.
        is_awaited = self._comes_to_wait(within=0.25 if is_older else 5.0)
        if is_awaited and is_older and not (site := call.site()).is_wrapper:
            self.on_another_thread = self.on_another_thread or str(site)
        return is_awaited and not is_older

    def _comes_to_wait(self, within: float) -> bool:
        """Hold the caller until the code that we run waits for a thread, or ends without that."""
        run, deadline = self._runs, time.monotonic() + within
        while time.monotonic() < deadline:
            time.sleep(0.05)
            frame = sys._current_frames().get(self._thread.ident or 0)
            if frame is None or self.rule is None or self._runs != run:
                break
            if _module_of(frame) == "threading" and frame.f_code.co_name in _WAITS:
                return True
        return False


@contextmanager
def noting() -> Iterator[list[str]]:
    """A list that receives the collectives of the block, but for barriers. They all run."""
    guard, noted = Guard(), []

    def note(call: Call) -> Any:
        if not call.name.endswith("barrier") and not (site := call.site()).is_wrapper:
            noted.append(str(site))
        return call.proceed()

    guard.rule = note
    with guard.installed():
        yield noted


def refused_call(error: Exception) -> str | None:
    """The collective that an error of ours names."""
    found = re.search(r"torch\.distributed's \w+ \(called at .*?:\d+\)", str(error))
    return found[0] if found else None


def _gathered_alone(outputs: Any, inputs: Any) -> bool:
    """Fill a gather's output, if it has room for one rank and no more."""
    wholes, owns = list(leaves(outputs)), list(leaves(inputs))
    if [each.numel() for each in wholes] != [each.numel() for each in owns]:
        return False
    for whole, own in zip(wholes, owns, strict=True):
        whole.detach().copy_(own.detach().reshape(whole.shape))
    return True


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextmanager
def _patched(patches: list[tuple[Any, str, Any]]) -> Iterator[None]:
    # With `replaced`, a context manager for each name, a small pass would feel the cost.
    originals = [vars(holder)[name] for holder, name, _ in patches]
    try:
        for holder, name, patch in patches:
            setattr(holder, name, patch)
        yield
    finally:
        for (holder, name, _), original in zip(patches, originals, strict=True):
            setattr(holder, name, original)


@cache
def _methods() -> list[tuple[Any, str]]:
    """The functions that take a group first, each with its holder."""
    names = (name for name in vars(dist.ProcessGroup) if name.lstrip("_").startswith(_COLLECTIVES))
    return [*((dist.ProcessGroup, name) for name in names), (dist, "_broadcast_coalesced")]


@cache
def _operators() -> list[tuple[str, Any, int]]:
    """Each operator that takes a group, twice: as Python calls it, and as compiled code does."""
    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        # On a GPU, DTensor has an all-to-all of its own.
        if space.startswith(("_c10d_functional", "_dtensor")) and "." not in name:
            packet = getattr(getattr(torch.ops, space), name)
            for place, argument in enumerate(packet.default._schema.arguments):
                if argument.name == "group_name":
                    found += [(name, packet, place), (name, packet.default, place)]
    return found
