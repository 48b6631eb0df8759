"""Who won, who is tied and what to expect: from scores by row, or from a sweep's row sums."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ray_syncval._base.errors import SetupError, SyncValError
from ray_syncval._results.caveats import summarize
from ray_syncval._results.intervals import Estimates, Floats, RowSums, estimate, sums_of
from ray_syncval._results.row_files import StoredScore, read_rows
from ray_syncval._results.selection import Goal, finite
from ray_syncval._results.sweep import Report, ScoredTrial

# Further out, too few resamples fall in a tail to place its end.
_HIGHEST_CONFIDENCE = 0.995
_FEW_ROWS = 30
# In standard errors of its score. Luck among a million equal candidates is worth five.
_MOST_LUCK = 10
_ONE_ROW = "One row, or one group of rows, cannot show how much the scores vary. Score more."


@dataclass(frozen=True)
class Line:
    """A trial's best report, a config with its repeats, or one entry of a mapping."""

    name: Any
    score: float | None
    iteration: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # Flat.
    checkpoint: str | None = None
    gap: float | None = None  # How much worse than the winner it scored.
    interval: tuple[float, float] | None = None
    tied: bool | None = None
    repeats: Sequence["Line"] = ()  # A config's trials.
    scored_repeats: int | None = None


@dataclass(frozen=True)
class Standings:
    goal: Goal
    confidence: float
    lines: Sequence[Line]  # The winner comes first, and those without a score last.
    expected: float | None = None
    rows: int | None = None
    candidates: int | None = None
    why_not: str | None = None  # Why there are no intervals.
    notes: Sequence[str] = ()
    config: dict[str, Any] | None = None  # The winner's, as Tune gave it to the trial.
    # If the lines are configs: the keys in which repeats differ, and how many each should have.
    over: Sequence[str] | None = None
    repeats: int | None = None

    @property
    def tied(self) -> list[Any] | None:
        return None if self.why_not else [line.name for line in self.lines if line.tied]


def checked_confidence(confidence: Any) -> float:
    if not isinstance(confidence, Real) or not 0.5 <= float(confidence) <= _HIGHEST_CONFIDENCE:
        raise SetupError(
            f"`confidence` must lie between 0.5 and {_HIGHEST_CONFIDENCE}, not {confidence!r}."
        )
    return float(confidence)


def _leaderboard(goal: Goal, confidence: float, lines: Sequence[Line]) -> Standings:
    """The lines in order, with their gaps. Equal scores keep their order, and one must be given."""
    sign = sign_of(goal)
    scored = [(sign * line.score, line) for line in lines if line.score is not None]
    scored.sort(key=lambda pair: pair[0])
    ranked = [replace(line, gap=loss - scored[0][0]) for loss, line in scored]
    return Standings(goal, confidence, [*ranked, *(line for line in lines if line.score is None)])


def sign_of(goal: Goal) -> float:
    return 1.0 if goal.mode == "min" else -1.0


def with_intervals(board: Standings, candidates: Sequence[tuple[float, RowSums]]) -> Standings:
    """`candidates` has the score and sums of each scored line, in order, and then any others."""
    scores, sums = zip(*candidates, strict=True)
    rows, sign = sums[0].rows, sign_of(board.goal)
    if np.count_nonzero(sums[0].weights) < 2:
        return replace(board, why_not=_ONE_ROW)
    count = sum(line.score is not None for line in board.lines)
    with np.errstate(over="ignore", invalid="ignore"):  # A diverged trial's score may be huge.
        found = estimate(sums, sign * (np.array(scores) - scores[0]), count, sign, board.confidence)
    notes = [f"With only {rows} rows, the intervals are too narrow."] if rows < _FEW_ROWS else []
    if found.optimism > _MOST_LUCK * found.error > 0:
        notes.append(
            "The expected score may be far too gloomy. It comes from rivals that are close to the "
            "winner on most rows and far worse on a few. Score the winner on test data."
        )
    return replace(
        board,
        lines=with_ties(board.lines, found),
        expected=scores[0] + sign * found.optimism,
        rows=rows,
        candidates=len(candidates),
        notes=[*board.notes, *notes],
    )


def with_ties(lines: Sequence[Line], found: Estimates) -> list[Line]:
    """Lines beyond those that `found` has intervals for are not tied."""
    ends = zip(lines, found.low.tolist(), found.high.tolist(), strict=False)
    measured = [replace(line, interval=(low, high), tied=low <= 0) for line, low, high in ends]
    return [*measured, *(replace(line, tied=False) for line in lines[len(measured) :])]


