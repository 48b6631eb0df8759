"""The plain data that crosses between the driver, a trial's actor and the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import ray
from ray.train import Checkpoint
from ray.tune import PlacementGroupFactory

from ray_syncval._base.limits import Limits

if TYPE_CHECKING:
    from ray.train._internal.storage import StorageContext
    from ray.tune.experiment import Trial

    from ray_syncval._data.share import Origin
    from ray_syncval._distributed.rules import Rule
    from ray_syncval._validation.run import PassOptions

if TYPE_CHECKING:
    from ray.train.v2.api.config import ScalingConfig
    from ray.train.v2.api.result import Result
else:
    from ray.train import Result, ScalingConfig

__all__ = ["Result", "ScalingConfig"]


# Tune hands a trial's storage context to its actor, stores it in the snapshot, and keeps it when a
# restore starts the trial anew. So the label rides on that, as a dict of plain values.
_ATTRIBUTE = "syncval_label"


class Label(TypedDict, total=False):
    version: int
    run: str  # Names the directory of the run's records.
    metric: str | None  # The Tuner's own.
    mode: str | None
    ranked_by: tuple[str, ...]  # The metrics of the Tuner, scheduler, searcher and callbacks.
    warm: bool  # Whether the trial may take the workers of the one before it.


def label_of(where: StorageContext | None) -> Label:
    """Empty for a sweep that stored none."""
    return getattr(where, _ATTRIBUTE, Label())


def add_to_label(trial: Trial, fields: Label) -> None:
    known = label_of(trial.storage)
    if (label := {**known, **fields, "version": 1}) != known:
        setattr(trial.storage, _ATTRIBUTE, label)
        trial.invalidate_json_state()


# In a result's metrics, a last report that had no checkpoint. Nothing tells which weights it is of.
LAST_REPORT = "last_report"
# A checkpoint, and what the loop reported with it.
Reported = tuple[Checkpoint, dict[str, Any]]
# How a stopped loop has ended: cleanly; not yet, as it had run ahead of the stop; or badly.
LoopEnd = Literal["unwound", "ahead", "unfit"]


@dataclass(frozen=True)
class Validation:
    """The pass that the trainer runs at each report."""

    data: Any
    metrics: Any
    options: PassOptions

    @property
    def sets(self) -> list[Any]:
        return list(self.data.values()) if isinstance(self.data, Mapping) else [self.data]


@dataclass(frozen=True)
class TrialFacts:
    name: str
    id: str
    experiment: str
    directory: str
    resources: PlacementGroupFactory


@dataclass(frozen=True)
class WorkerSettings:
    rules: Mapping[str, Rule]
    limits: Limits
    validation: Validation | None = None
    shards: Mapping[str, Origin] = field(default_factory=dict)
    # The file that the driver wrote to storage, and that every worker must see.
    storage_marker: str = ""
    # Tells this `fit()` from others under the same name.
    run: str = "trial"
    ignored_warnings: frozenset[str] = frozenset()
    tuned_metrics: tuple[str, ...] = ()
    keep_rows: bool = True
    resample: bool = False
    resample_by: Callable[..., Any] | None = None
    exact_validation: bool = True
    data_parallel: Callable[[dict[str, Any]], Any] | None = None
    # None for a lone `fit()`.
    trial: TrialFacts | None = None
    reported: tuple[Reported, ...] = ()  # The trial's checkpoints from before these workers.
    latest: Checkpoint | None = None  # The one that they resume from.


@dataclass
class TrialLoop:
    """A trial's loop, with its checkpoints so far. Each start of the workers sends it anew."""

    loop: Any  # An ObjectRef.
    reported: list[Reported]
    latest: Checkpoint | None

    def get(self) -> Any:
        loop = ray.get(self.loop)
        settings = replace(loop.settings, reported=tuple(self.reported), latest=self.latest)
        return replace(loop, settings=settings)


@dataclass(frozen=True)
class TrainerSummary:
    """What Tune copies about. The trainer itself may be large, and is in the object store."""

    trainer: Any  # An ObjectRef to the trainer and the driver's DataContext.
    scaling: ScalingConfig
    marker: str
    misplaced: str | None  # A warning about settings that belong on the Tuner.
    has_datasets: bool
    takes_config: bool
    worker_runtime_env: Any
    modules: tuple[str, ...]  # Those of our classes that the trainer derives from.
