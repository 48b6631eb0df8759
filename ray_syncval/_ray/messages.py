"""The plain data that crosses between the driver, a trial's actor and the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ray.tune import PlacementGroupFactory

from ray_syncval._base.limits import Limits
from ray_syncval._ray.v2_types import ScalingConfig

if TYPE_CHECKING:  # A trial's actor reads its summary before it has imported torch.
    from ray_syncval._reduction.rules import Rule
    from ray_syncval._sharding.sources import Origin
    from ray_syncval._validation.options import PassOptions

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
    data_parallel: Callable[[dict[str, Any]], Any] | None = None
    # The rows of each Ray Dataset, where Ray knows them without reading it.
    dataset_rows: Mapping[str, int] = field(default_factory=dict)
    # None for a lone `fit()`.
    trial: TrialFacts | None = None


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