def standings_of_rows(given: Mapping[Any, Any], goal: Goal, confidence: float) -> Standings:
    """From one score for each row, by name."""
    if not given:
        raise SetupError("There is nothing to compare: the mapping is empty.")
    lines, sums = [], {}
    for name, scores in given.items():
        values = _row_scores(name, scores)
        with np.errstate(over="ignore", invalid="ignore"):
            lines.append(Line(name, finite(values.mean())))
        if lines[-1].score is not None:
            sums[name] = sums_of(values)
    if not sums:
        raise SyncValError("Every entry has a score that is NaN or infinite, so none is best.")
    board = _leaderboard(goal, confidence, lines)
    if unscored := [line.name for line in lines if line.score is None]:
        more = f" and {len(unscored) - 1:,} more" if len(unscored) > 1 else ""
        note = f"Left out for a row that is NaN, infinite or missing: {unscored[0]!r}{more}."
        board = replace(board, notes=[note])
    winner = board.lines[0].name
    for name, each in sums.items():
        if each.rows != sums[winner].rows:
            return replace(
                board,
                why_not=f"{winner!r} has {sums[winner].rows:,} rows and {name!r} has "
                f"{each.rows:,}, so they were scored on different data. Give every entry the same "
                "rows in the same order.",
            )
    scored = [(line.score, sums[line.name]) for line in board.lines if line.score is not None]
    return with_intervals(board, scored)


def _row_scores(name: Any, scores: Any) -> Floats:
    wanted = f"The entry {name!r} must hold one number for each row"
    try:
        # `tolist` reads a tensor on any device and of any type, without importing torch.
        values = np.asarray(scores.tolist() if hasattr(scores, "detach") else scores)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SetupError(f"{wanted}: {error}") from error
    if values.dtype.kind not in "biuf":
        raise SetupError(f"{wanted}, not {str(scores)[:80]}.")
    if not values.ndim or not values.size or values.size != len(values):
        raise SetupError(f"{wanted}, but its shape is {values.shape}.")
    if isinstance(scores, np.ma.MaskedArray):  # `asarray` gives what lies under the mask.
        values = np.where(scores.mask, np.nan, values)
    return values.astype(np.float64).reshape(-1)


_READERS = 8  # On an object store, most of the time goes in waiting.
_NOT_KEPT = (
    "the loop worked it out itself, or `keep_rows` is off. Give `SyncValTrainer` "
    "val_data=<your loader, or a function from the config to it> and "
    "val_metrics={{{!r}: <your metric>}}, or report what `validate` returns"
)
_ONLY_RECORD = (
    "Tune's snapshot could not be read, so only the report that SyncValCallback recorded is known, "
    "and not its rivals. If the config holds your own classes or functions, run this where they "
    "can be imported."
)
_WAY_OUT = (
    "For these trials, get each row's score from evaluate(..., predictions=path), and pass "
    "compare({name: scores}, mode=...)."
)


def standings_of_sweep(trials: Sequence[ScoredTrial], goal: Goal, confidence: float) -> Standings:
    board = _leaderboard(goal, confidence, [line_of(trial) for trial in trials])
    by_name = {trial.name: trial for trial in trials}
    ranked = [by_name[line.name] for line in board.lines]
    notes = warnings_of(ranked, goal)
    if board.lines[0].checkpoint is None and any(trial.stored.saved for trial in trials):
        notes.append(
            "The winning report has no checkpoint, so `best_result` returns another. "
            "Report one with every score."
        )
    board = replace(board, notes=notes, config=config_of(ranked[0]))
    if all(trial.stored.history is None for trial in trials):
        return replace(board, why_not=_ONLY_RECORD)
    return _compared(board, [trial for trial in ranked if trial.best])


def warnings_of(trials: Sequence[ScoredTrial], goal: Goal) -> list[str]:
    return summarize([(trial.stored.fs, trial.stored.path) for trial in trials], [goal.metric])


def config_of(trial: ScoredTrial) -> dict[str, Any]:
    """The nested config in force at a trial's best report, with its own objects."""
    if trial.best and trial.best.saved and "config" in trial.best.saved.metrics:
        return dict(trial.best.saved.metrics["config"])
    # Tune's log has numbers as they were then, before any mutation, and objects only as text.
    logged = trial.config(trial.best)

    def then(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            return {key: then(each, f"{path}{key}/") for key, each in value.items()}
        earlier = logged.get(path[:-1], value)
        return earlier if isinstance(value, Real | str) and earlier != value else value

    return dict(then(trial.stored.config or logged, ""))


def line_of(trial: ScoredTrial) -> Line:
    best = trial.best
    if best is None:
        return Line(trial.name, None, config=trial.config(None))
    checkpoint = best.saved.location() if best.saved else None
    return Line(trial.name, best.score, best.iteration, trial.config(best), checkpoint)


class TrialSums(NamedTuple):
    """What lies behind a trial's scores. Text says why a report has no sums."""

    best: RowSums | str
    others: Sequence[tuple[float, RowSums | str]] = ()
    # Ray lists only the saved reports of a lone run, and those of a running sweep late.
    unlisted: Sequence[tuple[float, RowSums | str]] = ()
    metrics: frozenset[str] = frozenset()  # All that have sums.


def _trial_sums(trial: ScoredTrial) -> TrialSums:
    try:
        stored, metrics = read_rows(trial.stored.fs, trial.stored.path, trial.goal.metric)
    except OSError as error:
        return TrialSums(f"the stored rows could not be read ({error})")
    assert trial.best is not None
    reports = [each._replace(saved=None) for each in trial.reports]
    matched = _matched(reports, stored, _NOT_KEPT.format(trial.goal.metric))
    taken = set(map(id, matched))
    listed = [(report.score, sums) for report, sums in zip(reports, matched, strict=True)]
    _, best = listed.pop(reports.index(trial.best._replace(saved=None)))
    unlisted = [(each.score, each.sums) for each in stored if id(each.sums) not in taken]
    return TrialSums(best, listed, unlisted, frozenset(metrics))


def sums_of_trials(trials: Sequence[ScoredTrial]) -> list[TrialSums]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(_trial_sums, trials))


