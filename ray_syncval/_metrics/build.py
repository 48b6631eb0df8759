"""From whatever a user passes as a metric to its accumulator."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._metrics.base import Accumulator, Metric
from ray_syncval._metrics.groups import ByGroup
from ray_syncval._metrics.losses import is_torch_loss, loss_accumulator
from ray_syncval._metrics.metric_objects import (
    accumulates_error,
    is_metric_object,
    is_monai_metric,
    is_supported,
)
from ray_syncval._metrics.monai_metric import MonaiAccumulator
from ray_syncval._metrics.picked import PickedAccumulator
from ray_syncval._metrics.sums import Mean
from ray_syncval._metrics.torcheval_metric import TorchevalAccumulator


def named_metrics(metrics: Any) -> dict[str, tuple[Any, Callable[..., Any] | None]]:
    """Each metric by name, with the function that picks its arguments. Refuses anything else."""
    if is_instance(metrics, "torchmetrics", "MetricCollection"):
        metrics = dict(metrics.items(keep_base=False, copy_state=False))
    if not isinstance(metrics, Mapping | torch.nn.ModuleDict) or not metrics:
        raise SetupError(
            "The metrics must be a dict with at least one entry, "
            f"such as {{'val_loss': nn.CrossEntropyLoss()}}, not {str(metrics)[:80]}."
        )
    named = {}
    for name, given in metrics.items():
        metric, pick = _as_pair(given)
        if not isinstance(name, str):
            raise SetupError(f"A metric's name must be a string, not {name!r}.")
        _require_metric(given, f"Metric {name!r}")
        named[name] = metric, pick
    return named


def _require_metric(given: Any, subject: str) -> None:
    metric, pick = _as_pair(given)
    if pick is not None and callable(pick):
        _require_metric(metric, subject)
    elif isinstance(metric, type):
        raise SetupError(f"{subject} is a class. Pass {metric.__name__}(...).")
    elif isinstance(metric, ByGroup) and pick is None:
        _require_metric(metric.metric, f"{subject} has a ByGroup whose metric")
    elif pick is not None or not (
        isinstance(metric, Metric) or is_supported(metric) or callable(metric)
    ):
        if is_metric_object(metric) and pick is None:
            raise SetupError(f"{subject}: {accumulates_error(metric)}")
        raise SetupError(
            f"{subject} is {str(given)[:80]}. Pass a torch loss, a metric of torchmetrics, "
            "torcheval or MONAI, Mean, Sum, Collect, ByGroup, a function, or a pair (metric, fn). "
            "Whole(fn) scores anything else from all the rows."
        )


def accumulator_for(given: Any, device: torch.device | None) -> Accumulator:
    """An empty accumulator for a metric, or for a pair of one and the function that feeds it."""
    metric, pick = _as_pair(given)
    if pick is not None:
        return PickedAccumulator(accumulator_for(metric, device), pick)
    if is_torch_loss(metric):
        return loss_accumulator(metric, device)
    if is_instance(metric, "torchmetrics", "Metric", "MetricCollection", "MetricTracker"):
        from ray_syncval._metrics.torchmetric import TorchMetricAccumulator

        return TorchMetricAccumulator(metric, device)
    if is_monai_metric(metric):
        return MonaiAccumulator(metric)
    if is_instance(metric, "torcheval.metrics", "Metric"):
        return TorchevalAccumulator(metric, device)
    own = metric if isinstance(metric, Metric) else Mean(metric)
    return own._accumulator(partial(accumulator_for, device=device))


def _as_pair(given: Any) -> tuple[Any, Any]:
    return given if isinstance(given, tuple) and len(given) == 2 else (given, None)
