"""`best_result`."""

import os

import ray.air
from pyarrow.fs import FileSystem
from ray.tune import ExperimentAnalysis, ResultGrid

from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._log import logger
from ray_syncval._ray.contract import checked_imports
from ray_syncval._selection import Goal, finite, flatten

with checked_imports():
    from ray_syncval._ray.results import Results, as_result, read_results, reported_names

_WHEN = ("timestamp", "training_iteration")


def best_result(
    results: ResultGrid | ExperimentAnalysis | ray.air.Result | str | os.PathLike[str],
    metric: str | None = None,
    mode: str | None = None,
    *,
    storage_filesystem: FileSystem | None = None,
) -> ray.air.Result:
    """The best saved report of any trial, with its own metrics, config and checkpoint.

    Ray's `get_best_result` gives a trial's last report. This gives the best one whose checkpoint
    is on storage, and warns if a better score has none. A score that is not finite never wins.

    Args:
        results: What `Tuner.fit`, `tune.run` or `trainer.fit` returned, or the path or URI of an
            experiment, which may have been moved.
        metric: The key to rank by. The default is the tuned one, or else `SyncValCallback`'s.
        mode: "min" or "max". It has a default only for those metrics.
        storage_filesystem: The filesystem that a path is on, if the run had a custom one.

    Raises:
        SyncValError: If no report has both a finite score and a checkpoint.
    """
    found = read_results(results, storage_filesystem)
    goal = _goal(found, metric, mode)
    candidates = [
        (score, (trial, checkpoint, metrics))
        for trial in found.trials
        for checkpoint, metrics in trial.saved
        if (score := goal.score(metrics)) is not None
    ]
    scores = [
        finite(value)
        for trial in found.trials
        if trial.history is not None and goal.metric in trial.history
        for value in trial.history[goal.metric].tolist()
    ]
    top = goal.best((score, None) for score in [*scores, *(score for score, _ in candidates)])
    # The sort is stable, and a tie goes to the earlier report.
    candidates.sort(key=lambda each: [each[1][2].get(key, 0) for key in _WHEN])
    candidates.sort(key=lambda each: each[0], reverse=goal.mode == "max")
    for score, (trial, checkpoint, metrics) in candidates:
        if _storage.exists(checkpoint.filesystem, checkpoint.path):
            if top is not None and goal.beats(top[0], score):
                logger.warning(goal.unsaved_warning(top[0], score))
            best: ray.air.Result = as_result(found.fs, trial, checkpoint, metrics)
            return best
    if top is not None:
        raise SyncValError(goal.unsaved_warning(top[0], None))
    raise _no_score(found, goal)


def _goal(found: Results, metric: str | None, mode: str | None) -> Goal:
    known = [(found.metric, found.mode)] if found.metric else []
    recorded = [(record.goal.metric, record.goal.mode) for record in found.records]
    if metric is None:
        options = {name for name, _ in known or recorded}
        if len(options) != 1:
            raise SyncValError(
                "Say what is best, as in best_result(results, 'val_loss', 'min'). "
                f"The names reported are {reported_names(_names(found))}."
            )
        (metric,) = options
    if mode is None:
        # Another metric's direction says nothing about this one's.
        mode = next((way for name, way in known + recorded if name == metric and way), None)
    if mode is None:
        if metric not in _names(found):
            raise _no_score(found, Goal(metric, "min"))
        raise SyncValError(
            f"Say whether the best {metric!r} is the lowest: pass mode='min' or 'max'."
        )
    return Goal(metric, mode)


def _names(found: Results) -> set[str]:
    names: set[str] = set()
    for trial in found.trials:
        names.update(() if trial.history is None else map(str, trial.history.columns))
        for _, metrics in trial.saved:
            names.update(flatten(metrics))
    return names


def _no_score(found: Results, goal: Goal) -> SyncValError:
    names = _names(found)
    if goal.metric in names:
        return SyncValError(f"No report has a finite number for {goal.metric!r}, so none is best.")
    if not names:
        return SyncValError("No trial has reported anything. Look at the trials' errors.")
    return SyncValError(
        f"No report has {goal.metric!r}. The names reported are {reported_names(names)}."
    )
