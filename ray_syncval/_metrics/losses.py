"""torch's loss modules, scored as if the whole data were one batch."""

import copy
import inspect
import zlib
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError
from ray_syncval._metrics.base import Accumulator
from ray_syncval._metrics.totals import RatioAccumulator, SumAccumulator, few_values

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
        weights = [buffer.tolist() for buffer in self.module.buffers()]
        checksum = zlib.crc32(repr((self.reduction, options, weights)).encode())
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
