"""Who won, who is tied and what to expect: from scores by row, or from a sweep's row sums."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ray_syncval._base.errors import SetupError, SyncValError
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
    caveats: Sequence[str] = ()  # The sweep's own warnings about its scores.
    notes: Sequence[str] = ()  # Those about this comparison.
    config: dict[str, Any] | None = None  # The winner's, as Tune gave it to the trial.
    # If the lines are configs: the keys in which repeats differ, and how many each should have.
    over: Sequence[str] | None = None
    repeats: int | None = None

    @property
    def tied(self) -> list[Any] | None:
        return None if self.why_not else [line.name for line in self.lines if line.tied]

    @property
    def warnings(self) -> list[str]:
        return [*self.caveats, *self.notes]

    def with_note(self, note: str) -> "Standings":
        return replace(self, notes=[*self.notes, note])

    def with_estimates(self, found: Estimates, rows: int | None, candidates: int) -> "Standings":
        """Lines beyond those that `found` has intervals for are not tied."""
        lines = [replace(line, tied=False) for line in self.lines]
        for at, (low, high) in enumerate(zip(found.low.tolist(), found.high.tolist(), strict=True)):
            lines[at] = replace(lines[at], interval=(low, high), tied=low <= 0)
        expected = (lines[0].score or 0.0) + self.goal.sign * found.optimism
        return replace(self, lines=lines, expected=expected, rows=rows, candidates=candidates)


def checked_confidence(confidence: Any) -> float:
    if not isinstance(confidence, Real) or not 0.5 <= float(confidence) <= _HIGHEST_CONFIDENCE:
        raise SetupError(
            f"`confidence` must lie between 0.5 and {_HIGHEST_CONFIDENCE}, not {confidence!r}."
        )
    return float(confidence)


def leaderboard(goal: Goal, confidence: float, lines: Sequence[Line]) -> Standings:
    """From lines that are in order. It adds their gaps."""
    best = goal.sign * (lines[0].score or 0.0)
    lines = [e if e.score is None else replace(e, gap=goal.sign * e.score - best) for e in lines]
    return Standings(goal, confidence, lines)


def _with_intervals(board: Standings, candidates: Sequence[tuple[float, RowSums]]) -> Standings:
    """`candidates` has the score and sums of each scored line, in order, and then any others."""
    scores, sums = zip(*candidates, strict=True)
    rows, sign = sums[0].rows, board.goal.sign
    if np.count_nonzero(sums[0].weights) < 2:
        return replace(board, why_not=_ONE_ROW)
    count = sum(line.score is not None for line in board.lines)
    found = estimate(sums, sign * (np.array(scores) - scores[0]), count, sign, board.confidence)
    if rows < _FEW_ROWS:
        board = board.with_note(f"With only {rows} rows, the intervals are too narrow.")
    if found.optimism > _MOST_LUCK * found.error > 0:
        board = board.with_note(
            "The expected score may be far too gloomy. It comes from rivals that are close to the "
            "winner on most rows and far worse on a few. Score the winner on test data."
        )
    return board.with_estimates(found, rows, len(candidates))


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
    lines.sort(key=lambda line: np.inf if line.score is None else goal.sign * line.score)
    board = leaderboard(goal, confidence, lines)
    if unscored := [line.name for line in lines if line.score is None]:
        more = f" and {len(unscored) - 1:,} more" if len(unscored) > 1 else ""
        note = f"Left out for a row that is NaN, infinite or missing: {unscored[0]!r}{more}."
        board = board.with_note(note)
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
    return _with_intervals(board, scored)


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
    """From what `ranked_trials` gives."""
    board = leaderboard(goal, confidence, [line_of(trial) for trial in trials])
    if board.lines[0].checkpoint is None and any(trial.stored.saved for trial in trials):
        board = board.with_note(
            "The winning report has no checkpoint, so `best_result` returns another. "
            "Report one with every score."
        )
    if all(trial.stored.history is None for trial in trials):
        return replace(board, why_not=_ONLY_RECORD)
    return _compared(board, [trial for trial in trials if trial.best])


def line_of(trial: ScoredTrial) -> Line:
    best = trial.best
    if best is None:
        return Line(trial.name, None, config=trial.config(None))
    checkpoint = best.saved.location() if best.saved else None
    return Line(trial.name, best.score, best.iteration, trial.config(best), checkpoint)


class TrialSums(NamedTuple):
    """What lies behind a trial's scores. Text says why a report has no sums."""

    best: RowSums | str
    # Also those that Ray does not list: a lone run's unsaved ones, and a running sweep's latest.
    others: Sequence[StoredScore] = ()
    metrics: frozenset[str] = frozenset()  # All that have sums.


