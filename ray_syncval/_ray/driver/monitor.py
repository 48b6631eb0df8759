"""Joins the sweep that is calling us, and passes its events on to the parts that look after it."""

import posixpath
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import ray.tune
from ray import cloudpickle
from ray.tune import Callback
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import PopulationBasedTraining
from ray.util.debug import log_once

from ray_syncval._base import storage
from ray_syncval._base.errors import describe
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.console import point_to_log, repeat_causes
from ray_syncval._ray.contract import callers, calling
from ray_syncval._ray.driver import repairs
from ray_syncval._ray.driver.admission import Admission, Handover, SpareCpu
from ray_syncval._ray.driver.checkpoint_index import (
    TuneCheckpointIndex,
    checkpoints_of,
    last_saved,
    put_back,
    put_nans_last,
)
from ray_syncval._ray.driver.schedulers import PbtRounds, restore_scheduler, store_scheduler
from ray_syncval._ray.driver.snapshots import PARTIAL_PREFIX, store_whole_snapshots
from ray_syncval._ray.driver.trackers import Tracker, is_tracker
from ray_syncval._ray.messages import (
    LAST_REPORT,
    ScalingConfig,
    TrainerSummary,
    add_to_label,
    label_of,
)
from ray_syncval._ray.trial.trainable import RETURN_VALUE_FILE
from ray_syncval._results.caveats import warn_of_caveats
from ray_syncval._results.record import Records, new_run
from ray_syncval._results.retention import BestCheckpoint, CheckpointRetention
from ray_syncval._results.selection import Goal


class RunOptions(NamedTuple):
    """The arguments of `tune.run`, which a Tuner calls too, that its controller is not told."""

    metric: str | None = None
    mode: str | None = None
    raise_on_failed_trial: bool = True
    reuse_actors: bool = False
    experiments: Sequence[object] = ()


class GoalCallback(Callback):
    """A callback that ranks reports by a goal of its own."""

    _goal: Goal


