"""From whatever a user passes as a metric to its accumulator."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ray_syncval._base.errors import SetupError
from ray_syncval._base.optional import is_instance
from ray_syncval._metrics.base import Accumulator, Metric
from ray_syncval._metrics.losses import is_torch_loss, loss_accumulator
from ray_syncval._metrics.picked import PickedAccumulator
from ray_syncval._metrics.sums import Mean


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
        if isinstance(metric, type):
            raise SetupError(f"Metric {name!r} is a class. Pass {metric.__name__}(...).")
        known = callable(metric) or isinstance(metric, Metric)
        if not known or not (pick is None or callable(pick)):
            raise SetupError(
                f"Metric {name!r} is {str(given)[:80]}. Pass a torch loss, a torchmetrics metric, "
                "Mean, Sum, Collect, a function, or a pair (metric, fn)."
            )
        named[name] = metric, pick
    return named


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
    own = metric if isinstance(metric, Metric) else Mean(metric)
    return own._accumulator(partial(accumulator_for, device=device))


def _as_pair(given: Any) -> tuple[Any, Any]:
    return given if isinstance(given, tuple) and len(given) == 2 else (given, None)
