"""`Mean` and `Sum`."""

import logging
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import (
    Accumulator,
    BatchPosition,
    Build,
    Metric,
    NoData,
    RowSink,
    require_callable,
)
from ray_syncval._metrics.objects import (
    accumulates_error,
    advice_for,
    is_metric_object,
    metric_object_behind,
    on_empty_copy,
    own_result,
)
from ray_syncval._metrics.totals import (
    RatioAccumulator,
    SumAccumulator,
    Total,
    as_numbers,
    has_rows,
)
from ray_syncval._tensors.batches import leaves, raw_bytes

# The search goes by breadth, and ends after this many objects. It does not enter longer containers.
_MOST_OBJECTS = 200
# Larger tensors and arrays are not copied, so changes inside them are not seen.
_MOST_BYTES = 2**20
_CLOSED = (int, float, str, bytes, type(None), type, ModuleType, logging.Logger, nn.Parameter)
# Their objects are shared with other threads, so nothing in them may be put back.
_SHARED = ("threading", "queue", "concurrent", "multiprocessing", "logging", "tqdm", "ray")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}


class HeldState:
    """The contents of what `root` holds: its attributes, closure and globals, and theirs."""

    def __init__(self, root: Any, enough: int = _MOST_OBJECTS) -> None:
        """With `enough`, the search ends once it has noted that many holders."""
        # The instances of classes that were reached.
        self.objects: list[Any] = []
        self._saved: list[tuple[Any, Any]] = []
        # How to read and to set each global or slot, and its value.
        self._variables: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        seen: dict[int, Any] = {}
        waiting = deque([root])
        while waiting and len(seen) < _MOST_OBJECTS and len(self._saved) < enough:
            value = waiting.popleft()
            if not isinstance(value, _CLOSED) and id(value) not in seen:
                seen[id(value)] = value
                with suppress(Exception):  # What cannot be read is taken to hold nothing.
                    waiting.extend(self._enter(value))

    def __bool__(self) -> bool:
        """Whether anything that was reached could change."""
        return bool(self._saved or self._variables)

    def _enter(self, value: Any) -> Iterable[Any]:
        """Note the contents of `value`, and return what it holds."""
        if isinstance(value, FunctionType):
            return () if _is_foreign(value.__module__) else self._enter_function(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, BuiltinMethodType | MethodWrapperType):
            return [value.__self__]
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, tuple):
            return value[:_MOST_OBJECTS]
        if isinstance(value, Tensor | np.ndarray):
            if type(value) is np.ndarray and value.nbytes <= _MOST_BYTES:
                self._saved.append((value, value.copy()))
            elif type(value) is Tensor and _is_dense(value) and value.nbytes <= _MOST_BYTES:
                self._saved.append((value, (value.detach().clone(), version(value))))
            return ()
        if isinstance(value, CellType | dict | list | set | deque):
            contents = _contents(value)
            self._saved.append((value, contents))
            return contents if len(contents) <= _MOST_OBJECTS else ()
        return () if _package(type(value).__module__) in _SHARED else self._enter_object(value)

    def _enter_function(self, function: FunctionType) -> list[Any]:
        held = [
            *(function.__closure__ or ()),
            *(function.__defaults__ or ()),
            vars(function) or None,
        ]
        names = function.__globals__
        for name in function.__code__.co_names:
            if name in names:
                held.append(value := names[name])
                if not (callable(value) or isinstance(value, ModuleType)):
                    self._variables.append(
                        (partial(names.get, name), partial(names.__setitem__, name), value)
                    )
        return held

    def _enter_object(self, value: Any) -> list[Any]:
        self.objects.append(value)
        held = []
        if isinstance(own := getattr(value, "__dict__", None), dict):
            self._saved.append((own, _contents(own)))
            held += [item for name, item in own.items() if name not in _MODULE_INTERNALS]
        for kind in type(value).__mro__:
            if _is_foreign(kind.__module__):
                continue
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType) and "__slots__" in vars(kind):
                    read = partial(getattr, value, name, None)
                    self._variables.append((read, partial(setattr, value, name), read()))
                    held.append(read())
                elif name in ("__call__", "forward") or (
                    isinstance(member, list | dict | set) and not name.startswith("__")
                ):
                    held.append(member)
        return held

    def changed(self) -> bool:
        """Whether anything has changed. It does not wait for a device."""
        return any(True for _ in self._undoings())

    def restore(self) -> None:
        for undo in list(self._undoings()):
            undo()

    def _undoings(self) -> Iterator[Callable[[], None]]:
        for read, write, value in self._variables:
            if read() is not value:
                yield partial(write, value)
        for holder, saved in self._saved:
            if not _holds(holder, saved):
                yield partial(_put_back, holder, saved)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_foreign(module: str | None) -> bool:
    """Whether code is from where no score is kept in globals or classes."""
    return _package(module) in ("builtins", "numpy", "torch", *_SHARED)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            return [holder.cell_contents]
        return []
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def version(tensor: Tensor) -> int:
    """It rises with each change in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def _holds(holder: Any, saved: Any) -> bool:
    if isinstance(holder, np.ndarray):
        return bool(holder.tobytes() == saved.tobytes())
    if isinstance(holder, Tensor):
        copy, at_first = saved
        if not holder.is_cpu:
            return bool(version(holder) == at_first)
        return torch.equal(raw_bytes(holder), raw_bytes(copy))
    contents = _contents(holder)
    return len(contents) == len(saved) and all(map(operator.is_, contents, saved))


def _put_back(holder: Any, saved: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = saved
    elif isinstance(holder, Tensor):
        with torch.inference_mode(holder.is_inference()):
            holder.data = holder.data.resize_as_(saved[0]).copy_(saved[0])
    elif isinstance(holder, CellType):
        holder.cell_contents = saved[0] if saved else None
    else:
        holder.clear()
        if isinstance(holder, dict):
            half = len(saved) // 2
            for key, item in zip(saved[:half], saved[half:], strict=True):
                holder[key] = item
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(saved)


# Holding state proves nothing: a function may count its calls, or cache. What counts is whether the
# state is the score. So an object with a result of its own must agree with the values that it
# returned, and any other must return the same when it gets the same batch again.
Function = Callable[..., Any]
# A function that changes something gets its first batch twice, and these. A running mean gives the
# same for its first batch, and for any other that has the same mean.
_REPEATED = frozenset({2, 3, 4, 8, 16, 32, 64})


def checked(fn: Function, make: Callable[[Function], Accumulator]) -> Accumulator:
    """`make(fn)`, watched if there is anything that `fn` could accumulate in."""
    if metric_object_behind(fn) is None and not HeldState(fn, enough=1):
        return make(fn)
    return _Watched(fn, make)


class _Accumulates(Exception):
    """A function gave another score for the same batch."""


class _State(NamedTuple):
    inner: Any
    busy: int  # How many ranks had a batch.
    remembers: bool  # Its values for the rows depend on earlier batches.
    doubt: str


class _Calls:
    """Calls a function, and notes what the calls show about it."""

    def __init__(self, fn: Function) -> None:
        self._fn = on_empty_copy(fn)
        # Our own copy of the metric object behind the function.
        self.object = None if self._fn is fn else metric_object_behind(self._fn)
        self.culprit = getattr(fn, "__self__", fn) if self.object is None else self.object
        self.position = BatchPosition((0, 0))
        self.batches = 0
        self.changes = self.remembers = self.by_row = False
        uncopied = metric_object_behind(fn) if self.object is None else None
        self.doubt = "" if uncopied is None else _doubt_about(uncopied)
        # The function before its first call, and as that call left it.
        self._at_first: HeldState | None = None
        self._left: HeldState | None = None
        # What the values add up to, to compare with the object's own result.
        self.total, self.count = Total(), 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.batches += 1
        if self.batches == 1 or (self.changes and self.batches in _REPEATED):
            values = self._examine(args, kwargs)
        else:
            values = self._fn(*args, **kwargs)
        if self.object is not None:
            self.total.add(values := as_numbers(values))
            self.count += values.numel()
        return values

    def _examine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        call = args, kwargs
        versions = _versions(call)
        if self._left is not None and self._left.changed():
            self._at_first = None  # Others change it too, and it may need what they leave there.
        before = HeldState(self._fn)
        fed = [(each, HeldState(each)) for each in before.objects if is_metric_object(each)]
        values = as_numbers(self._fn(*args, **kwargs))
        self.by_row = has_rows(values, self.position, args)
        self.changes |= before.changed()
        for each, snapshot in fed:
            if snapshot.changed():
                self.doubt = _doubt_about(each)
        if self.changes and _versions(call) == versions:  # It has left its arguments as they were.
            values = values.clone()  # It may be the function's own running total.
            self._compare(values, call, None)
            if self._at_first is not None and not (self.by_row or self.remembers):
                # A running maximum gives the same again, but not what it would have at first.
                self._compare(values, call, self._at_first)
        self._left = None
        if self.changes and self.batches == 1:
            self._at_first, self._left = before, HeldState(self._fn)
        return values

    def _compare(self, values: Tensor, call: Any, start: HeldState | None) -> None:
        again = self._repeat(call, start)
        # Two repeats from the same state differ only if the function is random.
        if again is None or _same(values, again) or not _same(again, self._repeat(call, start)):
            return
        # Values for each row, and counts of what is new, are right in one process.
        if not self.by_row and again.any():
            raise _Accumulates
        self.remembers = True

    def _repeat(self, call: Any, start: HeldState | None) -> Tensor | None:
        """The values of one more call, which leaves no trace in the function."""
        now = HeldState(self._fn)
        try:
            if start is not None:
                start.restore()
            return as_numbers(self._fn(*call[0], **call[1])).clone()
        except Exception:  # It used up something that `step` had left for it.
            return None
        finally:
            now.restore()


class _Watched(Accumulator):
    def __init__(self, fn: Function, make: Callable[[Function], Accumulator]) -> None:
        self._given = fn
        self._calls = _Calls(fn)
        self._inner = make(self._calls)

    def settings(self) -> str:
        return self._inner.settings()

    def observe_rows(self, sink: RowSink) -> bool:
        return self._inner.observe_rows(sink)

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        calls = self._calls
        calls.position = position
        try:
            self._inner.update(position, *args, **kwargs)
        except _Accumulates:
            raise accumulates_error(calls.culprit) from None
        except SetupError as error:
            if calls.object is not None and self._has_result():
                raise accumulates_error(calls.object) from None
            if not calls.changes and metric_object_behind(self._given) is None:
                raise
            advice = advice_for(calls.culprit)
            raise SetupError(f"{error} Does it accumulate across calls? {advice}") from None
        except TypeError as error:
            owner = metric_object_behind(self._given)
            if owner is None or callable(owner):
                raise
            raise accumulates_error(owner) from error  # A method that takes other arguments.

    def _has_result(self) -> bool:
        """Whether the calls have given the object a result that it did not have."""
        empty = metric_object_behind(on_empty_copy(self._given))
        return repr(own_result(self._calls.object)) != repr(own_result(empty))

    def state(self) -> _State:
        calls, state = self._calls, self._inner.state()
        doubt = calls.doubt
        if calls.object is not None and calls.batches:
            if self._agrees(state):
                # Numbers for whole batches may agree on each rank, and still not over all ranks.
                doubt = "" if calls.by_row else _doubt_about(calls.object)
            elif self._has_result():
                raise accumulates_error(calls.object)
            else:
                doubt = ""
        return _State(state, min(calls.batches, 1), calls.remembers, doubt)

    @property
    def merges(self) -> bool:
        return self._inner.merges

    def merge(self, states: Sequence[_State]) -> _State:
        inner, busy, remembers, doubts = zip(*states, strict=True)
        doubt = next(filter(None, doubts), "")
        return _State(self._inner.merge(inner), sum(busy), any(remembers), doubt)

    def _agrees(self, state: Any) -> bool:
        """Whether the object's own result is the mean or the sum of the values that it returned."""
        calls = self._calls
        total = math.fsum(calls.total.terms())
        try:
            scores = [total, total / max(calls.count, 1), self._inner.compute([state])]
            parts = [as_numbers(leaf).double().cpu() for leaf in leaves(own_result(calls.object))]
        except SetupError as error:
            return isinstance(error, NoData)
        own = float(as_numbers(parts).mean())
        return any(math.isclose(own, score, rel_tol=1e-4, abs_tol=1e-7) for score in scores)

    def compute(self, states: Sequence[_State]) -> Any:
        if any(s.remembers for s in states) and sum(s.busy for s in states) > 1:
            raise accumulates_error(self._calls.culprit)
        return self._inner.compute([state.inner for state in states])

    def caveats(self, states: Sequence[_State]) -> Iterator[Caveat]:
        yield from self._inner.caveats([state.inner for state in states])
        if any(state.remembers for state in states):
            yield Caveat("accumulating-metric", str(accumulates_error(self._calls.culprit)))
        elif doubt := next((state.doubt for state in states if state.doubt), None):
            yield Caveat("accumulating-metric", doubt)


