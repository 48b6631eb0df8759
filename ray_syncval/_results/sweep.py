"""What a sweep stored, as plain data, and its best saved report."""

import math
import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError
from ray_syncval._base.warn import logger
from ray_syncval._results.caveats import summarize
from ray_syncval._results.record import Record
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, Goal, finite, flatten

_SCHEMES = {"s3": "s3://", "gcs": "gs://"}


class SavedReport(NamedTuple):
    """A checkpoint with its own report."""

    path: str
    fs: FileSystem
    metrics: dict[str, Any]

    def location(self) -> str:
        """The path, or on an object store its URI, which other tools and `evaluate` take."""
        return _SCHEMES.get(self.fs.type_name, "") + self.path


@dataclass
class TrialResults:
    path: str
    fs: FileSystem
    saved: list[SavedReport]
    history: Any = None  # A data frame of all reports, saved or not.
    # Tune's id and latest config for the trial. A lone run has no id.
    id: str | None = None
    config: dict[str, Any] | None = None


@dataclass
class Results:
    trials: list[TrialResults]
    # The keys that Tune adds to a report.
    added_keys: Collection[str] = ()
    metric: str | None = None
    mode: str | None = None
    records: list[Record] = field(default_factory=list)

    def names(self) -> set[str]:
        """Every key of any report."""
        names: set[str] = set()
        for trial in self.trials:
            names.update(() if trial.history is None else map(str, trial.history.columns))
            for report in trial.saved:
                names.update(flatten(report.metrics))
        return names

    def reported(self) -> list[str]:
        """The names that the user's loop reported, without those that Tune adds."""
        return sorted(n for n in self.names() if n.partition("/")[0] not in self.added_keys)


def goal_of(found: Results, metric: str | None, mode: str | None) -> Goal:
    """What is not given is the Tuner's, or else a callback's, or else that of any record."""
    tuned = [(found.metric, found.mode)] if found.metric else []
    recorded = [(each.goal.metric, each.goal.mode) for each in found.records]
    asked = [(each.goal.metric, each.goal.mode) for each in found.records if each.by_callback]
    if metric is None:
        options = {name for name, _ in tuned or asked or recorded}
        if len(options) != 1:
            raise SyncValError(
                "Say what is best, as in metric='val_loss', mode='min'. "
                f"The names reported are {found.reported()}."
            )
        (metric,) = options
    if mode is None:
        # Another metric's direction says nothing about this one's.
        mode = next((way for name, way in tuned + asked + recorded if name == metric and way), None)
    if mode is None:
        if metric not in found.names():
            raise _no_score(found, metric)
        raise SyncValError(
            f"Say whether the best {metric!r} is the lowest: pass mode='min' or 'max'."
        )
    return Goal(metric, mode)


def _no_score(found: Results, metric: str) -> SyncValError:
    names = found.names()
    if metric in names:
        return SyncValError(f"No report has a finite number for {metric!r}, so none is best.")
    if not names:
        return SyncValError("No trial has reported anything. Look at the trials' errors.")
    return SyncValError(f"No report has {metric!r}. The names reported are {found.reported()}.")


_CONFIG = "config/"


class Report(NamedTuple):
    score: float
    iteration: int | None
    time: float
    checkpoint: str | None  # The name under which it was reported.
    saved: SavedReport | None
    row: int | None  # In the trial's history.

    def rank(self, goal: Goal) -> tuple[float, bool, float, int]:
        """The one order of reports, best first. A tie goes to a saved one, then the earlier."""
        return goal.sign * self.score, self.saved is None, self.time, self.iteration or 0

    def is_stored(self) -> bool:
        return self.saved is not None and storage.exists(self.saved.fs, self.saved.path)


