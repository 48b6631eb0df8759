"""All the metrics of one pass, by name."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ray_syncval._errors import SyncValError, describe
from ray_syncval._metrics.base import Accumulator, Place
from ray_syncval._metrics.collect import Collect, CollectAccumulator
from ray_syncval._metrics.losses import is_torch_loss, loss_accumulator
from ray_syncval._metrics.sums import Mean, MeanAccumulator, Sum, SumAccumulator
from ray_syncval._values import widened


def _is_torchmetrics(metric: Any, *kinds: str) -> bool:
    library = sys.modules.get("torchmetrics")  # Whoever holds such a metric has imported it.
    return library is not None and isinstance(metric, tuple(getattr(library, k) for k in kinds))


def named_metrics(metrics: Any) -> dict[str, tuple[Any, Callable[..., Any] | None]]:
    """Each metric by name, with the function that picks its arguments. Refuses anything else."""
    if _is_torchmetrics(metrics, "MetricCollection"):
        metrics = dict(metrics.items(keep_base=False, copy_state=False))
    if not isinstance(metrics, Mapping | torch.nn.ModuleDict) or not metrics:
        raise SyncValError(
            "The metrics must be a dict with at least one entry, "
            f"such as {{'val_loss': nn.CrossEntropyLoss()}}, not {str(metrics)[:80]}."
        )
    named = {}
    for name, given in metrics.items():
        metric, pick = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if not isinstance(name, str):
            raise SyncValError(f"A metric's name must be a string, not {name!r}.")
        if isinstance(metric, type):
            raise SyncValError(f"Metric {name!r} is a class. Pass {metric.__name__}(...).")
        known = callable(metric) or isinstance(metric, Mean | Sum | Collect)
        if not known or not (pick is None or callable(pick)):
            raise SyncValError(
                f"Metric {name!r} is {str(given)[:80]}. Pass a torch loss, a torchmetrics metric, "
                "Mean, Sum, Collect, a function, or a pair (metric, fn)."
            )
        named[name] = metric, pick
    return named


def _accumulator(metric: Any, device: torch.device | None) -> Accumulator:
    if isinstance(metric, Mean):
        return MeanAccumulator(metric)
    if isinstance(metric, Sum):
        return SumAccumulator(metric.fn)
    if isinstance(metric, Collect):
        return CollectAccumulator(metric)
    if is_torch_loss(metric):
        return loss_accumulator(metric, device)
    if _is_torchmetrics(metric, "Metric", "MetricCollection", "MetricTracker"):
        from ray_syncval._metrics.torchmetric import TorchMetricAccumulator

        return TorchMetricAccumulator(metric, device)
    return MeanAccumulator(Mean(metric))


def _blame(name: str, error: Exception, hint: str = "") -> SyncValError:
    return SyncValError(f"Metric {name!r}: {describe(error)}{hint}")


class Scorer:
    def __init__(self, metrics: Any, device: torch.device | None) -> None:
        named = named_metrics(metrics)
        self._types = {name: type(metric).__name__ for name, (metric, _) in named.items()}
        self._picks = {name: pick for name, (_, pick) in named.items()}
        self._accumulators: dict[str, Accumulator] = {}
        for name, (metric, _) in named.items():
            try:
                self._accumulators[name] = _accumulator(metric, device)
            except Exception as error:
                raise _blame(name, error) from error

    def names(self) -> list[str]:
        return list(self._accumulators)

    def kinds(self) -> dict[str, str]:
        """Each metric in words, for the ranks to compare."""
        return {
            name: f"{self._types[name]} {each.settings()}".strip()
            for name, each in self._accumulators.items()
        }

    def update(self, place: Place, output: Any, target: Any) -> None:
        output, target = widened(output), widened(target)
        for name, accumulator in self._accumulators.items():
            pick = self._picks[name]
            try:
                if pick is None:
                    accumulator.update(place, output, target)
                elif isinstance(args := pick(output, target), tuple):
                    accumulator.update(place, *args)
                elif isinstance(args, Mapping):
                    accumulator.update(place, **args)
                else:
                    accumulator.update(place, args)
            except Exception as error:
                hint = ""
                if pick is None and not isinstance(output, Tensor):
                    hint = (
                        f" (The output is a {type(output).__name__}. To give a metric a part of "
                        "it, pass the pair (metric, lambda output, target: (..., target)).)"
                    )
                raise _blame(name, error, hint) from error

    def held_bytes(self) -> dict[str, int]:
        return {name: each.held_bytes for name, each in self._accumulators.items()}

    def is_at_root(self, name: str) -> bool:
        return self._accumulators[name].at_root

    def states(self, *, at_root: bool) -> dict[str, Any]:
        """The states that go to rank 0 alone, or those that go to every rank."""
        return {
            n: each.state() for n, each in self._accumulators.items() if each.at_root == at_root
        }

    def compute(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The results of the metrics in `states`, which has one entry a rank."""
        return {name: self.result(name, [own[name] for own in states]) for name in states[0]}

    def result(self, name: str, states: Sequence[Any]) -> Any:
        """One metric's result, from its state on each rank."""
        try:
            return self._accumulators[name].compute(states)
        except Exception as error:
            raise _blame(name, error) from error
