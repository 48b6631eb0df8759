"""`SyncValCallback`."""

import posixpath
from typing import Any

import ray.tune
from ray.tune.experiment import Trial

from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._ray.contract import checked_imports
from ray_syncval._record import Record, Records
from ray_syncval._selection import Goal, flatten

with checked_imports():
    from ray_syncval._ray.results import reported_names
    from ray_syncval._ray.watch import attach, last_saved, skip_used_indices


class SyncValCallback(ray.tune.Callback):
    """Keeps the experiment's best checkpoint, whatever the retention settings, and checks trials.

    The best saved report is recorded on storage at once, so `best_result` finds it even if the
    driver is killed. At the end the callback prints the winner.

    Args:
        metric: The reported key to rank by. A nested key is written "outer/inner".
        mode: "min" or "max".
    """

    def __init__(self, metric: str, mode: str) -> None:
        self._goal = Goal(metric, mode)

    def __getstate__(self) -> dict[str, Any]:
        # Tune stores its callbacks with the experiment, so only plain settings may be pickled.
        return {"version": 1, "metric": self._goal.metric, "mode": self._goal.mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._goal = Goal(state["metric"], state["mode"])

    def setup(self, *args: Any, **info: Any) -> None:
        watch = attach()
        if watch is None:
            raise SyncValError(
                "SyncValCallback belongs in Tuner(run_config=RunConfig(callbacks=...))."
            )
        self._watch = watch
        self._records = Records(watch.fs, watch.experiment, watch.run)
        self._best: Record | None = None
        self._best_reported: float | None = None
        self._names: set[str] = set()
        tuned = watch.tuned_metrics()
        if tuned and self._goal.metric not in tuned:
            watch.warn_once(
                f"SyncValCallback keeps the best checkpoint by {self._goal.metric!r}, but Tune "
                f"ranks trials by {tuned[0]!r}, whose best checkpoint may be deleted."
            )
        self._resume()

    def _resume(self) -> None:
        """Take up the record of a restored experiment. It may be ahead of Tune's snapshot."""
        watch, record = self._watch, self._records.read(self._goal)
        if record is None:
            return
        checkpoint = ray.tune.Checkpoint(self._path(record.checkpoint), watch.fs)
        if not _storage.exists(watch.fs, checkpoint.path):
            return
        self._keep(record)
        for trial in watch.trials:
            if trial.relative_logdir == record.trial:
                watch.keeper.adopt(trial, checkpoint, record.metrics)
                skip_used_indices(trial, watch.fs)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        if not self._watch.runs_trainer:
            self._watch.warn_once(
                f"The trainable {trial.trainable_name!r} is not a SyncValTrainer, so its metrics "
                "were not reduced. If a trial has several ranks, Tune sees only one rank's numbers."
            )
        if self._best_reported is None:
            self._names.update(flatten(result))
        if self._goal.beats(score := self._goal.score(result), self._best_reported):
            self._best_reported = score

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        if (saved := last_saved(trial)) is None:
            return
        checkpoint, metrics = saved
        path = posixpath.relpath(checkpoint.path, self._watch.experiment)
        # A loop that uploads by itself may write new weights over the best ones.
        replaced = self._best is not None and self._best.checkpoint == path
        if replaced or self._goal.beats(self._goal.score(metrics), self._best_saved):
            record = Record(self._goal, str(trial.relative_logdir), path, dict(metrics))
            try:
                self._records.write(record)
            except OSError as error:
                # The record on storage still names the earlier best, so that is kept as well.
                if self._best is not None:
                    self._watch.keeper.pinned.setdefault(
                        (self, "recorded"), self._path(self._best.checkpoint)
                    )
                self._watch.warn_once(
                    f"SyncValCallback could not write its record: {error.strerror or error}"
                )
            else:
                self._watch.keeper.pinned.pop((self, "recorded"), None)
            self._keep(record)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        goal, best, score = self._goal, self._best, self._best_saved
        if self._best_reported is not None and goal.beats(self._best_reported, score):
            self._watch.warn_once(goal.unsaved_warning(self._best_reported, score))
        if best is not None and score is not None:
            print(
                f"Best {goal.metric}: {score:.6g}, from trial {best.metrics.get('trial_id')} at "
                f"iteration {best.metrics.get('training_iteration')}. "
                f"Checkpoint: {self._path(best.checkpoint)}"
            )
        elif self._best_reported is None and self._names:
            self._watch.warn_once(
                f"No report had a finite {goal.metric!r}, so there is no best checkpoint. "
                f"The names reported are {reported_names(self._names)}."
            )

    @property
    def _best_saved(self) -> float | None:
        return self._goal.score(self._best.metrics) if self._best else None

    def _keep(self, record: Record) -> None:
        self._best = record
        self._watch.keeper.pinned[self] = self._path(record.checkpoint)

    def _path(self, relative: str) -> str:
        return posixpath.join(self._watch.experiment, relative)