def _doubt_about(value: Any) -> str:
    return (
        f"Its score is made of what each call returns, and need not be the result of the "
        f"{type(value).__name__} that those calls feed. {advice_for(value)}"
    )


def _versions(call: Any) -> list[int]:
    return [version(leaf) for leaf in leaves(call) if isinstance(leaf, Tensor)]


def _same(one: Tensor, other: Tensor | None) -> bool:
    return (
        other is not None
        and one.shape == other.shape
        and torch.allclose(one.double(), other.double(), rtol=1e-5, atol=0, equal_nan=True)
    )


_FOR_ONE_NUMBER = (
    "For a score of the whole set, such as an F1 or an AUROC, pass Whole(fn). If the number is a "
    "mean, return a value for each row (reduction='none'), or give the count of what it is the "
    "mean of: Mean(fn, weight=lambda output, target: len(target)) if that is rows, and the number "
    "of scored tokens if it is tokens."
)


@dataclass(frozen=True)
class Mean(Metric):
    """The mean of all the values that `fn(output, target)` returns over the whole data.

    Without `weight`, `fn` returns a tensor, array or list, and each element counts once.
    `weight(output, target)` returns either how many rows or tokens a scalar from `fn` is the mean
    of, or one weight for each value, such as a mask. A value of weight 0 is left out, even NaN.

    Example:
        >>> validate(model, loader, {"error": Mean(lambda output, target: (output - target).abs())})
        {'error': 2.0}
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    weight: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        require_callable("Mean", fn=self.fn, weight=self.weight)

    def _accumulator(self, build: Build) -> Accumulator:
        return checked(self.fn, lambda fn: MeanAccumulator(fn, self.weight))


@dataclass(frozen=True)
class Sum(Metric):
    """The sum of all the values that `fn(output, target)` returns. Integers give an int.

    Example:
        >>> validate(model, loader, {"rows": Sum(lambda output, target: len(target))})
        {'rows': 3}
    """

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        require_callable("Sum", fn=self.fn)

    def _accumulator(self, build: Build) -> Accumulator:
        return checked(self.fn, SumAccumulator)


class _Parts:
    """What each batch adds to a mean and to its divisor, and what was odd about that."""

    def __init__(self, fn: Callable[..., Any], weight: Callable[..., Any] | None) -> None:
        self._fn = fn
        self._weight = weight
        # Whether every batch's values had the shape of one row, as from `.mean(0)`. A mask can
        # give that shape by chance, so one batch says little.
        self.rowless: bool | None = None
        self.negative: Tensor | bool = False  # It stays on the device until the pass is over.

    def of_batch(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        values = as_numbers(self._fn(*args, **kwargs))
        if self._weight is not None:
            given = as_numbers(self._weight(*args, **kwargs))
            total, weights = _weighted(values, given)
            if given.dtype != torch.bool:
                below = weights < 0
                self.negative = self.negative | (below if type(below) is bool else below.any())
            return total, weights
        if values.ndim == 0:
            raise SetupError(
                "Its function returned one number for the whole batch, and a mean of batch means "
                f"is not the mean of the data. {_FOR_ONE_NUMBER}"
            )
        count = values.numel()
        if self.rowless is not False and args and isinstance(args[0], Tensor):
            shape = args[0].shape
            # One row tells nothing. With as many rows as columns, only a lone value does.
            if shape[:1] > (1,) and (count == 1 or shape[:1] != shape[1:2]):
                self.rowless = count == 1 or values.shape in (shape[1:], (1, *shape[1:]))
        return values, count


class MeanAccumulator(RatioAccumulator):
    """Its state is a ratio's, behind what this rank found odd."""

    def __init__(self, fn: Callable[..., Any], weight: Callable[..., Any] | None) -> None:
        self._seen = _Parts(fn, weight)
        super().__init__(self._seen.of_batch)

    def state(self) -> tuple[Any, ...]:
        return self._seen.rowless, bool(self._seen.negative), *super().state()

    def merge(self, states: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        rowless = min((state[0] for state in states if state[0] is not None), default=None)
        negative = any(state[1] for state in states)
        return rowless, negative, *super().merge([state[2:] for state in states])

    def compute(self, states: Sequence[tuple[Any, ...]]) -> float:
        return super().compute([state[2:] for state in states])

    def caveats(self, states: Sequence[tuple[Any, ...]]) -> Iterator[Caveat]:
        if {state[0] for state in states} - {None} == {True}:
            yield Caveat(
                "batch-means",
                "Its function did not return values for each row, so each batch counts equally, "
                f"and you may get a mean of batch means. {_FOR_ONE_NUMBER}",
            )
        if any(state[1] for state in states):
            yield Caveat(
                "negative-weight",
                "Its `weight` gave a negative number, so the score may lie outside the values. "
                "To leave a value out, give it the weight 0.",
            )


def _weighted(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | float]:
    if values.shape != weights.shape and not values.numel() == weights.numel() == 1:
        raise SetupError(
            f"Its function returned shape {tuple(values.shape)} and its weight shape "
            f"{tuple(weights.shape)}. Give one weight for each value, or a scalar for a scalar."
        )
    if weights.is_cpu and weights.numel() == 1:  # A count stays on the host, and needs no copy.
        count = float(weights)
        return (values.double() * count if count else torch.zeros_like(values).double()), count
    weights = weights.to(values.device, torch.float64, non_blocking=not values.is_cpu)
    return torch.where(weights == 0, 0.0, values.double() * weights), weights
