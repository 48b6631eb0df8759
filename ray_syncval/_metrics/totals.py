"""Totals that come out the same however the batches were dealt, and torch's losses as such."""

import copy
import inspect
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError
from ray_syncval._base.exact import compress, exact_sum
from ray_syncval._metrics.base import Accumulator, BatchPosition, NoData, RowSink
from ray_syncval._tensors.checksums import checksums

# Batch totals wait on their device, so that the host waits for it once in this many batches.
_FOLD_EVERY = 4096
# On the host nothing is gained by waiting that long.
_MOST_TERMS = 128
# Up to this many values are read into Python, which is quicker than any array operation.
_FEW = 128


def few_values(values: Tensor) -> list[Any] | None:
    """A short vector on the host as a list, and None for any other tensor."""
    return (
        values.tolist() if values.is_cpu and values.ndim == 1 and values.numel() <= _FEW else None
    )


class Total:
    """A running sum. A batch is summed in 64 bits or better, and batches are added exactly."""

    def __init__(self) -> None:
        self._terms: list[float] = []
        self._on_device: list[Tensor] = []
        self._fold_at = _MOST_TERMS

    def add(self, values: Tensor | float) -> None:
        if type(values) is int or not isinstance(values, Tensor):
            self._terms.append(values)
        elif few := few_values(values):
            self._terms.append(exact_sum(few))
        elif values.is_cpu:
            # NumPy sums on one thread, so the bits do not depend on torch's thread count.
            array = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
            wide = np.float64 if array.dtype.kind == "f" else np.int64
            self._terms.append(np.add.reduce(array, axis=None, dtype=wide).item())
        else:
            dtype = torch.float64 if values.is_floating_point() else torch.int64
            self._on_device.append(values.sum(dtype=dtype))
        if len(self._on_device) >= _FOLD_EVERY:
            self.terms()
        elif len(self._terms) >= self._fold_at:
            self._terms = compress(self._terms)
            self._fold_at = 2 * len(self._terms) + _MOST_TERMS  # Huge terms may not compress.

    def terms(self) -> list[float]:
        """A few numbers whose true sum is this total."""
        if self._on_device:
            self._terms += torch.stack(self._on_device).tolist()
            self._on_device.clear()
        self._terms = compress(self._terms)
        return self._terms


