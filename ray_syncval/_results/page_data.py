"""What the page about a sweep shows, as plain data."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import groupby
from math import isclose
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ray_syncval._results import tables
from ray_syncval._results.log_files import LogReader, Point
from ray_syncval._results.selection import finite
from ray_syncval._results.standings import Line, Standings
from ray_syncval._results.sweep import ScoredTrial

_MOST_LOGGED_KEYS = 12
_MOST_LOGGED_TRIALS = 8
_MOST_POINTS = 400
_CLOCK_S = 1e-8  # What rounding can do to a sum of seconds.
Points = list[tuple[float, float]]
_Row = tuple[ScoredTrial, int]  # Of its history.
_Logs = dict[str, list[Point]]


class Curve(NamedTuple):
    line: Line  # Its trial's, or its config's.
    stretches: list[Points]  # A new one starts where the trial went on from other weights.
    best: tuple[float, float] | None = None


class Stage(NamedTuple):
    """Iterations on the way to the winning report, which one trial trained with one config."""

    trial: str
    points: Points
    config: Mapping[str, Any]


class Groups(NamedTuple):
    """A `ByGroup` in the winning report."""

    metric: str
    scores: list[tuple[str, float, int | None]]  # Name, score and rows, the lowest score first.


class Parameter(NamedTuple):
    key: str
    lines: list[Line]  # The scored trials that have it.
    values: list[Any]  # All numbers, or else all text.


class Page(NamedTuple):
    title: str
    standings: Standings
    curves: list[Curve]
    lineage: list[Stage]  # Empty unless the winner changed its trial or config on the way.
    logged: dict[str, list[Curve]]
    groups: list[Groups]
    parameters: list[Parameter]


def page_of(title: str, standings: Standings, trials: Sequence[ScoredTrial]) -> Page:
    by_name = {trial.name: trial for trial in trials}
    scored = [line for line in standings.lines if line.score is not None]
    winner = by_name[scored[0].name]
    assert winner.best is not None
    shown = [(line, by_name[each.name]) for line in scored for each in line.repeats or [line]]
    shown = [(line, trial) for line, trial in shown if trial.best]
    ancestry = _ancestry(winner, trials)
    lineage = _lineage(ancestry)
    logs = [
        (line, _logs_along(ancestry) if lineage and trial is winner else _logs(trial))
        for line, trial in shown[:_MOST_LOGGED_TRIALS]
    ]
    return Page(
        title,
        standings,
        [_curve(*each) for each in shown],
        lineage,
        _logged(logs),
        _groups(winner.values(winner.best)),
        [_parameter(key, scored) for key in tables.varying_keys(scored)],
    )


def _curve(line: Line, trial: ScoredTrial) -> Curve:
    stretches: list[Points] = []
    best = None
    starts, ends = _clocks(trial)
    for number, report in enumerate(trial.reports, 1):
        point = report.iteration or number, report.score
        is_next = bool(stretches) and point[0] > stretches[-1][-1][0]
        if is_next and report.row and starts:
            is_next = isclose(starts[report.row], ends[report.row - 1], abs_tol=_CLOCK_S)
        if not is_next:
            stretches.append([])
        stretches[-1].append(point)
        if trial.best and (report.score, report.row) == (trial.best.score, trial.best.row):
            best = point
    return Curve(line, stretches, best)


def _clocks(trial: ScoredTrial) -> tuple[list[float], list[float]]:
    """The training time at the start and at the end of each row of the history.

    Tune restores it with a checkpoint, so a report starts where the one that it goes on from ends.
    """
    history = trial.stored.history
    if history is None or "time_this_iter_s" not in history or "time_total_s" not in history:
        return [], []
    ends = history["time_total_s"]
    return (ends - history["time_this_iter_s"]).tolist(), ends.tolist()


def _ancestry(winner: ScoredTrial, trials: Sequence[ScoredTrial]) -> list[_Row]:
    """The reports that led to the winner's weights, in order. Under PBT, several trials'."""
    assert winner.best is not None
    clocks = {trial.name: _clocks(trial) for trial in trials}
    rows = [(end, t, row) for t in trials for row, end in enumerate(clocks[t.name][1]) if end > 0]
    rows.sort(key=itemgetter(0))
    found: list[_Row] = []
    trial, row, at = winner, winner.best.row, len(rows)
    while row is not None and clocks[trial.name][0]:
        found.append((trial, row))
        start = clocks[trial.name][0][row]
        at = bisect_right(rows, start + _CLOCK_S, hi=at, key=itemgetter(0)) - 1
        if at < 0 or rows[at][0] < start - _CLOCK_S:
            break
        _, trial, row = rows[at]
    return found[::-1]


def _lineage(ancestry: Sequence[_Row]) -> list[Stage]:
    trials = {trial.name: trial for trial, _ in ancestry}
    reports = {(name, each.row): each for name, trial in trials.items() for each in trial.reports}
    stages: list[Stage] = []
    for trial, row in ancestry:
        if report := reports.get((trial.name, row)):
            config = {key: tables.plain(value) for key, value in trial.config(report).items()}
            if not stages or (stages[-1].trial, stages[-1].config) != (trial.name, config):
                stages.append(Stage(trial.name, [], config))
            stages[-1].points.append((report.iteration or 0, report.score))
    return stages if len(stages) > 1 else []


def _logs(trial: ScoredTrial) -> _Logs:
    points = LogReader(trial.stored.fs, trial.stored.path).new_points()
    return {key: [own[step] for step in sorted(own)] for key, own in points.items()}


def _logs_along(ancestry: Sequence[_Row]) -> _Logs:
    """What was logged on the way to each of these reports, as the steps of one run."""
    logs: _Logs = {}
    for trial, rows in groupby(ancestry, itemgetter(0)):
        # Tune notes only the second of a report.
        ends, kept = (trial.stored.history["timestamp"] + 1).tolist(), {row for _, row in rows}
        for key, points in _logs(trial).items():
            own = logs.setdefault(key, [])
            own += (each for each in points if bisect_right(ends, each.time) in kept)
    return {key: [p._replace(step=n) for n, p in enumerate(own)] for key, own in logs.items()}


def _logged(trials: Sequence[tuple[Line, _Logs]]) -> dict[str, list[Curve]]:
    curves: dict[str, list[Curve]] = {}
    for line, logs in trials:
        for key, own in logs.items():
            points = [(each.step, each.value) for each in own if finite(each.value) is not None]
            if points and (key in curves or len(curves) < _MOST_LOGGED_KEYS):
                parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
                means = [tuple(part.mean(0)) for part in parts]
                curves.setdefault(key, []).append(Curve(line, [means]))
    return curves


def _groups(report: Mapping[str, Any]) -> list[Groups]:
    found = []
    for metric in (key.removesuffix("/min") for key in report if key.endswith("/min")):
        prefix = f"{metric}/groups/"
        scores = []
        for key, value in report.items():
            if key.startswith(prefix) and (score := finite(value)) is not None:
                name = key.removeprefix(prefix)
                rows = finite(report.get(f"{metric}/rows/{name}"))
                scores.append((name, score, None if rows is None else int(rows)))
        if scores:
            found.append(Groups(metric, sorted(scores, key=lambda each: each[1])))
    return found


def _parameter(key: str, scored: Sequence[Line]) -> Parameter:
    lines = [line for line in scored if key in line.config]
    values = [tables.plain(line.config[key]) for line in lines]
    if any(isinstance(value, bool) or finite(value) is None for value in values):
        values = [str(value) for value in values]
    return Parameter(key, lines, values)