def sums_of_trials(trials: Sequence[ScoredTrial]) -> list[TrialSums]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(_trial_sums, trials))


def _trial_sums(trial: ScoredTrial) -> TrialSums:
    try:
        stored, metrics = read_rows(trial.stored.fs, trial.stored.path, trial.goal.metric)
    except OSError as error:
        return TrialSums(f"the stored rows could not be read ({error})")
    assert trial.best is not None
    own = _stored_score(trial.best, trial.reports, stored)
    best = _NOT_KEPT.format(trial.goal.metric) if own is None else own.sums
    return TrialSums(best, [each for each in stored if each is not own], frozenset(metrics))


def _stored_score(
    report: Report, reports: Sequence[Report], stored: Sequence[StoredScore]
) -> StoredScore | None:
    """What was stored for one of a trial's `reports`.

    Tune renumbers iterations under PBT and after a failure, and drops some reports. So a report
    is known by its exact score and its checkpoint's name, which is unique. Reports with the same
    score and no such name pair up in order.
    """
    equal = [each for each in stored if each.score == report.score]
    named = {each.checkpoint: each for each in equal if each.checkpoint}
    if report.checkpoint in named:
        return named[report.checkpoint]
    rest = [each for each in reports if each.score == report.score and each.checkpoint not in named]
    turn = [(each.row, each.checkpoint) for each in rest].index((report.row, report.checkpoint))
    nameless = [each for each in equal if each.checkpoint is None]
    return nameless[turn] if turn < len(nameless) else None


def _compared(board: Standings, trials: Sequence[ScoredTrial]) -> Standings:
    found = sums_of_trials(trials)
    candidates = [
        (trial.best.score, each.best)
        for trial, each in zip(trials, found, strict=True)
        if trial.best and isinstance(each.best, RowSums)
    ]
    if len(candidates) < len(trials):
        return replace(board, why_not=_no_rows(board.goal.metric, trials, found))
    best, data = candidates[0][0], ScoredData(candidates[0][1])
    for trial, (_, sums) in zip(trials, candidates, strict=True):
        if difference := data.difference(sums):
            why_not = (
                f"The trials were scored on different data: trial {trial.name} differs from those "
                f"above it in {difference}. Seed the split, and score every trial on the same rows "
                "with the same `resample_by`. If the splits are folds, name their key in `over`."
            )
            return replace(board, why_not=f"{why_not} {_WAY_OUT}")
    others = (each for own in found for each in own.others)
    candidates += [
        (each.score, each.sums)
        for each in others
        if not board.goal.beats(each.score, best)
        and isinstance(each.sums, RowSums)
        and not data.difference(each.sums)
    ]
    if (listed := sum(len(trial.reports) for trial in trials)) > len(candidates):
        board = board.with_note(
            "Reports without matching rows are left out of the candidates "
            f"({listed - len(candidates):,} of {listed:,}). None is a trial's best."
        )
    return _with_intervals(board, candidates)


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


def _no_rows(metric: str, trials: Sequence[ScoredTrial], found: Sequence[TrialSums]) -> str:
    pairs = zip(trials, found, strict=True)
    (name, why), *rest = [(t.name, each.best) for t, each in pairs if isinstance(each.best, str)]
    more = f" and {len(rest)} more" if rest else ""
    where = "" if len(rest) + 1 == len(trials) else f" in the best report of trial {name}{more}"
    usable = sorted(frozenset.intersection(*(each.metrics for each in found)) - {metric})
    instead = f" These metrics can be compared: {', '.join(map(repr, usable))}." if usable else ""
    way_out = "" if ". " in why else f" {_WAY_OUT}"  # A second sentence is the reason's own fix.
    return f"{metric!r} cannot be traced to rows{where}: {why}.{instead}{way_out}"
