"""Keeps users' code from communicating while the ranks work on different batches."""

import copy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ray_syncval._base.errors import SetupError, SyncValError, describe
from ray_syncval._distributed import wire
from ray_syncval._distributed.exchange import Exchange, Parts
from ray_syncval._distributed.groups import GROUP_ADVICE, Layout, Ranks, largest_in
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer, named_metrics
from ray_syncval._tensors.batches import leaves, map_tensors
from ray_syncval._tensors.checksums import checksums
from ray_syncval._validation.model import overwrite, preserved_randomness, ranks_of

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


# No collective leaves this rank, so none can hang. Code that starts one is run twice: as if every
# other rank held this same batch, and as if this process were alone. If both give the same result,
# that is the one-process answer. If not, the code would mix up the ranks' batches, and is refused.
T = TypeVar("T")
_STEP = "The model or `step`"
_STEP_FIX = (
    "Skip that call in evaluation mode, as `validate` combines the ranks itself. If ranks share "
    f"one batch on purpose, as under tensor or context parallelism, pass {GROUP_ADVICE}."
)
_METRIC_FIX = "Turn its communication off, as `validate` combines the ranks itself."
# What ranks broadcast, and what they took for granted that they would have received.
Broadcasts = tuple[set[int], dict[int, str]]


class Isolation:
    def __init__(self, interceptor: Interceptor, metrics: Any, device: torch.device | None) -> None:
        self._interceptor = interceptor
        self._metrics = metrics
        self._device = device
        self.meet: Callable[[CallSite], None] | None = None
        self.unconfirmed: str | None = None  # A collective that a second run did not repeat.
        self._world = MadeUpWorld(self._meet, alone=False)
        self._may_repeat = True  # For the first batch, and for any after one that was repeated.
        self._has_repeated = False
        self._sent: set[int] = set()
        self._assumed: dict[int, str] = {}

    # `step` and `update` run for each batch, so they spell `_run` out, to save a call.

    def step(self, step: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        # A step may change its batch. A whole copy is made only where a second run is likely.
        if self._may_repeat:
            spare, self._may_repeat = _spare(batch), self._has_repeated
        else:
            spare = batch if type(batch) is list else _shallow(batch)
        world = self._interceptor.handler = self._world
        try:
            result = step(model, batch)
        except Exception as error:
            _explain(_STEP, world, error)
            raise
        finally:
            self._interceptor.handler = None
        if world.first is None:
            return result
        _explain(_STEP, world)
        first = _cloned(result)
        self._may_repeat = self._has_repeated = True
        self._renew((batch, spare))
        return self._confirm(_STEP, lambda: _cloned(step(model, _spare(spare))), world, first)

    def update(self, scorer: Scorer, position: BatchPosition, output: Any, target: Any) -> None:
        world = self._interceptor.handler = self._world
        try:
            scorer.update(position, output, target)
        except Exception as error:
            _explain("A metric", world, error)
            raise
        finally:
            self._interceptor.handler = None
        if world.first is not None:
            _explain("A metric", world)
            self._renew((output, target))
            for name, (metric, pick) in named_metrics(self._metrics).items():
                given = metric if pick is None else (metric, pick)
                self._confirm_metric(name, given, position, (output, target))

    def compute(self, compute: Callable[..., T], *args: Any) -> T:
        """Run what takes all ranks' rows, or all of this rank's, as one process would."""
        alone, what = MadeUpWorld(alone=True), "A metric's `compute`"
        groups = dist.get_pg_count()
        result = self._run(alone, what, compute, *args)
        if dist.get_pg_count() != groups:
            raise SetupError(
                f"{what} made a process group, but it runs without the other ranks, so a later "
                "`new_group` would hang. Make the group before the pass."
            )
        # Code that did not ask for the number of ranks may have noted it earlier.
        doubtful = alone.first and not alone.asked_size
        if doubtful and not _alike(
            result, self._run(MadeUpWorld(alone=False), what, compute, *args)
        ):
            _refuse(what, alone.first)
        return result

    def broadcasts(self) -> Broadcasts | None:
        return (self._sent, self._assumed) if self._sent or self._assumed else None

    def _meet(self, origin: CallSite) -> None:
        if self.meet is None:
            raise unequal_calls(origin)
        self.meet(origin)

    def _renew(self, inputs: Any) -> None:
        """Leave the world of the last call, and undo what its collectives did to `inputs`."""
        world, self._world = self._world, MadeUpWorld(self._meet, alone=False)
        held = {_storage(leaf) for leaf in leaves(inputs)}
        for tensor, values in reversed(world.writes):
            if _storage(tensor) in held:
                overwrite(tensor, values)

    def _confirm_metric(self, name: str, metric: Any, position: BatchPosition, pair: Any) -> None:
        def updated() -> Scorer:
            scorer = Scorer({name: metric}, self._device, warns=False)
            scorer.update(position, *_cloned(pair))
            return scorer

        def result(scorer: Scorer) -> Any:
            state = scorer.states(at_root=False) | scorer.states(at_root=True)
            try:
                return scorer.compute([state])
            except Exception:  # One batch may be too little for a score.
                return wire.dumps(state)

        what, world = f"Metric {name!r}", MadeUpWorld(self._meet, alone=False)
        scorer = self._run(world, what, updated)
        if world.first is not None:
            first = self._run(MadeUpWorld(alone=True), what, result, scorer)
            self._confirm(what, lambda: result(updated()), world, first)

    def _confirm(self, what: str, again: Callable[[], T], world: MadeUpWorld, first: T) -> T:
        """The result of a process that is alone, if it is the one found among copies."""

        def repeat(within: MadeUpWorld) -> T:
            with preserved_randomness(device=self._device):
                return self._run(within, what, again, origin=world.first)

        try:
            alone = repeat(second := MadeUpWorld(self._meet, alone=True))
        except SetupError:  # The code may have noted its rank earlier, and trip over rank 0.
            alone = repeat(second := MadeUpWorld(self._meet, alone=True, keeps_rank=True))
        if not second.first and not second.asked_size:  # It may have kept the made-up values.
            self.unconfirmed = str(world.first)
        # The first run drew other random numbers than the later ones do.
        if not _alike(first, alone) and not _alike(
            repeat(MadeUpWorld(self._meet, alone=False)), alone
        ):
            _refuse(what, world.first)
        self._sent |= world.sent
        if world.kept:
            garbling = MadeUpWorld(self._meet, alone=False, garbles_broadcasts=True)
            try:
                matters = not _alike(repeat(garbling), alone)
            except SetupError:
                matters = True
            for tensor, values in reversed(garbling.writes):
                overwrite(tensor, values)
            if matters:
                self._assumed |= dict.fromkeys(world.kept, _refusal(what, world.first))
        return alone

    def _run(
        self, world: MadeUpWorld, what: str, fn: Callable[..., T], *args: Any, origin: Any = None
    ) -> T:
        self._interceptor.handler = world
        try:
            result = fn(*args)
        except Exception as error:
            _explain(what, world, error, origin)
            raise
        finally:
            self._interceptor.handler = None
        _explain(what, world)
        return result


def _explain(
    what: str, world: MadeUpWorld, error: Exception | None = None, origin: Any = None
) -> None:
    """Refuse if a collective had no stand-in, or if one may be why the code raised."""
    if world.refused:
        _refuse(what, world.refused, error)
    if error is not None and (origin := world.first or origin):
        message = f"{_refusal(what, origin)} Without the other ranks: {describe(error)}"
        raise SetupError(message) from error


@contextmanager
def as_one_process() -> Iterator[None]:
    """Within the block, `torch.distributed` answers as if this rank were the only one."""
    interceptor = Interceptor()
    with interceptor.installed():
        interceptor.handler = MadeUpWorld(alone=True)
        yield


def require_same_broadcasts(by_rank: Sequence[Broadcasts | None]) -> None:
    """Refuse if a result rests on values that a rank kept, and that no source would have sent."""
    sent = set().union(*(each[0] for each in by_rank if each))
    for rank, each in enumerate(by_rank):
        for checksum, message in each[1].items() if each else ():
            if checksum not in sent:
                raise SetupError(message, ranks=[rank])


def _refusal(what: str, origin: CallSite | None) -> str:
    return (
        f"{what} communicates with other ranks, through {origin}, and its result depends on them. "
        "The ranks score different batches, so that would hang or mix them up. "
        + (_STEP_FIX if what == _STEP else _METRIC_FIX)
    )


def _refuse(what: str, origin: CallSite | None, cause: Exception | None = None) -> NoReturn:
    raise SetupError(_refusal(what, origin)) from cause


def _shallow(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _spare(batch: Any) -> Any:
    with suppress(Exception):  # Other people's containers may not be built as we build them.
        batch = _cloned(batch)
    return _shallow(batch)


def _cloned(value: Any) -> Any:
    return map_tensors(value, torch.clone)


def _storage(value: Any) -> int | None:
    plain = type(value) is Tensor and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if plain else None


def _alike(one: Any, other: Any, depth: int = 4) -> bool:
    """Equal, but for the rounding of a sum over copies that is divided again."""
    ones, others = list(leaves(one)), list(leaves(other))
    return len(ones) == len(others) and all(
        _leaves_alike(a, b, depth) for a, b in zip(ones, others, strict=True)
    )


def _leaves_alike(one: Any, other: Any, depth: int) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if not one.is_floating_point() or not one.numel():
            return torch.equal(one, other)
        slack = max(1e-5, 2 * torch.finfo(one.dtype).eps)
        typical = one.nan_to_num(0, 0, 0).abs().double().mean().item()
        return torch.allclose(one, other, slack, slack * typical, equal_nan=True)
    if isinstance(one, np.ndarray | np.generic | float):
        one, other = np.asarray(one), np.asarray(other)
        if one.dtype.kind == other.dtype.kind == "f":
            return _leaves_alike(
                torch.tensor(one), torch.tensor(other).to(torch.tensor(one)), depth
            )
        return np.array_equal(one, other)
    if hasattr(one, "__dict__") and type(one) is type(other):
        return one is other or not depth or _alike(vars(one), vars(other), depth - 1)
    return bool(one == other)


_SUMS = ("allreduce", "all_reduce")
_GATHERS = ("allgather", "all_gather", "_allgather")


class Crossings:
    """Such a sum or gather may only log, or it may belong to an axis that the model does not show.

    A refusal waits for the next exchange, since other ranks may be inside the model until then.
    """

    def __init__(self, layout: Layout, wrapped: Iterable[Ranks]) -> None:
        self._wrapped = [set(ranks) for ranks in wrapped]
        self._layout = layout
        self._is_cut = False
        self._tried: set[CallSite] = set()
        self._suspect: CallSite | None = None
        self._refusal: SetupError | None = None
        self.mixing: str | None = None  # The first collective that carried values.

    @property
    def suspect(self) -> str | None:
        """A sum or gather whose effect has not been tried."""
        return str(self._suspect) if self._suspect else None

    def raise_refusal(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    @contextmanager
    def cut(self) -> Iterator[None]:
        """Within the block, suspects get nothing from the other ranks."""
        self._is_cut = True
        try:
            yield
        finally:
            self._is_cut, self._suspect = False, None

    def __call__(self, call: Call) -> Any:
        ranks = ranks_of(call.group)
        if self._layout.dp_ranks_among(ranks) == 1 or (origin := call_site(call)).is_fsdp:
            return call.proceed()
        carries = _carries_values(call)
        if carries:
            self.mixing = self.mixing or str(origin)
        if not call.name.startswith(_SUMS + _GATHERS):
            return call.proceed()
        tensors = [each for each in leaves(call.args[0]) if isinstance(each, Tensor)]
        size = sum(each.nbytes for each in tensors)
        # The group decides as one, or some of its ranks would wait for the others.
        most, least, carried = largest_in(call.group, [size, -size, carries], tensors[0].device)
        if most != -least:  # The backend would abort the process, or hang.
            self._refusal = self._refusal or hidden_axis(str(origin))
            return MadeUpWorld(alone=False)(call)
        if carried and not self._may_depend_on(ranks, origin):
            if self._is_cut:
                self._tried.add(origin)
                with suppress(SetupError):  # It has no stand-in, and so keeps its warning.
                    return MadeUpWorld(alone=True)(call)
            elif origin not in self._tried:
                self._suspect = self._suspect or origin
        return call.proceed()

    def _may_depend_on(self, ranks: Ranks, origin: CallSite) -> bool:
        """Whether a right result may need these ranks: for a mean over all, or for a weight."""
        if len(ranks) == self._layout.dp_size and not self._layout.shared:
            return True
        by_dtensor = origin.module.startswith("torch.distributed.tensor")
        return by_dtensor and "experimental" not in origin.module and set(ranks) in self._wrapped


def hidden_axis(origin: str) -> SetupError:
    return SetupError(
        f"The model or `step` combines values through {origin}, between ranks that got different "
        f"batches. If those ranks should share one batch, pass {GROUP_ADVICE}. If not, skip that "
        "call in evaluation mode, as `validate` combines the ranks itself."
    )


def _carries_values(call: Call) -> bool:
    """Whether it may carry a batch's values, and not only sizes or a flag that all are done."""
    floats = [t for t in leaves(call.args) if isinstance(t, Tensor) and t.is_floating_point()]
    if floats and call.name.startswith(_SUMS) and floats[0].numel() == 1:
        is_sum = any(reduction_of(call) == each for each in (ReduceOp.SUM, ReduceOp.AVG))
        return is_sum and floats[0].item() not in (0, 1)
    return bool(floats)


class _Waiting(NamedTuple):
    origin: str


class Meetings:
    """The ranks meet before each of its collectives, so that none waits for one that is done."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._ended: SyncValError | None = None

    def meet(self, origin: CallSite) -> None:
        try:
            _require_all_or_none(self._exchange.all_gather(lambda: _Waiting(str(origin))))
        except SyncValError as error:
            self._ended = error
            raise

    def close(self, work: Callable[[], T], parts: Parts) -> list[T]:
        """Every rank's `work()`, which may hold meetings."""
        failure = None
        try:
            result = work()
        except BaseException as error:
            failure = error
        if self._ended is not None:  # That was the other ranks' last exchange.
            raise self._ended

        def outcome() -> T:
            if failure is not None:
                raise failure
            return result

        sent = self._exchange.all_gather(outcome, parts)
        _require_all_or_none(sent)
        return sent


def _require_all_or_none(sent: Sequence[Any]) -> None:
    waiting = [each for each in sent if type(each) is _Waiting]
    if 0 < len(waiting) < len(sent):
        raise unequal_calls(waiting[0].origin)
