"""Who won, who is tied and what to expect: from scores by row, or from a sweep's row sums."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from ray_syncval._base.errors import SetupError, SyncValError, describe
from ray_syncval._base.warn import logger
from ray_syncval._results.caveats import summarize
from ray_syncval._results.intervals import Estimates, Floats, RowSums, estimate, sums_of
from ray_syncval._results.row_files import StoredRows, StoredScore, read_rows
from ray_syncval._results.selection import Goal, finite
from ray_syncval._results.sweep import Report, Results, ScoredTrial, ranked_trials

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


def leaderboard(goal: Goal, confidence: float, lines: Sequence[Line]) -> Standings:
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
    board = leaderboard(goal, confidence, lines)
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
# Each takes 16 KiB, and a driver that runs out of memory at the end would lose its results.
_MOST_REPORTS_UNASKED = 50_000
_NOT_KEPT = (
    "no rows were stored for it. Report a score from `validate` or `val_metrics` as it is, and "
    "leave `keep_rows` on"
)
_ONLY_RECORD = (
    "Tune's snapshot could not be read, so only the report that SyncValCallback recorded is known, "
    "and not its rivals. If the config holds your own classes or functions, run this where they "
    "can be imported."
)
_BUCKETS = "its batches or its groups of rows"
_SAME_BUCKETS = "Give every trial the same validation batch size and the same `resample_by`."
_SEED = "Seed the split, and score every trial on the same rows."
_WAY_OUT = (
    "For these trials, get each row's score from evaluate(..., predictions=path), and pass "
    "compare({name: scores}, mode=...)."
)


def standings_of_sweep(trials: Sequence[ScoredTrial], goal: Goal, confidence: float) -> Standings:
    board = leaderboard(goal, confidence, [line_of(trial) for trial in trials])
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


def closing_remark(read: Callable[[], Results], goal: Goal) -> str:
    """A sentence for the end of a sweep, or "" if there is none to give. It never raises."""
    try:
        trials = ranked_trials(read(), goal)
        if sum(len(trial.reports) for trial in trials) > _MOST_REPORTS_UNASKED:
            return ""
        found = standings_of_sweep(trials, goal, 0.95)
    except Exception as error:
        logger.debug("The trials could not be compared: %s", describe(error))
        return ""
    if (tied := found.tied) is None:
        return ""
    if len(tied) > 1:
        ties = f"{len(tied)} of {len(found.lines)} trials are tied for best"
    else:
        ties = "No other trial is tied with it"
    if found.lines[0].checkpoint is None:  # The line is then about another report.
        return f"{ties}." if len(tied) > 1 else ""
    return f"{ties}; expect {found.expected:.4g} on fresh data."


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


def _stored_rows(trials: Sequence[ScoredTrial]) -> list[StoredRows]:
    def read(trial: ScoredTrial) -> StoredRows:
        return read_rows(trial.stored.fs, trial.stored.path, trial.goal.metric)

    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, trials))


def best_sums(trials: Sequence[ScoredTrial]) -> list[RowSums | str]:
    """The sums behind each trial's best report, or why there are none."""
    found = []
    for trial, rows in zip(trials, _stored_rows(trials), strict=True):
        assert trial.best is not None
        at = [each._replace(saved=None) for each in trial.reports].index(
            trial.best._replace(saved=None)
        )
        found.append(_matched(trial.reports, rows.scores)[at])
    return found


def _compared(board: Standings, trials: Sequence[ScoredTrial]) -> Standings:
    metric = board.goal.metric
    try:
        stored = _stored_rows(trials)
    except OSError as error:
        return replace(board, why_not=f"The stored rows could not be read: {error}")
    lines: list[tuple[float, RowSums]] = []
    others: list[tuple[float, RowSums | str]] = []
    unlisted: list[tuple[float, RowSums]] = []
    lacking: list[tuple[str, str]] = []
    for trial, rows in zip(trials, stored, strict=True):
        assert trial.best is not None
        best = trial.best._replace(saved=None)
        matched = _matched(trial.reports, rows.scores)
        taken = set(map(id, matched))
        unlisted += [
            (each.score, each.sums)
            for each in rows.scores
            if isinstance(each.sums, RowSums) and id(each.sums) not in taken
        ]
        for report, sums in zip(trial.reports, matched, strict=True):
            if report._replace(saved=None) != best:
                others.append((report.score, sums))
            elif isinstance(sums, str):
                lacking.append((trial.name, sums))
            else:
                lines.append((report.score, sums))
    if lacking:
        usable = set.intersection(*(rows.metrics for rows in stored)) - {metric}
        return replace(board, why_not=_no_rows(metric, lacking, len(trials), sorted(usable)))

    data = ScoredData(lines[0][1])
    for trial, (_, sums) in zip(trials, lines, strict=True):
        if difference := data.difference(sums):
            why_not = (
                f"The trials were scored on different data: trial {trial.name} differs from those "
                f"above it in {difference}. {_SAME_BUCKETS if difference == _BUCKETS else _SEED}"
            )
            return replace(board, why_not=f"{why_not} {_WAY_OUT}")
    alike = [(s, sums) for s, sums in others if isinstance(sums, RowSums) and data.fits(sums)]
    if left_out := len(others) - len(alike):
        note = (
            f"Reports without matching rows are left out of the candidates ({left_out:,} of "
            f"{len(lines) + len(others):,}). None is a trial's best."
        )
        board = replace(board, notes=[*board.notes, note])
    # The winner has beaten these too. Ray lists only the saved reports of a lone run, and those
    # of a running sweep late.
    alike += [
        (score, sums)
        for score, sums in unlisted
        if not board.goal.beats(score, lines[0][0]) and data.fits(sums)
    ]
    return with_intervals(board, [*lines, *alike])


def _matched(reports: Sequence[Report], stored: Sequence[StoredScore]) -> list[RowSums | str]:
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
        found.append(_NOT_KEPT if sums is None else sums)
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
        if sums.data != self._winner.data:
            # After the name of the rows comes how they were put into buckets.
            if sums.data.partition("; ")[0] == self._winner.data.partition("; ")[0]:
                return _BUCKETS
            return "which rows were scored"
        if sums.targets and self._targets.setdefault(*sums.targets) != sums.targets[1]:
            return "the rows' targets"
        # Padded targets have no checksum, but a loss weighs each row by its number of tokens.
        checked = sums.targets and self._winner.targets
        if not checked and not np.allclose(sums.weights, self._winner.weights, atol=0):
            return "the rows' weights"
        return None

    def fits(self, sums: RowSums) -> bool:
        return self.difference(sums) is None


def _no_rows(metric: str, lacking: Sequence[tuple[str, str]], total: int, usable: list[str]) -> str:
    name, why = lacking[0]
    more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
    where = "" if len(lacking) == total else f" in the best report of trial {name}{more}"
    instead = f" These metrics can be compared: {', '.join(map(repr, usable))}." if usable else ""
    # A score that is no mean has no value for each row, so predictions would not help.
    way_out = "" if "resample=True" in why else f" {_WAY_OUT}"
    return f"{metric!r} cannot be traced to rows{where}: {why}.{instead}{way_out}"
