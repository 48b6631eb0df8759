"""Totals that come out the same however the batches were dealt, and torch's losses as such."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError
from ray_syncval._base.exact import compress, exact_sum
from ray_syncval._metrics.base import Accumulator, BatchPosition, NoData, RowSink
from ray_syncval._tensors.batches import widened
from ray_syncval._tensors.checksums import checksums

# Batch totals wait on their device, so that the host waits for it once in this many batches.
_FOLD_EVERY = 4096
# On the host nothing is gained by waiting that long.
_MOST_TERMS = 128
# Up to this many values are read into Python, which is quicker than any array operation.
_FEW = 128
# A cross-entropy copies its logits, so it takes this many at a time: what fits in a CPU's cache,
# and what keeps another device busy.
_LOGITS_ON_HOST, _LOGITS_ON_DEVICE = 2**18, 2**24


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


class Totals(Accumulator):
    """A sum, or else a mean: the sum of one thing over that of another, divided once at the end."""

    def __init__(self, *, is_mean: bool) -> None:
        self._is_mean = is_mean
        self._total = Total()
        self._weight = Total()
        self._sinks: list[RowSink] = []

    @abstractmethod
    def _parts(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        """A batch's values, and what they add to the divisor of a mean."""

    def observe_rows(self, sink: RowSink) -> bool:
        self._sinks.append(sink)
        return self._is_mean

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        total, weight = self._parts(*args, **kwargs)
        self._total.add(total)
        if not self._is_mean:
            return
        self._weight.add(weight)
        if self._sinks:
            by_row = _by_row(total, weight)
            for sink in self._sinks:
                sink(*by_row)

    def state(self) -> tuple[Any, ...]:
        """Terms of the total and of the weight in turn. A flat tuple is the cheapest to decode."""
        pairs = zip_longest(self._total.terms(), self._weight.terms(), fillvalue=0)
        return tuple(chain.from_iterable(pairs))

    def compute(self, states: Sequence[tuple[Any, ...]]) -> float:
        terms = list(chain.from_iterable(states))
        total, count = exact_sum(terms[::2]), exact_sum(terms[1::2])
        if self._is_mean and count == 0:
            raise NoData(
                "It has no data: there was no value, or every value was ignored or had weight 0."
            )
        return total / count if self._is_mean else total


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


def _in_blocks(loss: Callable[..., Tensor], logits: Any, target: Any) -> Tensor:
    """Each row's loss. A language model's logits can be larger than the memory that is left."""
    if type(logits) is Tensor and logits.numel() > _LOGITS_ON_HOST and logits.ndim > 1:
        most = _LOGITS_ON_HOST if logits.is_cpu else _LOGITS_ON_DEVICE
        # A sequence that is too long for any block is cut between its tokens.
        axis = -1 if logits.ndim > 2 and logits[0].numel() > _LOGITS_ON_DEVICE else 0
        length = logits.shape[axis]
        if type(target) is Tensor and target.ndim and target.shape[axis] == length:
            size = max(most * length // logits.numel(), 1)
            blocks = (map(widened, each.split(size, axis)) for each in (logits, target))
            return torch.cat([*map(loss, *blocks)], axis)
    return loss(widened(logits), widened(target))


class LossTotals(Totals):
    """It calls a copy of the loss that returns its unreduced values."""

    def __init__(self, given: Any, device: torch.device | None) -> None:
        super().__init__(is_mean=given.reduction != "sum")
        self._reduction = given.reduction
        is_batchmean = given.reduction == "batchmean" and isinstance(given, nn.KLDivLoss)
        if given.reduction not in ("mean", "sum", "none") and not is_batchmean:
            raise SetupError(f"{given.reduction!r} is not a reduction of {type(given).__name__}.")
        has_tensors = any(True for _ in chain(given.buffers(), given.parameters()))
        self._loss: Any = copy.deepcopy(given).to(device) if has_tensors else copy.copy(given)
        if any(each.is_floating_point() and each.itemsize < 4 for each in self._loss.buffers()):
            self._loss.float()
        self._loss.reduction = "none"
        hooked = given._forward_hooks or given._forward_pre_hooks
        self._call = self._loss if hooked else self._loss.forward
        if isinstance(given, nn.CrossEntropyLoss) and not hooked:
            self._call, self.widens = partial(_in_blocks, self._call), True
        self._by_class = self._is_mean and isinstance(given, _BY_CLASS_WEIGHT)
        self._class_weight = self._loss.weight if self._by_class else None
        ignored = getattr(given, "ignore_index", None)
        self._ignored = -100 if ignored is None else ignored

    def settings(self) -> str:
        """Class weights that each rank took from its own training shard would differ."""
        options = [(k, v) for k, v in vars(self._loss).items() if isinstance(v, int | float)]
        options = sorted((k, v) for k, v in options if k != "training")
        [checksum] = checksums([(repr((self._reduction, options)), *self._loss.buffers())])
        return f"with weights and options {checksum:08x}"

    def _parts(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        if kwargs:
            args = inspect.signature(self._loss.forward).bind(*args, **kwargs).args
        values: Tensor = self._call(*args)
        if values.ndim > 1 and len(args) == 2 and values.numel() > max(map(torch.numel, args)):
            raise SetupError(
                f"Shapes {tuple(args[0].shape)} and {tuple(args[1].shape)} broadcast to "
                f"{tuple(values.shape)}, which scores each output against other rows' "
                "targets. Give the output and the target the same shape."
            )
        if self._by_class and not args[1].is_floating_point():
            return values, self._class_weights(args[1])
        if self._reduction == "batchmean":
            return values, len(values) if values.ndim else 1
        if self._reduction == "mean" and isinstance(self._loss, nn.CTCLoss):
            lengths = torch.as_tensor(args[3]).to(values.device).clamp(min=1)
            return values.double() / lengths, values.numel()
        return values, values.numel()

    def _class_weights(self, target: Tensor) -> Tensor | int:
        """What the targets add to the divisor of the mean."""
        by_class = self._class_weight
        classes = few_values(target) if by_class is None else None
        if classes and self._ignored not in classes:
            return len(classes)
        target = target.long()
        scored: Tensor = target != self._ignored
        return scored if by_class is None else by_class[target * scored] * scored
