"""Passes the events of a sweep on to the parts that look after it."""

import posixpath
from typing import Any

from ray.tune import Callback
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.util.debug import log_once

from ray_syncval._base import storage
from ray_syncval._base.log import Warnings
from ray_syncval._ray.driver.admission import Admission
from ray_syncval._ray.driver.checkpoint_index import TuneCheckpointIndex, put_nans_last
from ray_syncval._ray.driver.pairing import warn_of_trials
from ray_syncval._ray.driver.snapshots import PARTIAL_PREFIX, store_whole_snapshots
from ray_syncval._ray.messages import TrainerSummary
from ray_syncval._ray.v2_types import ScalingConfig
from ray_syncval._results.caveats import warn_of_caveats
from ray_syncval._results.retention import CheckpointRetention


class SweepMonitor(Callback):
    """A trainer or a `SyncValCallback` attaches one to Tune."""

    def __init__(self, controller: TuneController) -> None:
        self._controller = controller
        assert controller._storage is not None
        self.fs = controller._storage.storage_filesystem
        # Names this run. A restore keeps the name.
        self.run = str(controller._storage._timestamp)
        self.experiment: str = controller.experiment_path
        self.warnings = Warnings()
        self._index = TuneCheckpointIndex(controller, self.fs)
        self.retention = CheckpointRetention(self._index, self.fs, self._index.limit)
        self._admission = Admission(controller.scheduler_alg, self.warnings)
        self._markers: set[str] = set()
        self._started: set[Trial] = set()
        self._running: set[Trial] = set()
        self._saved = False
        store_whole_snapshots(controller._checkpoint_manager)
        # Uses up PBT's warning about deletions that cannot happen here.
        log_once("pbt_num_to_keep")

    @property
    def trials(self) -> list[Trial]:
        return list(self._controller.get_trials())

    @property
    def runs_trainer(self) -> bool:
        """Whether the trainable is one of our trainers. Known once a trial has been added."""
        return bool(self._markers)

    def tuned_metrics(self) -> list[str]:
        controller = self._controller
        found: list[Any] = []
        for metric in (
            controller._metric,
            controller.scheduler_alg.metric,
            controller.search_alg.metric,
        ):
            found += metric if isinstance(metric, list) else [metric]
        return [metric for metric in dict.fromkeys(found) if metric not in (None, DEFAULT_METRIC)]

    def admit(self, scaling: ScalingConfig, summary: TrainerSummary) -> None:
        """Check a trainer's new trial, before Tune schedules it."""
        if (marker := summary.marker) not in self._markers:
            storage.write_marker(self.fs, posixpath.join(self.experiment, marker))
            self._markers.add(marker)
        self._admission.check_new(scaling, summary)

    def adopt(self, trial: Trial, path: str, metrics: dict[str, Any]) -> None:
        """Tell a restored trial of a checkpoint that is newer than Tune's snapshot."""
        self._index.adopt(trial, path, metrics)
        self.retention.track(trial)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        self._index.take_over(trial)
        self.retention.track(trial)
        self.retention.delete_orphans([trial])
        self._started.add(trial)
        self._running.add(trial)
        self._admission.check_start(trial)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: object, **info: object
    ) -> None:
        self._index.take_over(trial)
        self.retention.track(trial)

    def on_trial_save(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        self._index.drop_duplicates(trial)
        self._saved = True

    def on_step_end(self, iteration: int, trials: list[Trial], **info: object) -> None:
        resting = {trial for trial in self._running if trial.status != Trial.RUNNING}
        if resting:
            self._running -= resting
            self.retention.delete_orphans(resting)
        if resting or self._saved:
            self._saved = False
            self.retention.evict()
        self.retention.delete_evicted()

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        # No snapshot here: after Ctrl-C it would store the interrupted trials as finished.
        self.retention.delete_evicted()
        self.retention.delete_orphans(self._started)
        for name in self._scratch_files():
            storage.delete(self.fs, posixpath.join(self.experiment, name))
        for trial in trials:
            put_nans_last(trial)
        warn_of_trials(trials, self.tuned_metrics())
        # This callback is the last, so these stand beside the winner that another has printed.
        warn_of_caveats((self.fs, str(trial.path)) for trial in trials if trial.relative_logdir)

    def _scratch_files(self) -> set[str]:
        """This run's markers, and after a restore also what a killed driver left behind."""
        if not self._controller.resumed:
            return self._markers
        names = storage.names_in(self.fs, self.experiment)
        return {name for name in names if name.startswith((storage.MARKER_PREFIX, PARTIAL_PREFIX))}
