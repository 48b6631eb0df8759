"""`Mean` and `Sum`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import Accumulator, Build, Metric, require_callable
from ray_syncval._metrics.functions import checked
from ray_syncval._metrics.totals import RatioAccumulator, SumAccumulator, as_numbers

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
