"""Exact validation metrics across ranks, for Ray Train and Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_syncval._best import best_result
    from ray_syncval._callback import SyncValCallback
    from ray_syncval._errors import SyncValError
    from ray_syncval._metrics.collect import Collect
    from ray_syncval._metrics.sums import Mean, Sum
    from ray_syncval._reduction import reduce_metrics
    from ray_syncval._rules import WeightedBy
    from ray_syncval._trainer import SyncValTrainer
    from ray_syncval._validation.run import validate

__all__ = [
    "Collect",
    "Mean",
    "Sum",
    "SyncValCallback",
    "SyncValError",
    "SyncValTrainer",
    "WeightedBy",
    "best_result",
    "reduce_metrics",
    "validate",
]

# Names load on first use, so that `validate` never imports Ray.
_HOMES = {
    "Collect": "_metrics.collect",
    "Mean": "_metrics.sums",
    "Sum": "_metrics.sums",
    "SyncValCallback": "_callback",
    "SyncValError": "_errors",
    "SyncValTrainer": "_trainer",
    "WeightedBy": "_rules",
    "best_result": "_best",
    "reduce_metrics": "_reduction",
    "validate": "_validation.run",
}

if not TYPE_CHECKING:  # A visible module __getattr__ would hide users' typos from type checkers.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
