"""The best saved report of a sweep."""

from typing import NamedTuple

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError
from ray_syncval._base.log import logger
from ray_syncval._results.selection import Goal, finite
from ray_syncval._results.stored import Results, SavedReport, TrialResults, reported_names

_WHEN = ("timestamp", "training_iteration")


class Candidate(NamedTuple):
    score: float
    trial: TrialResults
    report: SavedReport


def best_report(found: Results, goal: Goal) -> Candidate:
    """The best report whose checkpoint is on storage. It warns if a better score has none."""
    candidates = [
        Candidate(score, trial, report)
        for trial in found.trials
        for report in trial.saved
        if (score := goal.score(report.metrics)) is not None
    ]
    scores = [
        finite(value)
        for trial in found.trials
        if trial.history is not None and goal.metric in trial.history
        for value in trial.history[goal.metric].tolist()
    ]
    top = goal.best((score, None) for score in [*scores, *(each.score for each in candidates)])
    # The sort is stable, and a tie goes to the earlier report.
    candidates.sort(key=lambda each: [each.report.metrics.get(key, 0) for key in _WHEN])
    candidates.sort(key=lambda each: each.score, reverse=goal.mode == "max")
    for each in candidates:
        if storage.exists(each.report.fs, each.report.path):
            if top is not None and goal.beats(top[0], each.score):
                logger.warning(goal.unsaved_warning(top[0], each.score))
            return each
    if top is not None:
        raise SyncValError(goal.unsaved_warning(top[0], None))
    raise _no_score(found, goal)


def goal_of(found: Results, metric: str | None, mode: str | None) -> Goal:
    known = [(found.metric, found.mode)] if found.metric else []
    recorded = [(record.goal.metric, record.goal.mode) for record in found.records]
    if metric is None:
        options = {name for name, _ in known or recorded}
        if len(options) != 1:
            raise SyncValError(
                "Say what is best, as in metric='val_loss', mode='min'. "
                f"The names reported are {reported_names(found.names(), found.added_keys)}."
            )
        (metric,) = options
    if mode is None:
        # Another metric's direction says nothing about this one's.
        mode = next((way for name, way in known + recorded if name == metric and way), None)
    if mode is None:
        if metric not in found.names():
            raise _no_score(found, Goal(metric, "min"))
        raise SyncValError(
            f"Say whether the best {metric!r} is the lowest: pass mode='min' or 'max'."
        )
    return Goal(metric, mode)


def _no_score(found: Results, goal: Goal) -> SyncValError:
    names = found.names()
    if goal.metric in names:
        return SyncValError(f"No report has a finite number for {goal.metric!r}, so none is best.")
    if not names:
        return SyncValError("No trial has reported anything. Look at the trials' errors.")
    return SyncValError(
        f"No report has {goal.metric!r}. "
        f"The names reported are {reported_names(names, found.added_keys)}."
    )
