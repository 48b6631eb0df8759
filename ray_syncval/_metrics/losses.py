"""torch's loss modules, scored as if the whole data were one batch."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ray_syncval._errors import SyncValError
from ray_syncval._metrics.base import Accumulator
from ray_syncval._metrics.sums import RatioAccumulator, SumAccumulator

_BY_CLASS_WEIGHT = tuple(
    getattr(nn, name)
    for name in ("CrossEntropyLoss", "NLLLoss", "LinearCrossEntropyLoss")
    if hasattr(nn, name)
)


def is_torch_loss(metric: Any) -> bool:
    """Whether torch's own code reduces it. A subclass with its own `forward` may do anything."""
    return (
        isinstance(metric, nn.Module) and type(metric).forward.__module__ == "torch.nn.modules.loss"
    )


def loss_accumulator(given: nn.Module, device: torch.device | None) -> Accumulator:
    loss: Any = copy.deepcopy(given).to(device)
    if any(b.is_floating_point() and b.itemsize < 4 for b in loss.buffers()):
        loss.float()
    reduction, loss.reduction = loss.reduction, "none"
    if reduction == "sum":
        return SumAccumulator(loss)
    if reduction not in ("mean", "none") and not (
        reduction == "batchmean" and isinstance(loss, nn.KLDivLoss)
    ):
        raise SyncValError(f"{reduction!r} is not a reduction of {type(loss).__name__}.")

    def parts(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | float]:
        values = loss(*args, **kwargs)
        if kwargs:
            args = inspect.signature(loss.forward).bind(*args, **kwargs).args
        if isinstance(loss, _BY_CLASS_WEIGHT) and not args[1].is_floating_point():
            return values, _class_weights(loss, args[1])
        if reduction == "batchmean":
            return values, len(values) if values.ndim else 1
        if reduction == "mean" and isinstance(loss, nn.CTCLoss):
            lengths = torch.as_tensor(args[3]).to(values.device).clamp(min=1)
            return values.double() / lengths, values.numel()
        return values, values.numel()

    return RatioAccumulator(parts)


def _class_weights(loss: Any, target: Tensor) -> Tensor:
    """What each target adds to the divisor of the mean."""
    if target.dtype != torch.int64:
        target = target.long()
    scored = target != (-100 if loss.ignore_index is None else loss.ignore_index)
    if loss.weight is None:
        return scored
    weights: Tensor = loss.weight[target * scored] * scored
    return weights
