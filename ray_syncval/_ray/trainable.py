"""A trainer as a Tune trainable. Each step of the trial is one report of its workers."""

import posixpath
from typing import Any

import ray
import ray.tune
from ray.data import DataContext
from ray.train._internal.session import _TrainingResult
from ray.train.constants import CHECKPOINT_DIR_NAME
from ray.tune.result import RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.trainable import FunctionTrainable

from ray_syncval._errors import SyncValError
from ray_syncval._ray import watch
from ray_syncval._ray.job import Handover, TrialFacts
from ray_syncval._ray.params import loop_config
from ray_syncval._ray.scaling import holds, placement_of, trial_scaling
from ray_syncval._ray.trial_group import Bench, Lease
from ray_syncval._ray.trial_run import TrialRun


class SyncValTrial(FunctionTrainable):
    """Tune wraps a callable in a class with its `__mixins__` as bases. This one takes that over.

    Tune's own wrapper would run the callable in a thread, which has two seconds to end before an
    actor is reused. Here the workers move only during `step`, so they never run ahead of Tune.
    """

    handover: Handover

    def __init_subclass__(cls) -> None:
        # The wrapper's methods refer to the whole trainer, which would be pickled with each.
        for name in ("_trainable_func", "default_resource_request"):
            if name in vars(cls):
                delattr(cls, name)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """Tune calls this on the driver for each new trial, so mistakes surface at once."""
        scaling = trial_scaling(cls.handover.scaling, config)
        if loop_config(None, config) and not cls.handover.takes_config:
            raise SyncValError(
                "`param_space` would never reach the training function, since Ray passes a config "
                "only to a function with one required argument: write `def train_loop(config)`."
            )
        if (sweep := watch.attach()) is not None:
            sweep.admit(scaling, cls.handover)
        return placement_of(scaling, cls.handover.has_datasets)

    def setup(self, config: dict[str, Any]) -> None:
        self._bench = Bench()
        self._run: TrialRun | None = None
        self._resume_from: Any = None

    def step(self) -> dict[str, Any]:
        self._run = self._run or self._start_run()
        report = self._run.next_report()
        if report is None:
            return {RESULT_DUPLICATE: True, SHOULD_CHECKPOINT: False}
        metrics, stored = report
        metrics = {**metrics, CHECKPOINT_DIR_NAME: None}
        metrics.pop(SHOULD_CHECKPOINT, None)
        checkpoint = None
        if stored is not None:
            checkpoint = ray.tune.Checkpoint(stored.path, stored.filesystem)
            metrics[CHECKPOINT_DIR_NAME] = posixpath.relpath(stored.path, self._place.trial_fs_path)
            metrics[SHOULD_CHECKPOINT] = True
        self._last_training_result = _TrainingResult(checkpoint, metrics)
        return metrics

    def load_checkpoint(self, checkpoint_result: Any) -> None:
        self._resume_from = checkpoint_result.checkpoint

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._end_run()
        self._last_result = self._last_training_result = None
        return True

    def cleanup(self) -> None:
        self._end_run()
        self._bench.clear()
        self._place.persist_artifacts(force=True)

    @property
    def _place(self) -> Any:
        return self._storage

    def _end_run(self) -> None:
        run, self._run, self._resume_from = self._run, None, None
        if run is not None:
            run.close()

    def _start_run(self) -> TrialRun:
        scaling = trial_scaling(self.handover.scaling, self.config)
        placement: Any = self.trial_resources
        if not holds(placement, scaling):
            raise SyncValError(
                f"This trial was given {placement.bundles}, but its config now asks for "
                f"{placement_of(scaling).bundles}. A scheduler cannot resize a trial: use one "
                "`scaling_config` for the whole population."
            )
        trainer, data_context = ray.get(self.handover.trainer)
        DataContext._set_current(data_context)
        place = self._place
        facts = TrialFacts(
            self.trial_name,
            self.trial_id,
            place.experiment_dir_name,
            place.trial_working_directory,
            placement,
        )
        trainer._become_trial(self.config, scaling, facts, place, self.handover.marker)
        lease = Lease(self._bench, trainer._workers_can_stay_warm())
        return TrialRun(trainer, lease, self._resume_from)