def _compared(board: Standings, trials: Sequence[ScoredTrial]) -> Standings:
    found = sums_of_trials(trials)
    lines = [
        (trial.best.score, each.best)
        for trial, each in zip(trials, found, strict=True)
        if trial.best and isinstance(each.best, RowSums)
    ]
    if len(lines) < len(trials):
        return replace(board, why_not=_no_rows(board.goal.metric, trials, found))
    data = ScoredData(lines[0][1])
    for trial, (_, sums) in zip(trials, lines, strict=True):
        if difference := data.difference(sums):
            why_not = (
                f"The trials were scored on different data: trial {trial.name} differs from those "
                f"above it in {difference}. Seed the split, and score every trial on the same rows "
                "with the same `resample_by`. If the splits are folds, name their key in `over`."
            )
            return replace(board, why_not=f"{why_not} {_WAY_OUT}")
    others = [pair for each in found for pair in each.others]
    alike = data.among(others)
    if left_out := len(others) - len(alike):
        note = (
            f"Reports without matching rows are left out of the candidates ({left_out:,} of "
            f"{len(lines) + len(others):,}). None is a trial's best."
        )
        board = replace(board, notes=[*board.notes, note])
    unlisted = (pair for each in found for pair in each.unlisted)
    beaten = [pair for pair in unlisted if not board.goal.beats(pair[0], lines[0][0])]
    return with_intervals(board, [*lines, *alike, *data.among(beaten)])


def _matched(reports: list[Report], stored: list[StoredScore], why_not: str) -> list[RowSums | str]:
    """The sums behind each report, or why there are none.

    Tune renumbers iterations under PBT and after a failure, and drops some reports. So a report
    is known by its exact score and its checkpoint's name, which is unique. Reports with the same
    score and no such name pair up in order, and sums serve one report only.
    """
    named = {(each.checkpoint, each.score): each.sums for each in stored if each.checkpoint}
    nameless: dict[float, deque[RowSums | str]] = {}
    for each in stored:
        if each.checkpoint is None:
            nameless.setdefault(each.score, deque()).append(each.sums)
    found = []
    for report in reports:
        sums = named.pop((report.checkpoint or "", report.score), None)
        if sums is None and (waiting := nameless.get(report.score)):
            sums = waiting.popleft()
        found.append(why_not if sums is None else sums)
    return found


class ScoredData:
    """The data on which a report was scored, against which others are held."""

    def __init__(self, winner: RowSums) -> None:
        self._winner = winner
        # By shape, since padding to the longest row of a batch gives the same rows another.
        self._targets: dict[str, str] = {}

    def difference(self, sums: RowSums) -> str | None:
        if sums.rows != self._winner.rows:
            return f"the number of rows ({sums.rows:,} against {self._winner.rows:,})"
        if sums.draw != self._winner.draw:
            return "which rows were scored, or how they were grouped"
        if sums.targets and self._targets.setdefault(*sums.targets) != sums.targets[1]:
            return "the rows' targets"
        # Padded targets have no checksum, but a loss weighs each row by its number of tokens.
        if not (sums.targets and self._winner.targets):
            ours, theirs = self._winner.weights, sums.weights
            if sums.data != self._winner.data:  # The buckets are other batches.
                ours, theirs = ours.sum(), theirs.sum()
            if not np.allclose(theirs, ours, atol=0):
                return "the rows' weights"
        return None

    def among(self, scores: Sequence[tuple[float, RowSums | str]]) -> list[tuple[float, RowSums]]:
        """Those that were scored on this data."""
        return [
            (s, its) for s, its in scores if isinstance(its, RowSums) and not self.difference(its)
        ]


def _no_rows(metric: str, trials: Sequence[ScoredTrial], found: Sequence[TrialSums]) -> str:
    pairs = zip(trials, found, strict=True)
    (name, why), *rest = [(t.name, each.best) for t, each in pairs if isinstance(each.best, str)]
    more = f" and {len(rest)} more" if rest else ""
    where = "" if len(rest) + 1 == len(trials) else f" in the best report of trial {name}{more}"
    usable = sorted(frozenset.intersection(*(each.metrics for each in found)) - {metric})
    instead = f" These metrics can be compared: {', '.join(map(repr, usable))}." if usable else ""
    way_out = "" if ". " in why else f" {_WAY_OUT}"  # A second sentence is the reason's own fix.
    return f"{metric!r} cannot be traced to rows{where}: {why}.{instead}{way_out}"
