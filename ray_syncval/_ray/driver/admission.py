"""Checks a trainer's trials on the driver, before Tune starts them."""

from collections import Counter

from ray.tune import PlacementGroupFactory
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler, TrialScheduler

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Warnings
from ray_syncval._ray.messages import TrainerSummary
from ray_syncval._ray.scaling import placement_of, resource_warnings
from ray_syncval._ray.v2_types import ScalingConfig

_FUTILE_RESUMES = 5


class Admission:
    def __init__(self, scheduler: TrialScheduler, warnings: Warnings) -> None:
        self._resizes = (
            isinstance(scheduler, ResourceChangingScheduler)
            and scheduler._resources_allocation_function is not None
        )
        self._pbt = scheduler if isinstance(scheduler, PopulationBasedTraining) else None
        self._warnings = warnings
        self._placements: list[PlacementGroupFactory] = []
        self._resumes: Counter[tuple[Trial, str]] = Counter()

    def check_new(self, scaling: ScalingConfig, summary: TrainerSummary) -> None:
        if self._resizes:
            raise SetupError(
                "ResourceChangingScheduler cannot resize a trial of this trainer, whose resources "
                "come from `scaling_config`. Pass its `base_scheduler` to the Tuner instead. To "
                "compare sizes, put `scaling_config` in `param_space`."
            )
        if summary.misplaced:
            self._warnings.once(summary.misplaced)
        if (placement := placement_of(scaling)) not in self._placements:
            self._placements.append(placement)
            for warning in resource_warnings(scaling, summary.has_datasets):
                self._warnings.once(warning)
        if (pbt := self._pbt) is None:
            return
        tuned = {**pbt._hyperparam_mutations, **getattr(pbt, "_hyperparam_bounds", {})}
        if "scaling_config" in tuned or len(self._placements) > 1:
            raise SetupError(
                "PBT copies a config to another trial without resizing that trial, so it "
                "cannot search over `scaling_config`. Use one for the whole population."
            )

    def check_start(self, trial: Trial) -> None:
        if trial.checkpoint and self._pbt:
            self._resumes[trial, trial.checkpoint.path] += 1
            if self._resumes[trial, trial.checkpoint.path] == _FUTILE_RESUMES:
                self._warnings.once(
                    f"PBT has sent {trial} back to the same checkpoint {_FUTILE_RESUMES} times. "
                    "Asynchronous PBT can do so for ever when scores fall and the leader waits for "
                    "resources. Pass synch=True, or make room for the whole population."
                )
