"""All of a trial's scored reports, whether or not their checkpoints are still there."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ray_syncval._base import storage
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, Goal, finite, flatten
from ray_syncval._results.stored import SavedReport, TrialResults

_CONFIG = "config/"


class Report(NamedTuple):
    score: float
    iteration: int | None
    time: float
    checkpoint: str | None  # The name under which it was reported.
    saved: SavedReport | None
    row: int | None  # In the trial's history.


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
        # Read from its path, a lone run's history holds only its saved reports, without names.
        if self._has(self.goal.metric) and (self._has(CHECKPOINT_DIR_NAME) or not saved):
            keys = (self.goal.metric, "training_iteration", "timestamp", CHECKPOINT_DIR_NAME)
            columns = zip(*map(self._column, keys), strict=True)
            for row, (value, iteration, time, name) in enumerate(columns):
                if (score := finite(value)) is not None:
                    name = name if isinstance(name, str) else None
                    report = None
                    if name in saved and self.goal.score(saved[name].metrics) == score:
                        report = saved.pop(name)
                    reports.append(_report(score, iteration, time, name, report, row))
        for name, each in saved.items():
            if (score := self.goal.score(each.metrics)) is not None:
                when = map(each.metrics.get, ("training_iteration", "timestamp"))
                reports.append(_report(score, next(when), next(when), name, each, None))
        return reports

    @cached_property
    def best(self) -> Report | None:
        """Of equal scores, the first whose checkpoint is on storage. Only then is `saved` set."""
        top = self.goal.best((each.score, None) for each in self.reports)
        if top is None:
            return None
        equal = [each for each in self.reports if each.score == top[0]]
        equal.sort(key=lambda each: (each.time, each.iteration or 0))
        stored = (r for r in equal if r.saved and storage.exists(r.saved.fs, r.saved.path))
        return next(stored, equal[0]._replace(saved=None))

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


def _report(
    score: float,
    iteration: Any,
    time: Any,
    checkpoint: str | None,
    saved: SavedReport | None,
    row: int | None,
) -> Report:
    count = None if finite(iteration) is None else int(iteration)
    return Report(score, count, finite(time) or 0.0, checkpoint, saved, row)