def as_numbers(values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return as_numbers(torch.cat([item.reshape(-1) for item in values]))
        array = np.array(values)
        if array.dtype.kind not in "biuf":
            raise SetupError(
                f"Its function returned {str(values)[:80]}, which is not numbers. "
                "Collect takes other values."
            )
        return torch.from_numpy(array)
    if values.is_complex():
        raise SetupError("Its function returned complex numbers, which cannot be ranked.")
    return values


class SumAccumulator(Accumulator):
    def __init__(self, fn: Callable[..., Any], settings: Callable[[], str] = str) -> None:
        self._fn = fn
        self._settings = settings
        self._total = Total()

    def settings(self) -> str:
        return self._settings()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        self._total.add(as_numbers(self._fn(*args, **kwargs)))

    def state(self) -> tuple[float, ...]:
        return tuple(self._total.terms())

    def compute(self, states: Sequence[tuple[float, ...]]) -> float:
        return exact_sum(list(chain.from_iterable(states)))


class RatioAccumulator(Accumulator):
    """The sum of one thing over the sum of another, divided once at the end."""

    def __init__(
        self, parts: Callable[..., tuple[Tensor, Tensor | float]], settings: Callable[[], str] = str
    ) -> None:
        self._parts = parts
        self._settings = settings
        self._total = Total()
        self._weight = Total()
        self._sinks: list[RowSink] = []

    def observe_rows(self, sink: RowSink) -> bool:
        self._sinks.append(sink)
        return True

    def settings(self) -> str:
        return self._settings()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        total, weight = self._parts(*args, **kwargs)
        self._total.add(total)
        self._weight.add(weight)
        if self._sinks:
            by_row = _by_row(total, weight)
            for sink in self._sinks:
                sink(*by_row)

    def state(self) -> tuple[float, ...]:
        """Terms of the total and of the weight in turn. A flat tuple is the cheapest to decode."""
        pairs = zip_longest(self._total.terms(), self._weight.terms(), fillvalue=0)
        return tuple(chain.from_iterable(pairs))

    def compute(self, states: Sequence[tuple[float, ...]]) -> float:
        terms = list(chain.from_iterable(states))
        count = exact_sum(terms[1::2])
        if count == 0:
            raise NoData(
                "It has no data: there was no value, or every value was ignored or had weight 0."
            )
        return exact_sum(terms[::2]) / count


def _by_row(values: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
    """Each row's total and weight. A plain number is the weight of the rows together."""
    totals = _row_sums(values)
    if isinstance(weight, Tensor):
        return totals, _row_sums(weight.reshape(values.shape))
    return totals, torch.full_like(totals, weight / max(totals.shape[0], 1))


def _row_sums(values: Tensor) -> Tensor:
    if values.ndim > 1:
        return values.flatten(1).sum(1, dtype=torch.float64)
    return values.double() if values.ndim else values.double()[None]


_BY_CLASS_WEIGHT = tuple(
    getattr(nn, name)
    for name in ("CrossEntropyLoss", "NLLLoss", "LinearCrossEntropyLoss")
    if hasattr(nn, name)
)


def is_torch_loss(metric: Any) -> bool:
    """Whether torch's own code reduces it. A subclass with its own `forward` may do anything."""
    return (
        isinstance(metric, nn.Module)
        and type(metric).forward.__module__ == "torch.nn.modules.loss"
        and "forward" not in vars(metric)
    )


class _Loss:
    """A copy of a loss that returns its unreduced values."""

    def __init__(self, given: Any, device: torch.device | None) -> None:
        has_tensors = any(True for _ in chain(given.buffers(), given.parameters()))
        self.module: Any = copy.deepcopy(given).to(device) if has_tensors else copy.copy(given)
        if has_tensors and any(
            b.is_floating_point() and b.itemsize < 4 for b in self.module.buffers()
        ):
            self.module.float()
        self.reduction, self.module.reduction = self.module.reduction, "none"
        hooked = given._forward_hooks or given._forward_pre_hooks
        self._call = self.module if hooked else self.module.forward
        self._by_class = isinstance(given, _BY_CLASS_WEIGHT)
        self._weight = self.module.weight if self._by_class else None
        ignored = getattr(given, "ignore_index", None)
        self._ignored = -100 if ignored is None else ignored

    def settings(self) -> str:
        """Class weights that each rank took from its own training shard would differ."""
        options = [(k, v) for k, v in vars(self.module).items() if isinstance(v, int | float)]
        options = sorted((k, v) for k, v in options if k != "training")
        [checksum] = checksums([(repr((self.reduction, options)), *self.module.buffers())])
        return f"with weights and options {checksum:08x}"

    def values(self, *args: Any, **kwargs: Any) -> Tensor:
        values: Tensor = self._call(*args, **kwargs)
        if values.ndim > 1 and len(args) == 2 and values.numel() > max(map(torch.numel, args)):
            raise SetupError(
                f"Shapes {tuple(args[0].shape)} and {tuple(args[1].shape)} broadcast to "
                f"{tuple(values.shape)}, which scores each output against other rows' "
                "targets. Give the output and the target the same shape."
            )
        return values

    def parts(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        """The values, and what they add to the divisor of the mean."""
        loss = self.module
        if kwargs:
            args = inspect.signature(loss.forward).bind(*args, **kwargs).args
        values = self.values(*args)
        if self._by_class and not args[1].is_floating_point():
            return values, self._class_weights(args[1])
        if self.reduction == "batchmean":
            return values, len(values) if values.ndim else 1
        if self.reduction == "mean" and isinstance(loss, nn.CTCLoss):
            lengths = torch.as_tensor(args[3]).to(values.device).clamp(min=1)
            return values.double() / lengths, values.numel()
        return values, values.numel()

    def _class_weights(self, target: Tensor) -> Tensor | int:
        """What the targets add to the divisor of the mean."""
        classes = few_values(target) if self._weight is None else None
        if classes and self._ignored not in classes:
            return len(classes)
        target = target.long()
        scored: Tensor = target != self._ignored
        return scored if self._weight is None else self._weight[target * scored] * scored


def loss_accumulator(given: nn.Module, device: torch.device | None) -> Accumulator:
    loss = _Loss(given, device)
    if loss.reduction == "sum":
        return SumAccumulator(loss.values, loss.settings)
    if loss.reduction not in ("mean", "none") and not (
        loss.reduction == "batchmean" and isinstance(given, nn.KLDivLoss)
    ):
        raise SetupError(f"{loss.reduction!r} is not a reduction of {type(given).__name__}.")
    return RatioAccumulator(loss.parts, loss.settings)
