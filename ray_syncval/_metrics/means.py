"""`Mean` and `Sum`, and the watch on a function whose state may be its score."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import Accumulator, Build, Metric, NoData, require_callable
from ray_syncval._metrics.changes import Reach, changed, is_count_of_calls, only_appends_to
from ray_syncval._metrics.objects import (
    accumulates_error,
    advice_for,
    is_metric_object,
    metric_object_behind,
    name_of,
    on_empty_copy,
    own_result,
)
from ray_syncval._metrics.totals import Total, Totals, as_numbers
from ray_syncval._tensors.batches import count_rows, leaves

Function = Callable[..., Any]
# The calls before and after which a function's variables are read. Past the first two, only if
# those changed something.
_WATCHED = frozenset({1, 2, 3, 4, 8, 16, 32, 64})
# The marks after the last such calls, since one function may serve several metrics or groups.
_lately_left: deque[dict[Any, Any]] = deque(maxlen=8)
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
        return FunctionTotals(self.fn, self.weight, is_mean=True)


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
        return FunctionTotals(self.fn, None, is_mean=False)


class FunctionTotals(Totals):
    """State: two warning flags, a doubt about the function, and then the terms."""

    def __init__(self, fn: Function, weight: Function | None, *, is_mean: bool) -> None:
        super().__init__(is_mean=is_mean)
        self._fn = _Watched(fn)
        self._weigh = weight
        # Whether every batch's values had the shape of one row, as from `.mean(0)`. A mask can
        # give that shape by chance, so one batch says little.
        self._rowless: bool | None = None
        self._negative: Tensor | bool = False  # It stays on the device until the pass is over.

    def _parts(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        try:
            values = self._fn.values(args, kwargs)
            return self._for_mean(values, args, kwargs) if self._is_mean else (values, 0)
        except (SetupError, TypeError) as error:
            self._fn.refuse_if_cause_of(error)
            raise

    def _for_mean(self, values: Tensor, args: Any, kwargs: Any) -> tuple[Tensor, Tensor | float]:
        if self._weigh is not None:
            given = as_numbers(self._weigh(*args, **kwargs))
            total, weights = _weighted(values, given)
            if given.dtype != torch.bool:
                below = weights < 0
                self._negative = self._negative | (below if type(below) is bool else below.any())
            return total, weights
        if values.ndim == 0:
            raise SetupError(
                "Its function returned one number for the whole batch, and a mean of batch means "
                f"is not the mean of the data. {_FOR_ONE_NUMBER}"
            )
        count = values.numel()
        if self._rowless is not False and args and isinstance(args[0], Tensor):
            shape = args[0].shape
            # One row tells nothing. With as many rows as columns, only a lone value does.
            if shape[:1] > (1,) and (count == 1 or shape[:1] != shape[1:2]):
                self._rowless = count == 1 or values.shape in (shape[1:], (1, *shape[1:]))
        return values, count

    def state(self) -> tuple[Any, ...]:
        terms = super().state()
        doubt = self._fn.doubt(partial(super().compute, [terms]))
        return self._rowless, bool(self._negative), doubt, *terms

    def compute(self, states: Sequence[tuple[Any, ...]]) -> float:
        return super().compute([state[3:] for state in states])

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
        if doubt := next((state[2] for state in states if state[2]), None):
            yield Caveat("accumulating-metric", doubt)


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


class _Watched:
    """Calls the function of a `Mean` or `Sum`, which must be one of the batch alone.

    An object with a result of its own is copied, and refused unless that result agrees with the
    values that it returned. Any other function is the user's own, so it is only watched.
    """

    def __init__(self, fn: Function) -> None:
        self._given, self._fn = fn, on_empty_copy(fn)
        # The metric object behind the function, and our own copy of it.
        self._owner = metric_object_behind(fn)
        self._copy = None if self._fn is fn else metric_object_behind(self._fn)
        self._calls = 0
        self._by_row = False
        self._total, self._count = Total(), 0  # Of the values, to compare with the copy's result.
        self._left: Reach | None = None
        self._changed: dict[Any, Any] = {}  # For each variable that a call changed, its object.
        self._again: set[Any] = set()  # Those that a call changed after the first.
        self._shared: set[Any] = set()  # Those that others change, such as `step` or a thread.
        self._is_still = False

    def values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self._calls += 1
        if self._calls in _WATCHED and not self._is_still:
            values = self._watch(args, kwargs)
        else:
            values, self._left = as_numbers(self._fn(*args, **kwargs)), None
        if self._copy is not None:
            self._total.add(values)
            self._count += values.numel()
        return values

    def _watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        before = Reach(self._fn)
        if self._left is not None:
            for key, now in changed(self._left.marks, before.marks).items():
                if all(marks.get(key) != now for marks in _lately_left):
                    self._shared.add(key)
        given = self._fn(*args, **kwargs)
        self._left = after = Reach(self._fn)
        _lately_left.append(after.marks)
        changes = changed(before.marks, after.marks)
        for key, now in changes.items():
            if (holder := before.holders.get(key[0])) is None:
                continue
            is_count = is_count_of_calls(before.marks.get(key), now)
            if not (is_count or only_appends_to(holder, key[1], now)):
                self._changed[key] = after.owners[key[0]]
                self._again.update([key] if self._calls > 1 else ())
        self._is_still = not (changes or self._changed) and (self._calls > 1 or not after.marks)
        values = as_numbers(given)
        self._by_row = values.shape[:1] == (count_rows(*args[::-1], *kwargs.values()),)
        return values

    def refuse_if_cause_of(self, error: SetupError | TypeError) -> None:
        """Raise a better error for a batch, if the function seems to accumulate."""
        if isinstance(error, TypeError):
            if self._owner is not None and not callable(self._owner):
                raise accumulates_error(self._owner) from error  # A method with other arguments.
        elif self._has_result():
            raise accumulates_error(self._copy) from None
        elif self._owner is not None or self._accumulating():
            advice = advice_for(self._owner)
            raise SetupError(f"{error} Does it accumulate across calls? {advice}") from None

    def doubt(self, score: Callable[[], float]) -> str:
        """Why this rank's `score()` may not be what the user meant, if there is a reason."""
        if not self._calls:
            return ""
        if self._copy is not None and self._agrees(score):
            # Numbers for whole batches may agree on each rank, and still not over all ranks.
            return "" if self._by_row else _doubt_about(self._copy)
        if self._has_result():
            raise accumulates_error(self._copy)
        if self._copy is None and self._owner is not None:
            return _doubt_about(self._owner)
        return next(map(_doubt_about, self._accumulating()), "")

    def _accumulating(self) -> list[Any]:
        """The objects and functions that keep something of their batches."""
        # Values for each row are no running score, and what only the first call changes is a cache.
        keys = self._again if self._by_row and self._calls > 1 else self._changed.keys()
        found = [self._changed[key] for key in keys if key not in self._shared]
        return [owner for owner in self._changed.values() if is_metric_object(owner)] + found

    def _has_result(self) -> bool:
        """Whether the calls have given our copy a result that it did not have."""
        if self._copy is None:
            return False
        empty = metric_object_behind(on_empty_copy(self._given))
        return repr(own_result(self._copy)) != repr(own_result(empty))

    def _agrees(self, score: Callable[[], float]) -> bool:
        """Whether the copy's own result is the mean or the sum of the values that it returned."""
        total = math.fsum(self._total.terms())
        try:
            scores = [total, total / max(self._count, 1), score()]
            parts = [as_numbers(leaf).double().cpu() for leaf in leaves(own_result(self._copy))]
        except SetupError as error:
            return isinstance(error, NoData)
        own = float(as_numbers(parts).mean())
        return any(math.isclose(own, each, rel_tol=1e-4, abs_tol=1e-7) for each in scores)


def _doubt_about(value: Any) -> str:
    if is_metric_object(value):
        return (
            f"Its score is made of what each call returns, and need not be the result of the "
            f"{name_of(value)} that those calls feed. {advice_for(value)}"
        )
    return (
        f"{name_of(value)} accumulates across calls. If what it returns depends on earlier "
        f"batches, as a running mean does, the score is wrong. {advice_for(value)}"
    )
