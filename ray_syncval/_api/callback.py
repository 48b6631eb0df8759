"""`SyncValCallback`."""

import posixpath
from typing import Any

from ray.tune import ExperimentAnalysis
from ray.tune.experiment import Trial

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._ray.contract import checked_imports
from ray_syncval._results.record import Record, Records
from ray_syncval._results.selection import Goal, flatten
from ray_syncval._results.standings import closing_remark
from ray_syncval._results.sweep import Results, reported_names

with checked_imports():
    from ray_syncval._ray.driver.checkpoint_index import last_saved
    from ray_syncval._ray.driver.monitor import GoalCallback, attach
    from ray_syncval._ray.driver.results import ADDED_KEYS, read_results


class SyncValCallback(GoalCallback):
    """Keeps the experiment's best checkpoint, whatever the retention settings, and checks trials.

    The best saved report is recorded on storage at once, so `best_result` finds it even if the
    driver is killed. At the end the callback prints the winner, with what `compare` says of it.

    Args:
        metric: The reported key to rank by. A nested key is written "outer/inner".
        mode: "min" or "max".

    Example:
        >>> run_config = tune.RunConfig(callbacks=[SyncValCallback("val_loss", "min")])
    """

    def __init__(self, metric: str, mode: str) -> None:
        self._goal = Goal(metric, mode)

    def __getstate__(self) -> dict[str, Any]:
        # Tune stores its callbacks with the experiment, so only plain settings may be pickled.
        return {"version": 1, "metric": self._goal.metric, "mode": self._goal.mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._goal = Goal(state["metric"], state["mode"])

    def setup(self, *args: object, **info: object) -> None:
        monitor = attach()
        if monitor is None:
            raise SetupError(
                "SyncValCallback belongs in Tuner(run_config=RunConfig(callbacks=...))."
            )
        self._monitor = monitor
        self._records = Records(monitor.fs, monitor.experiment, monitor.run)
        self._best: Record | None = None
        self._best_reported: float | None = None
        self._names: set[str] = set()
        tuned = monitor.tuned_metrics()
        if tuned and self._goal.metric not in tuned:
            monitor.warnings.once(
                f"SyncValCallback keeps the best checkpoint by {self._goal.metric!r}, but Tune "
                f"ranks trials by {tuned[0]!r}, whose best checkpoint may be deleted."
            )
        self._resume()

    def _resume(self) -> None:
        """Take up the record of a restored experiment. It may be ahead of Tune's snapshot."""
        monitor, record = self._monitor, self._records.read(self._goal)
        if record is None:
            return
        path = self._path(record.checkpoint)
        if not storage.exists(monitor.fs, path):
            return
        self._keep(record, is_stored=True)
        for trial in monitor.trials:
            if trial.relative_logdir == record.trial:
                monitor.adopt(trial, path, record.metrics)

    def on_trial_result(
        self,
        iteration: int,
        trials: list[Trial],
        trial: Trial,
        result: dict[str, Any],
        **info: object,
    ) -> None:
        if not self._monitor.runs_trainer:
            self._monitor.warnings.once(
                f"The trainable {trial.trainable_name!r} is not a SyncValTrainer, so its metrics "
                "were not reduced. If a trial has several ranks, Tune sees only one rank's numbers."
            )
        if self._best_reported is None:
            self._names.update(flatten(result))
        if self._goal.beats(score := self._goal.score(result), self._best_reported):
            self._best_reported = score

    def on_trial_save(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        if (saved := last_saved(trial)) is None or saved.checkpoint is None:
            return
        checkpoint, metrics = saved.checkpoint, saved.metrics
        path = posixpath.relpath(checkpoint.path, self._monitor.experiment)
        # A loop that uploads by itself may write new weights over the best ones.
        replaced = self._best is not None and self._best.checkpoint == path
        if replaced or self._goal.beats(self._goal.score(metrics), self._best_saved):
            record = Record(self._goal, str(trial.relative_logdir), path, dict(metrics))
            try:
                self._records.write(record)
            except Exception as error:  # The storage's own, or a config that does not pickle.
                self._keep(record, is_stored=False)
                cause = getattr(error, "strerror", None) or error
                self._monitor.warnings.once(f"SyncValCallback could not write its record: {cause}")
            else:
                self._keep(record, is_stored=True)

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        goal, best, score = self._goal, self._best, self._best_saved
        if self._best_reported is not None and goal.beats(self._best_reported, score):
            self._monitor.warnings.once(goal.unsaved_warning(self._best_reported, score))
        if best is not None and score is not None:
            remark = closing_remark(lambda: self._results(trials), goal)
            print(
                f"Best {goal.metric}: {score:.6g}, from trial {best.metrics.get('trial_id')} at "
                f"iteration {best.metrics.get('training_iteration')}. "
                f"{remark and remark + ' '}Checkpoint: {self._path(best.checkpoint)}"
            )
            self._contrast_with_rays_best(trials, score)
        elif self._best_reported is None and self._names:
            self._monitor.warnings.once(
                f"No report had a finite {goal.metric!r}, so there is no best checkpoint. "
                f"The names reported are {reported_names(self._names, ADDED_KEYS)}."
            )

    def _results(self, trials: list[Trial]) -> Results:
        path, fs = self._monitor.experiment, self._monitor.fs
        return read_results(ExperimentAnalysis(path, storage_filesystem=fs, trials=trials), None)

    def _contrast_with_rays_best(self, trials: list[Trial], score: float) -> None:
        goal, tuned = self._goal, self._monitor.options
        last = goal.best((goal.score(each.run_metadata.last_result), None) for each in trials)
        if (tuned.metric, tuned.mode) == (goal.metric, goal.mode) and last and last[0] != score:
            print(
                f"Ray's best, {last[0]:.6g}, compares only each trial's last report. "
                "This one compares every report that has a checkpoint."
            )

    @property
    def _best_saved(self) -> float | None:
        return self._goal.score(self._best.metrics) if self._best else None

    def _keep(self, record: Record, *, is_stored: bool) -> None:
        """If the record on storage still names an earlier best, that one stays pinned as well."""
        self._best = record
        for role in ("best", "recorded") if is_stored else ("best",):
            self._monitor.retention.pin((self, role), self._path(record.checkpoint))

    def _path(self, relative: str) -> str:
        return posixpath.join(self._monitor.experiment, relative)
