"""All the metrics of one pass: from whatever a user passes to accumulators, by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError, SyncValError, describe, kind_of
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import Caveat, warn
from ray_syncval._metrics.base import Accumulator, BatchPosition, Metric, RowSink
from ray_syncval._metrics.groups import ByGroup
from ray_syncval._metrics.libraries import MonaiAccumulator, TorchevalAccumulator
from ray_syncval._metrics.means import Mean
from ray_syncval._metrics.objects import (
    accumulates_error,
    is_metric_object,
    is_monai_metric,
    is_supported,
)
from ray_syncval._metrics.totals import LossTotals, is_torch_loss
from ray_syncval._tensors.batches import widened


class PickedAccumulator(Accumulator):
    """That of a pair: the metric's own, behind the function that picks its arguments."""

    def __init__(self, inner: Accumulator, pick: Callable[..., Any] | None) -> None:
        self._inner = inner
        self._pick = pick
        self.at_root, self.follows_rows = inner.at_root, inner.follows_rows
        self.sinks: list[Callable[..., None]] = []

    def held_bytes(self) -> int:
        return self._inner.held_bytes()

    def settings(self) -> str:
        return self._inner.settings()

    def observe_rows(self, sink: RowSink) -> bool:
        return self._inner.observe_rows(sink)

    def caveats(self, states: Sequence[Any]) -> Iterable[Caveat]:
        # Whoever picks the arguments has put them in order.
        skipped = self._pick and "argument-order"
        return (each for each in self._inner.caveats(states) if each.name != skipped)

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        if self._pick is not None:
            picked = self._pick(*args, **kwargs)
            if isinstance(picked, Mapping):
                args, kwargs = (), dict(picked)
            else:
                args, kwargs = picked if isinstance(picked, tuple) else (picked,), {}
        for update in (self._inner.update, *self.sinks):
            update(position, *args, **kwargs)

    def state(self) -> Any:
        return self._inner.state()

    def compute(self, states: Sequence[Any]) -> Any:
        return self._inner.compute(states)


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
        return LossTotals(metric, device)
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


def _blame(name: str, error: Exception, hint: str = "") -> SyncValError:
    return kind_of(error)(f"Metric {name!r}: {describe(error)}{hint}")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _blame(name, error) from error


class Scorer:
    """All ranks know of the same caveats, so `warns` is true on rank 0 alone."""

    def __init__(self, metrics: Any, device: torch.device | None, *, warns: bool = True) -> None:
        self._warns = warns
        named = named_metrics(metrics)
        self.metrics = {name: metric for name, (metric, _) in named.items()}
        self._picked = {name for name, (_, pick) in named.items() if pick is not None}
        self._accumulators: dict[str, Accumulator] = {}
        for name, pair in named.items():
            with _blaming(name):
                self._accumulators[name] = accumulator_for(pair, device)
        self.follows_rows = any(each.follows_rows for each in self._accumulators.values())

    def names(self) -> list[str]:
        return list(self._accumulators)

    def kinds(self) -> dict[str, str]:
        """Each metric in words, for the ranks to compare."""
        return {
            name: f"{type(self.metrics[name]).__name__} {each.settings()}".strip()
            for name, each in self._accumulators.items()
        }

    def observe_rows(self, name: str, sink: RowSink) -> bool:
        """Tell `sink` of a metric's value for each row. False if it is no mean over rows."""
        return self._accumulators[name].observe_rows(sink)

    def observe_inputs(self, name: str, sink: Callable[..., None]) -> None:
        """Call `sink` as the metric is updated: with a position, and the arguments that it gets."""
        own = self._accumulators[name]
        if not isinstance(own, PickedAccumulator):
            own = self._accumulators[name] = PickedAccumulator(own, None)
        own.sinks.append(sink)

    def update(self, position: BatchPosition, output: Any, target: Any) -> None:
        is_wide = False
        for name, accumulator in self._accumulators.items():
            if not (is_wide or accumulator.widens):
                output, target, is_wide = widened(output), widened(target), True
            try:
                accumulator.update(position, output, target)
            except Exception as error:
                hint = ""
                ours = isinstance(error, SyncValError)
                if not (ours or name in self._picked or isinstance(output, Tensor)):
                    hint = (
                        f" (The output is a {type(output).__name__}. To give a metric a part of "
                        "it, pass the pair (metric, lambda output, target: (..., target)).)"
                    )
                raise _blame(name, error, hint) from error

    def held_bytes(self) -> dict[str, int]:
        return {name: each.held_bytes() for name, each in self._accumulators.items()}

    def is_at_root(self, name: str) -> bool:
        return self._accumulators[name].at_root

    def states(self, *, at_root: bool) -> dict[str, Any]:
        """The states that go to rank 0 alone, or those that go to every rank."""
        states = {}
        for name, accumulator in self._accumulators.items():
            if accumulator.at_root == at_root:
                with _blaming(name):
                    states[name] = accumulator.state()
        return states

    def compute(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The results of the metrics in `states`, which has one entry a rank."""
        results = {}
        for name in states[0]:
            accumulator, column = self._accumulators[name], [own[name] for own in states]
            with _blaming(name):
                results[name] = accumulator.compute(column)
            for each in accumulator.caveats(column) if self._warns else ():
                warn(f"Metric {name!r}: {each.message}", each.name)
        return results
