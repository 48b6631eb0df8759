"""Looks after a sweep on the driver. A trainer or a `SyncValCallback` attaches one to Tune."""

import inspect
import posixpath
from collections import Counter
from typing import Any

from ray.train.constants import CHECKPOINT_DIR_NAME
from ray.tune import Callback
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import PopulationBasedTraining
from ray.util.debug import log_once

from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._log import logger
from ray_syncval._ray.job import Handover
from ray_syncval._ray.retention import Keeper, books, put_nans_last
from ray_syncval._ray.scaling import placement_of, resource_warnings
from ray_syncval._ray.snapshots import PARTIAL_PREFIX, store_whole_snapshots
from ray_syncval._selection import flatten

_FUTILE_RESUMES = 5


def attach() -> "Watch | None":
    """The watch of the sweep that is calling us, or None if none is.

    Tune gives neither a trainable nor a callback its controller, so it is found on the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == TuneController.__module__:
            controller = frame.f_locals.get("self")
            if isinstance(controller, TuneController):
                callbacks = controller._callbacks._callbacks
                if not any(isinstance(callback, Watch) for callback in callbacks):
                    # Last, so that callbacks can pin a checkpoint before it evicts.
                    controller._callbacks._callbacks = callbacks = [*callbacks, Watch(controller)]
                return next(callback for callback in callbacks if isinstance(callback, Watch))
        frame = frame.f_back
    return None


class Watch(Callback):
    def __init__(self, controller: Any) -> None:
        self._controller = controller
        self.keeper = Keeper(controller)
        self.fs = controller._storage.storage_filesystem
        self.experiment: str = controller.experiment_path
        self._warned: set[str] = set()
        self._placements: list[Any] = []
        self._markers: set[str] = set()
        self._started: set[Trial] = set()
        self._running: set[Trial] = set()
        self._resumes: Counter[tuple[Trial, str]] = Counter()
        self._saved = False
        store_whole_snapshots(controller._checkpoint_manager)
        # Uses up PBT's warning about deletions that cannot happen here.
        log_once("pbt_num_to_keep")

    @property
    def run(self) -> str:
        """Names this run. A restore keeps the name."""
        return str(self._controller._storage._timestamp)

    @property
    def trials(self) -> list[Trial]:
        return list(self._controller.get_trials())

    @property
    def runs_trainer(self) -> bool:
        """Whether the trainable is one of our trainers. Known once a trial has been added."""
        return bool(self._markers)

    def tuned_metrics(self) -> list[str]:
        controller = self._controller
        found = []
        for metric in (
            controller._metric,
            controller.scheduler_alg.metric,
            controller.search_alg.metric,
        ):
            found += metric if isinstance(metric, list) else [metric]
        return [metric for metric in dict.fromkeys(found) if metric not in (None, DEFAULT_METRIC)]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def admit(self, scaling: Any, handover: Handover) -> None:
        """Check a trainer's new trial, before Tune schedules it."""
        if (marker := handover.marker) not in self._markers:
            _storage.write_marker(self.fs, posixpath.join(self.experiment, marker))
            self._markers.add(marker)
        if handover.misplaced:
            self.warn_once(handover.misplaced)
        if (placement := placement_of(scaling)) not in self._placements:
            self._placements.append(placement)
            for warning in resource_warnings(scaling, handover.has_datasets):
                self.warn_once(warning)
        scheduler: Any = self._controller.scheduler_alg
        if isinstance(scheduler, PopulationBasedTraining):
            tuned = {
                **scheduler._hyperparam_mutations,
                **getattr(scheduler, "_hyperparam_bounds", {}),
            }
            if "scaling_config" in tuned or len(self._placements) > 1:
                raise SyncValError(
                    "PBT copies a config to another trial without resizing that trial, so it "
                    "cannot search over `scaling_config`. Use one for the whole population."
                )
            if scheduler._synch and scheduler._time_attr == "time_total_s":
                self.warn_once(
                    "Synchronous PBT can stall on its default time_attr, 'time_total_s'. "
                    "Pass time_attr='training_iteration'."
                )

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.keeper.take_over(trial)
        self.keeper.sweep([trial])
        self._started.add(trial)
        self._running.add(trial)
        if trial.checkpoint and isinstance(self._controller.scheduler_alg, PopulationBasedTraining):
            self._resumes[trial, trial.checkpoint.path] += 1
            if self._resumes[trial, trial.checkpoint.path] == _FUTILE_RESUMES:
                self.warn_once(
                    f"PBT has sent {trial} back to the same checkpoint {_FUTILE_RESUMES} times. "
                    "Asynchronous PBT can do so for ever when scores fall and the leader waits for "
                    "resources. Pass synch=True, or make room for the whole population."
                )

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Any, **info: Any
    ) -> None:
        self.keeper.take_over(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.keeper.saved(trial)
        self._saved = True

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        resting = {trial for trial in self._running if trial.status != Trial.RUNNING}
        if resting:
            self._running -= resting
            self.keeper.sweep(resting)
        if resting or self._saved:
            self._saved = False
            self.keeper.evict()
        self.keeper.delete_evicted()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        # No snapshot here: after Ctrl-C it would store the interrupted trials as finished.
        self.keeper.delete_evicted()
        self.keeper.sweep(self._started)
        for name in self._scratch_files():
            _storage.delete(self.fs, posixpath.join(self.experiment, name))
        for trial in trials:
            put_nans_last(trial)
        if mispaired := [str(trial) for trial in trials if self._is_mispaired(trial)]:
            logger.warning(
                "In %d trial(s), such as %s, the last report and the last checkpoint do not belong "
                "together, so Ray's Result, as from get_best_result, pairs a score with other "
                "weights. ray_syncval.best_result(results) takes both from one report.",
                len(mispaired),
                mispaired[0],
            )

    def _scratch_files(self) -> set[str]:
        """This run's markers, and after a restore also what a killed driver left behind."""
        if not self._controller._resumed:
            return self._markers
        names = _storage.names_in(self.fs, self.experiment)
        return {name for name in names if name.startswith((_storage.MARKER_PREFIX, PARTIAL_PREFIX))}

    def _is_mispaired(self, trial: Trial) -> bool:
        last = trial.run_metadata.last_result
        if trial.checkpoint is None or CHECKPOINT_DIR_NAME not in last:
            return False
        tuned = self.tuned_metrics()
        has_score = not tuned or not flatten(last).keys().isdisjoint(tuned)
        return has_score and not trial.checkpoint.path.endswith(f"/{last[CHECKPOINT_DIR_NAME]}")


def last_saved(trial: Trial) -> tuple[Any, dict[str, Any]] | None:
    """The checkpoint that Tune last took from this trial itself, with its report."""
    manager = books(trial)
    latest = manager.latest_checkpoint_result
    return (latest.checkpoint, latest.metrics) if latest in manager._checkpoint_results else None


def skip_used_indices(trial: Trial, fs: Any) -> None:
    """Keep a restored trial of any other trainable from writing over checkpoints that it has."""
    names = _storage.names_in(fs, str(trial.path))
    used = [int(name[11:]) for name in names if name[:11] == "checkpoint_" and name[11:].isdigit()]
    storage: Any = trial.storage
    storage.current_checkpoint_index = max([storage.current_checkpoint_index, *used])