@dataclass
class ScoredTrial:
    stored: TrialResults
    goal: Goal

    @cached_property
    def name(self) -> str:
        return self.stored.id or posixpath.basename(self.stored.path.rstrip("/"))

    @cached_property
    def reports(self) -> list[Report]:
        """Those with a finite score, in order. While a sweep runs, the history may lag."""
        trial = self.stored
        saved = {posixpath.relpath(each.path, trial.path): each for each in trial.saved}
        reports = []
        # A history that names no checkpoints, as a lone run's from its path, repeats the saved.
        repeats = () if self._has(CHECKPOINT_DIR_NAME) else saved.values()
        repeated = {self.goal.score(each.metrics) for each in repeats}
        if self._has(self.goal.metric):
            keys = (self.goal.metric, "training_iteration", "timestamp", CHECKPOINT_DIR_NAME)
            columns = zip(*map(self._column, keys), strict=True)
            for row, (value, iteration, time, name) in enumerate(columns):
                if (score := finite(value)) is not None and score not in repeated:
                    name = name if isinstance(name, str) else None
                    report = None
                    if name in saved and self.goal.score(saved[name].metrics) == score:
                        report = saved.pop(name)
                    reports.append(Report(score, *_when(iteration, time), name, report, row))
        for name, each in saved.items():
            if (score := self.goal.score(each.metrics)) is not None:
                when = _when(each.metrics.get("training_iteration"), each.metrics.get("timestamp"))
                reports.append(Report(score, *when, name, each, None))
        return reports

    @cached_property
    def best(self) -> Report | None:
        """Its `saved` is set only if the checkpoint is on storage."""
        ranked = sorted(self.reports, key=lambda report: report.rank(self.goal))
        equal = [each for each in ranked if each.score == ranked[0].score]
        return (
            next(filter(Report.is_stored, equal), equal[0]._replace(saved=None)) if equal else None
        )

    def values(self, report: Report) -> dict[str, Any]:
        """Everything in a report, flat."""
        if report.saved is not None:
            return flatten(report.saved.metrics)
        if report.row is None:
            return {}
        (row,) = self.stored.history.iloc[[report.row]].to_dict("records")
        return {key: v for key, v in row.items() if not (isinstance(v, float) and v != v)}

    def config(self, report: Report | None) -> dict[str, Any]:
        """The flat config in force at a report. Under PBT it is not the trial's last."""
        values = self.values(report) if report else {}
        own = {key[len(_CONFIG) :]: v for key, v in values.items() if key.startswith(_CONFIG)}
        if own or self.stored.config is not None:
            return own or flatten(self.stored.config or {})
        history = self.stored.history
        return {} if history is None else flatten(history.attrs.get("config", {}))

    def _has(self, key: str) -> bool:
        return self.stored.history is not None and key in self.stored.history

    def _column(self, key: str) -> list[Any]:
        history = self.stored.history
        return history[key].tolist() if key in history else [None] * len(history)


def _when(iteration: Any, time: Any) -> tuple[int | None, float]:
    return None if finite(iteration) is None else int(iteration), finite(time) or 0.0


def ranked_trials(found: Results, goal: Goal) -> list[ScoredTrial]:
    """By their best reports, and last those with no score. It raises if none has one."""
    trials = [ScoredTrial(trial, goal) for trial in found.trials]
    if not any(trial.best for trial in trials):
        raise _no_score(found, goal.metric)
    return sorted(trials, key=lambda trial: trial.best.rank(goal) if trial.best else (math.inf,))


class Candidate(NamedTuple):
    score: float
    trial: TrialResults
    report: SavedReport


def best_report(found: Results, goal: Goal) -> Candidate:
    """The best report whose checkpoint is on storage. It warns if a better score has none."""
    ranked = [(r, trial) for trial in found.trials for r in ScoredTrial(trial, goal).reports]
    if not ranked:
        raise _no_score(found, goal.metric)
    ranked.sort(key=lambda pair: pair[0].rank(goal))
    top = ranked[0][0].score
    unsaved = f"The best {goal.metric}, {top:.6g}, has no checkpoint."
    advice = (
        "Report a checkpoint with every score. Under `num_to_keep`, the best is kept by the "
        "Tuner's metric, by `checkpoint_score_attribute`, and by that of each SyncValCallback."
    )
    for report, trial in ranked:
        if report.saved and report.is_stored():
            if report.score != top:
                logger.warning(f"{unsaved} The best saved score is {report.score:.6g}. {advice}")
            return Candidate(report.score, trial, report.saved)
    raise SyncValError(f"{unsaved} No score has one. {advice}")


def caveats_of(trials: Iterable[TrialResults], winner: TrialResults, goal: Goal) -> list[str]:
    """The sweep's warnings about its scores, with the winner's own figures where it has any."""
    ordered = sorted(trials, key=lambda trial: trial is not winner)
    return summarize([(trial.fs, trial.path) for trial in ordered], [goal.metric])
