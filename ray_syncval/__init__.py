"""Exact validation metrics across ranks, for Ray Train and Ray Tune."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_syncval._base.migrations import MovedModules

if TYPE_CHECKING:
    from ray_syncval._api.best import best_result
    from ray_syncval._api.callback import SyncValCallback
    from ray_syncval._api.checkpoints import load_checkpoint, save_checkpoint
    from ray_syncval._api.compare import compare
    from ray_syncval._api.evaluate import evaluate
    from ray_syncval._api.scoring import log, reduce_metrics, validate
    from ray_syncval._api.trainer import SyncValTrainer
    from ray_syncval._base.errors import (
        LimitError,
        RankError,
        RankTimeoutError,
        SetupError,
        SyncValError,
    )
    from ray_syncval._distributed.rules import WeightedBy
    from ray_syncval._metrics.collect import Collect, Whole
    from ray_syncval._metrics.groups import ByGroup
    from ray_syncval._metrics.means import Mean, Sum

__all__ = [
    "ByGroup",
    "Collect",
    "LimitError",
    "Mean",
    "RankError",
    "RankTimeoutError",
    "SetupError",
    "Sum",
    "SyncValCallback",
    "SyncValError",
    "SyncValTrainer",
    "WeightedBy",
    "Whole",
    "best_result",
    "compare",
    "evaluate",
    "load_checkpoint",
    "log",
    "reduce_metrics",
    "save_checkpoint",
    "validate",
]

# Names load on first use, so that `validate` never imports Ray.
_HOMES = {
    "ByGroup": "_metrics.groups",
    "Collect": "_metrics.collect",
    "LimitError": "_base.errors",
    "Mean": "_metrics.means",
    "RankError": "_base.errors",
    "RankTimeoutError": "_base.errors",
    "SetupError": "_base.errors",
    "Sum": "_metrics.means",
    "SyncValCallback": "_api.callback",
    "SyncValError": "_base.errors",
    "SyncValTrainer": "_api.trainer",
    "WeightedBy": "_distributed.rules",
    "Whole": "_metrics.collect",
    "best_result": "_api.best",
    "compare": "_api.compare",
    "evaluate": "_api.evaluate",
    "load_checkpoint": "_api.checkpoints",
    "log": "_api.scoring",
    "reduce_metrics": "_api.scoring",
    "save_checkpoint": "_api.checkpoints",
    "validate": "_api.scoring",
    # Not for users to name, but Tune pickles these errors.
    "CheckpointNotStored": "_ray.worker.uploads",
    "MissingExtra": "_base.libraries",
}

if not TYPE_CHECKING:  # A visible module __getattr__ would hide users' typos from type checkers.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        # A pickle names a class by its module, so a public one lets the class move. No stored file
        # holds a trainer, whose own module tells a trial what to import.
        if isinstance(value, type) and name != "SyncValTrainer":
            value.__module__ = __name__
        globals()[name] = value
        return value

    # An error is raised and pickled whether or not anybody has asked for its name.
    for _name, _home in _HOMES.items():
        if _home.startswith("_base."):
            __getattr__(_name)

sys.meta_path.append(MovedModules())


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
