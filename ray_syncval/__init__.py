"""Exact validation metrics across ranks, for Ray Train and Ray Tune."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_syncval._base.migrations import MovedModules

if TYPE_CHECKING:
    from ray_syncval._api.best import best_result as best_result
    from ray_syncval._api.callback import SyncValCallback as SyncValCallback
    from ray_syncval._api.checkpoints import load_checkpoint as load_checkpoint
    from ray_syncval._api.checkpoints import save_checkpoint as save_checkpoint
    from ray_syncval._api.compare import compare as compare
    from ray_syncval._api.evaluate import evaluate as evaluate
    from ray_syncval._api.scoring import log as log
    from ray_syncval._api.scoring import reduce_metrics as reduce_metrics
    from ray_syncval._api.scoring import validate as validate
    from ray_syncval._api.trainer import SyncValTrainer as SyncValTrainer
    from ray_syncval._base.errors import LimitError as LimitError
    from ray_syncval._base.errors import RankError as RankError
    from ray_syncval._base.errors import RankTimeoutError as RankTimeoutError
    from ray_syncval._base.errors import SetupError as SetupError
    from ray_syncval._base.errors import SyncValError as SyncValError
    from ray_syncval._distributed.rules import WeightedBy as WeightedBy
    from ray_syncval._metrics.collect import Collect as Collect
    from ray_syncval._metrics.collect import Whole as Whole
    from ray_syncval._metrics.groups import ByGroup as ByGroup
    from ray_syncval._metrics.means import Mean as Mean
    from ray_syncval._metrics.means import Sum as Sum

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
}
# Not for users to name, but Tune pickles these errors.
_HIDDEN = {"CheckpointNotStored": "_ray.worker.uploads", "MissingExtra": "_base.libraries"}

if not TYPE_CHECKING:  # A visible module __getattr__ would hide users' typos from type checkers.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if (home := _HOMES.get(name) or _HIDDEN.get(name)) is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{home}"), name)
        # A pickle names a class by its module, so a public one lets the class move. No stored file
        # holds a trainer, whose own module tells a trial what to import.
        if isinstance(value, type) and name != "SyncValTrainer":
            value.__module__ = __name__
        globals()[name] = value
        return value

    # An error is raised and pickled whether or not anybody has asked for its name.
    for _name, _home in (_HOMES | _HIDDEN).items():
        if _home.startswith("_base."):
            __getattr__(_name)

sys.meta_path.append(MovedModules())


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
