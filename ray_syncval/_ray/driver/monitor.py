"""Joins the sweep that is calling us, and passes its events on to the parts that look after it."""

import logging
import posixpath
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import ray.air
import ray.tune
from ray.tune import Callback
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.util.debug import log_once

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError, describe
from ray_syncval._base.warn import Warnings, logger
from ray_syncval._ray import contract
from ray_syncval._ray.console import cause_of, print_late_lines
from ray_syncval._ray.contract import callers
from ray_syncval._ray.driver.admission import Admission, SpareCpu
from ray_syncval._ray.driver.checkpoint_index import (
    TuneCheckpointIndex,
    checkpoints_of,
    put_back,
    put_nans_last,
)
from ray_syncval._ray.driver.repairs import PbtBarrier, count_a_death_once, forget_reset
from ray_syncval._ray.driver.snapshots import PARTIAL_PREFIX, store_whole_snapshots
from ray_syncval._ray.messages import ScalingConfig, TrainerSummary, add_to_label, label_of
from ray_syncval._results.caveats import warn_of_caveats
from ray_syncval._results.record import new_run
from ray_syncval._results.retention import CheckpointRetention
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, Goal, flatten

_MOST_CAUSES = 3


def point_to_log(error: BaseException) -> None:
    """Add our advice to Tune's error about a report that lacks its metric."""
    if len(error.args) == 1 and "TUNE_DISABLE_STRICT_METRIC_CHECKING" in str(error):
        error.args = (
            f"{str(error).rstrip()}\n\nEvery report is an iteration, and must have the tuned "
            "metric. For values between validations, such as the training loss at each step, call "
            "ray_syncval.log({...}) in the place of `report`.",
        )


def repeat_causes(trials: Sequence[Trial], *, tune_raises: bool) -> None:
    causes = Counter(filter(None, map(_cause, trials)))
    lines = [f"{n} trial(s) failed. {cause}" for cause, n in causes.most_common(_MOST_CAUSES)]
    if not lines:
        return
    print_late_lines()
    if tune_raises:
        logger.error("\n".join(lines))
    else:
        _BelowTunesLastLine("\n".join(lines)).install()


def _cause(trial: Trial) -> str | None:
    error = trial.get_pickled_error() if trial.status == Trial.ERROR else None
    error = getattr(error, "cause", error)
    if failures := getattr(error, "worker_failures", None):
        return cause_of(failures)
    return cause_of({0: error}) if isinstance(error, SyncValError) else None