class SweepMonitor(Callback):
    """A trainer or a `SyncValCallback` attaches one to Tune."""

    def __init__(self, controller: TuneController, options: RunOptions) -> None:
        self._controller = controller
        self.options = options
        where = controller._checkpoint_manager._storage
        assert where is not None
        self._fs = where.storage_filesystem
        self._experiment: str = where.experiment_fs_path
        self._began = str(where._timestamp)
        self.warnings = Warnings()
        self._index = TuneCheckpointIndex(controller, self._fs, self._experiment)
        self._retention = CheckpointRetention(self._index, self._fs, self._index.limit)
        self._bests: list[BestCheckpoint] = []
        scheduler = controller.scheduler_alg
        is_pbt = isinstance(scheduler, PopulationBasedTraining)
        self._pbt = PbtRounds(controller, scheduler) if is_pbt else None
        self._admission = Admission(scheduler, self.warnings)
        self._spare_cpu: SpareCpu | None = None
        self._handover: Handover | None = None
        self._markers: set[str] = set()
        self._started: set[Trial] = set()
        self._running: set[Trial] = set()
        self._settled: set[Trial] = set()
        self._has_begun = self._has_saved = False
        self._undo = ExitStack()
        store_whole_snapshots(controller._checkpoint_manager, self._as_readers_need_it)
        repairs.count_a_death_once(controller)
        self._undo.enter_context(repairs.keeping_logged_rows(controller))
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

    def _tuned(self) -> Iterator[tuple[str, str | None]]:
        """The metric and the mode of the Tuner, its scheduler and its searcher."""
        scheduler, search = self._controller.scheduler_alg, self._controller.search_alg
        for metric, mode in (
            (self.options.metric, self.options.mode),
            (scheduler.metric, getattr(scheduler, "_mode", None)),
            (search.metric, getattr(getattr(search, "searcher", None), "mode", None)),
        ):
            metrics = metric if isinstance(metric, list) else [metric]
            modes = mode if isinstance(mode, list) else [mode] * len(metrics)
            pairs = zip(metrics, modes, strict=False)
            yield from ((name, way) for name, way in pairs if name and name != DEFAULT_METRIC)

    def _callbacks_goals(self) -> list[Goal]:
        callbacks = self._controller._callbacks._callbacks
        return [each._goal for each in callbacks if isinstance(each, GoalCallback)]

    @cached_property
    def ranked_by(self) -> tuple[str, ...]:
        own = (goal.metric for goal in self._callbacks_goals())
        return tuple(dict.fromkeys([*(metric for metric, _ in self._tuned()), *own]))

    def admit(self, trial: Trial | None, scaling: ScalingConfig, summary: TrainerSummary) -> None:
        """Check a trainer's new trial, before Tune schedules it."""
        self._admission.check_new(scaling, summary)
        if (marker := summary.marker) not in self._markers:
            storage.write_marker(self._fs, posixpath.join(self._experiment, marker))
            self._markers.add(marker)
            self._wrap_trackers(summary)
            scheduler = self._controller.scheduler_alg
            if trial and Handover.suits(scheduler, trial, len(self.options.experiments)):
                self._handover = Handover(self._controller, is_asked_for=self.options.reuse_actors)
        if summary.has_datasets and self._spare_cpu is None:
            actors: Any = self._controller._actor_manager
            self._spare_cpu = SpareCpu(actors._resource_manager, self.warnings)
            actors._resource_manager = self._spare_cpu
        if trial is not None:
            add_to_label(trial, {"ranked_by": self.ranked_by, "warm": self.options.reuse_actors})

    def _wrap_trackers(self, summary: TrainerSummary) -> None:
        tunes = self._controller._callbacks
        if any(map(is_tracker, tunes._callbacks)):
            trainer, _ = ray.get(summary.trainer)
            config, timeout = trainer.train_loop_config or {}, trainer._settings.limits.timeout
            tunes._callbacks = [
                Tracker(each, config, self.warnings, timeout) if is_tracker(each) else each
                for each in tunes._callbacks
            ]

    @contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        """For our clean-up and our extras, whose failure must not cost the user a result."""
        try:
            yield
        except Exception as error:
            self.warnings.warn(f"Could not {what}. The sweep goes on. {describe(error)}")

    def _begin(self) -> None:
        """What must wait until a restore has added all trials, since the first attaches us."""
        if self._has_begun:
            return
        self._has_begun = True
        goals = {Goal(name, way): False for name, way in self._tuned() if way in ("min", "max")}
        goals |= dict.fromkeys(self._callbacks_goals(), True)
        records = Records(self._fs, self._experiment, self.run)
        self._bests = [
            BestCheckpoint(goal, by_callback, records, self._retention, self.warnings)
            for goal, by_callback in goals.items()
        ]
        if not self._controller.resumed:
            return
        with self.harmless("restore the scheduler's state"):
            restore_scheduler(self._controller)
        recorded = [record for best in self._bests if (record := best.resume())]
        for trial in self.trials:
            if trial.last_result.get("done") or trial.status == Trial.ERROR:
                self._started.add(trial)  # A killed driver may have left what it had evicted.
            for record in recorded:  # It may be ahead of Tune's snapshot.
                if trial.relative_logdir == record.trial:
                    self._index.adopt(trial, records.path_of(record), record.metrics)
            for each in checkpoints_of(trial):  # A sweep of an earlier release may have no record.
                if each.checkpoint:
                    self._note_saved(trial, each.checkpoint.path, each.metrics)

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: object) -> None:
        self._begin()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        self._index.take_over(trial)
        self._retention.track(trial)
        self._retention.delete_orphans([trial])
        self._started.add(trial)
        self._running.add(trial)
        # Tune itself tells a trainable only of the checkpoint that it resumes from.
        note = getattr(trial.temporary_state.ray_actor, "note_reported", None)
        if note and (reported := self._index.reported_by(trial)):
            note.remote(reported)
        if self._pbt:
            self._pbt.note_start(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: object, **info: object
    ) -> None:
        if self._pbt:
            self._pbt.queue_behind_donor(trial)

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        repairs.forget_reset(self._controller, trial)
        if self._pbt:
            self._pbt.note_retry(trial)

    def on_trial_save(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        self._index.drop_duplicates(trial)
        if (saved := last_saved(trial)) and saved.checkpoint:
            self._note_saved(trial, saved.checkpoint.path, saved.metrics)

    def _note_saved(self, trial: Trial, path: str, metrics: dict[str, Any]) -> None:
        self._has_saved = True
        self._retention.track(trial)
        for best in self._bests:
            best.offer(str(trial.relative_logdir), path, metrics)

    def _take_last_checkpoint(self, trial: Trial) -> None:
        """Tune drops that of a report at which PBT, a time budget or Ctrl-C stops the trial."""
        with self.harmless("look for a trial's last checkpoint"):
            if path := self._index.dropped_checkpoint(trial):
                metrics = dict(trial.last_result)
                self._index.adopt(trial, path, metrics)
                self._note_saved(trial, path, metrics)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: object) -> None:
        resting = {trial for trial in self._running if trial.status != Trial.RUNNING}
        if resting:
            self._running -= resting
            for trial in resting:
                self._take_last_checkpoint(trial)
            self._retention.delete_orphans(resting)
        with self.harmless("delete old checkpoints"):
            if resting or self._has_saved:
                self._has_saved = False
                self._retention.evict()
            self._retention.delete_evicted()
        if self._handover is not None:
            self._handover.end_unwanted(resting)
        if self._spare_cpu is not None:
            self._spare_cpu.pass_on()
        if self._pbt:
            self._pbt.release_if_stalled()

    def _settle(self, trial: Trial) -> None:
        """Give a trial that runs no more the form in which the user reads it."""
        if trial not in self._settled:
            self._settled.add(trial)
            self._take_last_checkpoint(trial)
            with self.harmless("pair a trial's result with its checkpoint"):
                self._index.pair_result_with_checkpoint(trial)

    @contextmanager
    def _as_readers_need_it(self) -> Iterator[None]:
        """Prepare the trials, while Tune writes them into its snapshot."""
        self._begin()
        with self.harmless("store the scheduler's state"):
            store_scheduler(self._controller)
        trials, options = self.trials, self.options
        for trial in trials:
            add_to_label(trial, {"run": self.run, "metric": options.metric, "mode": options.mode})
            if trial.is_finished():
                self._settle(trial)
            if put_nans_last(checkpoints_of(trial), self.ranked_by):
                trial.run_metadata.invalidate_cache()
        try:
            yield
            self._index.note_snapshot()
        finally:
            for trial in trials:
                put_back(checkpoints_of(trial))

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        # No snapshot here: after Ctrl-C it would store the interrupted trials as finished.
        self._undo.close()
        for trial in trials:
            self._settle(trial)
            put_nans_last(checkpoints_of(trial), self.ranked_by)
        with self.harmless("clean up"):
            self._retention.delete_evicted()
            self._retention.delete_orphans(self._started)
            for name in self._scratch_files():
                storage.discard(self._fs, posixpath.join(self._experiment, name))
        stored = [trial for trial in trials if trial.relative_logdir]
        # This callback is the last, so these stand beside the winner that another has printed.
        with self.harmless("read the trials' warnings"):
            places = [(self._fs, str(trial.path)) for trial in stored]
            warn_of_caveats(places, metrics=self.ranked_by)
            self._warn_if_winner_is_unsaved(trials)
        if self.runs_trainer:
            for trial in stored:
                with self.harmless("read what a loop returned"):
                    self._add_return_value(trial)
            with self.harmless("read the trials' errors"):
                self._explain_failures(trials)

    def _warn_if_winner_is_unsaved(self, trials: list[Trial]) -> None:
        metric, mode = self.options.metric, self.options.mode
        if not (metric and mode):
            return
        goal = Goal(metric, mode)
        best = goal.best((goal.score(t.last_result.get(LAST_REPORT, {})), t) for t in trials)
        saved = goal.best((goal.score(t.last_result), t) for t in trials)
        if best and goal.beats(best[0], saved[0] if saved else None):
            self.warnings.warn(
                f"The last {metric!r} of {best[1]}, {best[0]:.6g}, has no checkpoint, so "
                "`get_best_result` gives a saved report with a worse score or none. Save with the "
                "last report too."
            )

    def _add_return_value(self, trial: Trial) -> None:
        """Only now, since it may be large, or nothing that Tune's snapshot and logs can hold."""
        if storage.exists(self._fs, path := posixpath.join(str(trial.path), RETURN_VALUE_FILE)):
            value = cloudpickle.loads(storage.read(self._fs, path))
            result = {"config": trial.config, "return_value": value, **trial.last_result}
            trial.run_metadata.last_result = result

    def _explain_failures(self, trials: list[Trial]) -> None:
        if (error := sys.exc_info()[1]) is not None:  # Tune ends its callbacks as it fails.
            point_to_log(error)
        errors = [trial.get_pickled_error() for trial in trials if trial.status == Trial.ERROR]
        repeat_causes(errors, tune_raises=error is not None or self.options.raise_on_failed_trial)

    def _scratch_files(self) -> set[str]:
        """This run's markers, and after a restore also what a killed driver left behind."""
        if not self._controller.resumed:
            return self._markers
        names = storage.names_in(self._fs, self._experiment)
        return {name for name in names if name.startswith((storage.MARKER_PREFIX, PARTIAL_PREFIX))}


# Tune gives neither a trainable nor a callback its controller, so that is found on the stack.
def attach() -> SweepMonitor | None:
    """The calling sweep's monitor, or None if no sweep is calling."""
    if (controller := calling(TuneController)) is None:
        return None
    callbacks = controller._callbacks._callbacks
    for callback in callbacks:
        if isinstance(callback, SweepMonitor):
            return callback
    given = next((each.f_locals for each in callers() if each.f_code is ray.tune.run.__code__), {})
    options = RunOptions(**{name: given[name] for name in RunOptions._fields if name in given})
    monitor = SweepMonitor(controller, options)
    # Last, so that the user's callbacks see a checkpoint before it is evicted.
    controller._callbacks._callbacks = [*callbacks, monitor]
    return monitor


def trial_being_added() -> Trial | None:
    return calling(Trial)
