"""`SyncValCallback`."""

from typing import Any

from ray.tune.experiment import Trial

from ray_syncval._base.errors import SetupError, SyncValError
from ray_syncval._base.warn import printable
from ray_syncval._ray.contract import checked_imports
from ray_syncval._results.configs import closing_remark
from ray_syncval._results.selection import Goal
from ray_syncval._results.sweep import best_report

with checked_imports():
    from ray_syncval._ray.driver.checkpoint_index import best_by_last_score
    from ray_syncval._ray.driver.monitor import GoalCallback, attach
    from ray_syncval._ray.driver.results import read_trials


class SyncValCallback(GoalCallback):
    """Prints the winner at the end of a sweep, with what `compare` says of it.

    The best checkpoint by `metric` is kept whatever the retention settings. A trainer does that by
    itself for the tuned metric, so the callback matters for another metric, or another trainable.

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
        if (monitor := attach()) is None:
            raise SetupError(
                "SyncValCallback belongs in Tuner(run_config=RunConfig(callbacks=...))."
            )
        self._monitor = monitor

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: object
    ) -> None:
        if not self._monitor.runs_trainer:
            self._monitor.warnings.warn(
                f"The trainable {trial.trainable_name!r} is not a SyncValTrainer, so its metrics "
                "were not reduced. If a trial has several ranks, Tune sees only one rank's numbers."
            )

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        if any(trial.has_reported_at_least_once for trial in trials):
            with self._monitor.harmless("print the winner"):
                self._print_winner(trials)

    def _print_winner(self, trials: list[Trial]) -> None:
        goal, tuned, found = self._goal, self._monitor.options, read_trials(trials)
        try:
            score, trial, report = best_report(found, goal)
        except SyncValError as why_none:
            self._monitor.warnings.warn(str(why_none))
            return
        remark = closing_remark(found, goal)
        line = (
            f"Best {goal.metric}: {score:.6g}, from trial {trial.id} at iteration "
            f"{report.metrics.get('training_iteration')}. "
            f"{remark and remark + ' '}Checkpoint: {report.path}"
        )
        print(printable(line))
        last = best_by_last_score(trials, goal)
        if (tuned.metric, tuned.mode) == (goal.metric, goal.mode) and last and last[0] != score:
            print(
                f"Ray's best, {last[0]:.6g}, compares only each trial's last report. "
                "This one compares every report that has a checkpoint."
            )
