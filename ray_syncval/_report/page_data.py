"""What the page shows, as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray_syncval._report import wording
from ray_syncval._results.reports import ScoredTrial
from ray_syncval._results.selection import finite
from ray_syncval._results.standings import Line, Standings


class Curve(NamedTuple):
    line: Line
    steps: list[int]
    scores: list[float]
    best_step: int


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
    groups: list[Groups]
    parameters: list[Parameter]


def page_of(title: str, standings: Standings, trials: Sequence[ScoredTrial]) -> Page:
    by_name = {trial.name: trial for trial in trials}
    scored = [line for line in standings.lines if line.score is not None]
    winner = by_name[scored[0].name]
    assert winner.best is not None
    return Page(
        title,
        standings,
        [_curve(line, by_name[line.name]) for line in scored],
        _groups(winner.values(winner.best)),
        [_parameter(key, scored) for key in wording.varying_keys(scored)],
    )


def _curve(line: Line, trial: ScoredTrial) -> Curve:
    steps = [each.iteration or number for number, each in enumerate(trial.reports, 1)]
    scores = [each.score for each in trial.reports]
    return Curve(line, steps, scores, line.iteration or steps[scores.index(line.score or 0.0)])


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
    values = [wording.plain(line.config[key]) for line in lines]
    if any(isinstance(value, bool) or finite(value) is None for value in values):
        values = [str(value) for value in values]
    return Parameter(key, lines, values)