class _BelowTunesLastLine(logging.Filter):
    """Tune lists the trials that did not complete only after the callbacks have ended."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        self._logger = logging.getLogger("ray.tune.tune")

    def install(self) -> None:
        if self._logger.isEnabledFor(logging.ERROR):
            self._logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.ERROR:
            self._logger.removeFilter(self)
            record.msg, record.args = f"{record.getMessage()}\n{self._text}", ()
        return True


def warn_of_trials(trials: Sequence[Trial], tuned: Sequence[str]) -> None:
    if mispaired := [str(trial) for trial in trials if _is_mispaired(trial, tuned)]:
        logger.warning(
            "In %d trial(s), such as %s, the last report and the last checkpoint do not belong "
            "together, so Ray's Result, as from get_best_result, pairs a score with other "
            "weights. ray_syncval.best_result(results) takes both from one report.",
            len(mispaired),
            mispaired[0],
        )


def _is_mispaired(trial: Trial, tuned: Sequence[str]) -> bool:
    last = trial.run_metadata.last_result
    if trial.checkpoint is None or CHECKPOINT_DIR_NAME not in last:
        return False
    has_score = not tuned or not flatten(last).keys().isdisjoint(tuned)
    return has_score and not trial.checkpoint.path.endswith(f"/{last[CHECKPOINT_DIR_NAME]}")


def warn_of_lone_run(result: ray.air.Result) -> None:
    history = result.metrics_dataframe
    if result.checkpoint is None or history is None or CHECKPOINT_DIR_NAME not in history:
        return
    if history[CHECKPOINT_DIR_NAME].isna().iloc[-1]:
        logger.warning(
            "The last report had no checkpoint, so `result.metrics` does not describe "
            "`result.checkpoint`, which is older. ray_syncval.best_result(result, metric, mode) "
            "gives a score and a checkpoint from one report."
        )


class RunOptions(NamedTuple):
    """The arguments of `tune.run`, which a Tuner calls too, that its controller is not told."""

    metric: str | None = None
    mode: str | None = None
    raise_on_failed_trial: bool = True


class GoalCallback(Callback):
    """A callback that ranks reports by a goal of its own."""

    _goal: Goal


class SweepMonitor(Callback):
    """A trainer or a `SyncValCallback` attaches one to Tune."""

    def __init__(self, controller: TuneController, options: RunOptions) -> None:
        self._controller = controller
        self.options = options
        assert controller._storage is not None
        self.fs = controller._storage.storage_filesystem
        self._began = str(controller._storage._timestamp)
        self.experiment: str = controller.experiment_path
        self.warnings = Warnings()
        self._index = TuneCheckpointIndex(controller, self.fs)
        self.retention = CheckpointRetention(self._index, self.fs, self._index.limit)
        self._admission = Admission(controller.scheduler_alg, self.warnings)
        self._pbt_barrier = PbtBarrier(controller)
        self._spare_cpu: SpareCpu | None = None
        self._markers: set[str] = set()
        self._started: set[Trial] = set()
        self._running: set[Trial] = set()
        self._saved = False
        store_whole_snapshots(controller._checkpoint_manager, self._as_readers_need_it)
        count_a_death_once(controller)
        # Uses up PBT's warning about deletions that cannot happen here.
        log_once("pbt_num_to_keep")

    @cached_property
    def run(self) -> str:
        """Names this run. A restore keeps the name, which is the time alone if none was stored."""
        if self._controller.resumed and (trials := self.trials):
            return label_of(trials[0].storage).get("run", self._began)
        return new_run(self._began)

    @property
    def trials(self) -> list[Trial]:
        return list(self._controller.get_trials())

    @property
    def runs_trainer(self) -> bool:
        """Whether the trainable is one of our trainers. Known once a trial has been added."""
        return bool(self._markers)

    def tuned_metrics(self) -> list[str]:
        controller = self._controller
        found: list[str | None] = []
        for metric in (
            self.options.metric,
            controller.scheduler_alg.metric,
            controller.search_alg.metric,
        ):
            found += metric if isinstance(metric, list) else [metric]
        return [metric for metric in dict.fromkeys(found) if metric and metric != DEFAULT_METRIC]

    def _ranked_by(self) -> tuple[str, ...]:
        callbacks = self._controller._callbacks._callbacks
        own = [each._goal.metric for each in callbacks if isinstance(each, GoalCallback)]
        return tuple(dict.fromkeys([*self.tuned_metrics(), *own]))

    def admit(self, trial: Trial | None, scaling: ScalingConfig, summary: TrainerSummary) -> None:
        """Check a trainer's new trial, before Tune schedules it."""
        self._admission.check_new(scaling, summary)
        if (marker := summary.marker) not in self._markers:
            storage.write_marker(self.fs, posixpath.join(self.experiment, marker))
            self._markers.add(marker)
        if summary.has_datasets and self._spare_cpu is None:
            actors: Any = self._controller._actor_manager
            self._spare_cpu = SpareCpu(actors._resource_manager, self.warnings)
            actors._resource_manager = self._spare_cpu
        if trial is not None:
            add_to_label(trial, {"ranked_by": self._ranked_by()})

    @contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        """For our clean-up and our remarks, whose failure must not cost the user a result."""
        try:
            yield
        except Exception as error:
            self.warnings.once(f"Could not {what}, which changes no result: {describe(error)}")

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

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        forget_reset(self._controller, trial)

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
        with self.harmless("delete old checkpoints"):
            if resting or self._saved:
                self._saved = False
                self.retention.evict()
            self.retention.delete_evicted()
        if self._spare_cpu is not None:
            self._spare_cpu.pass_on()
        self._pbt_barrier.release_if_stalled()

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        # No snapshot here: after Ctrl-C it would store the interrupted trials as finished.
        with self.harmless("clean up"):
            self.retention.delete_evicted()
            self.retention.delete_orphans(self._started)
            for name in self._scratch_files():
                storage.discard(self.fs, posixpath.join(self.experiment, name))
        ranked_by = self._ranked_by()
        for trial in trials:
            put_nans_last(checkpoints_of(trial), ranked_by)
        # This callback is the last, so these stand beside the winner that another has printed.
        with self.harmless("read the trials' warnings"):
            warn_of_trials(trials, self.tuned_metrics())
            places = [(self.fs, str(trial.path)) for trial in trials if trial.relative_logdir]
            warn_of_caveats(places, metrics=ranked_by)
        if self.runs_trainer:
            with self.harmless("read the trials' errors"):
                self._explain_failures(trials)

    def _explain_failures(self, trials: list[Trial]) -> None:
        if (error := sys.exc_info()[1]) is not None:  # Tune ends its callbacks as it fails.
            point_to_log(error)
        raises = error is not None or self.options.raise_on_failed_trial
        repeat_causes(trials, tune_raises=raises)

    @contextmanager
    def _as_readers_need_it(self) -> Iterator[None]:
        """Prepare the trials, while Tune writes them into its snapshot."""
        trials, ranked_by, options = self.trials, self._ranked_by(), self.options
        for trial in trials:
            add_to_label(trial, {"run": self.run, "metric": options.metric, "mode": options.mode})
            if put_nans_last(checkpoints_of(trial), ranked_by):
                trial.run_metadata.invalidate_cache()
        try:
            yield
            self._index.note_snapshot()
        finally:
            for trial in trials:
                put_back(checkpoints_of(trial))

    def _scratch_files(self) -> set[str]:
        """This run's markers, and after a restore also what a killed driver left behind."""
        if not self._controller.resumed:
            return self._markers
        names = storage.names_in(self.fs, self.experiment)
        return {name for name in names if name.startswith((storage.MARKER_PREFIX, PARTIAL_PREFIX))}


# Tune gives neither a trainable nor a callback its controller, so that is found on the stack.
def attach() -> SweepMonitor | None:
    """The calling sweep's monitor, or None if no sweep is calling."""
    for frame in callers():
        if frame.f_globals.get("__name__") == TuneController.__module__:
            controller = frame.f_locals.get("self")
            if isinstance(controller, TuneController):
                return _monitor_of(controller)
    return None


def trial_being_added() -> Trial | None:
    trial: Trial | None = _variables(contract.TUNE_ADDS_TRIAL.code()).get("trial")
    return trial


def _monitor_of(controller: TuneController) -> SweepMonitor:
    callbacks = controller._callbacks._callbacks
    for callback in callbacks:
        if isinstance(callback, SweepMonitor):
            return callback
    given = _variables(ray.tune.run.__code__)
    options = RunOptions(**{name: given[name] for name in RunOptions._fields if name in given})
    monitor = SweepMonitor(controller, options)
    # Last, so that callbacks can pin a checkpoint before it evicts.
    controller._callbacks._callbacks = [*callbacks, monitor]
    return monitor


def _variables(code: object) -> dict[str, Any]:
    return next((dict(frame.f_locals) for frame in callers() if frame.f_code is code), {})
