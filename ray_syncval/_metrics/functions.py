"""Checks that what `Mean` or `Sum` calls is a function of one batch, and does not accumulate.

Holding state proves nothing: a function may count its calls, or cache. What counts is whether the
state is the score. So an object with a result of its own must agree with the values that it
returned, and any other must return the same when it gets the same batch again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition, NoData, RowSink
from ray_syncval._metrics.held_state import HeldState, version
from ray_syncval._metrics.metric_objects import (
    accumulates_error,
    advice_for,
    is_metric_object,
    metric_object_behind,
    on_empty_copy,
    own_result,
)
from ray_syncval._metrics.totals import Total, as_numbers, has_rows
from ray_syncval._tensors.values import leaves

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
