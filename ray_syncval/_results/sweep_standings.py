"""The standings of a sweep: matches Tune's reports to the row sums that its workers stored."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ray_syncval._base.errors import describe
from ray_syncval._base.log import logger
from ray_syncval._results.buckets import RowSums
from ray_syncval._results.caveats import summarize
from ray_syncval._results.ranking import best_report
from ray_syncval._results.reports import Report, ScoredTrial
from ray_syncval._results.row_files import StoredRows, StoredScore, read_rows
from ray_syncval._results.selection import Goal
from ray_syncval._results.standings import Line, Standings, leaderboard, with_intervals
from ray_syncval._results.stored import Results

_READERS = 8  # On an object store, most of the time goes in waiting.
# Each takes 16 KiB, and a driver that runs out of memory at the end would lose its results.
_MOST_REPORTS_UNASKED = 50_000
_NOT_KEPT = (
    "no rows were stored for it. They are kept for the scores of `validate` and `val_metrics` "
    "under our trainers, but not for a number that the loop or a framework worked out "
    "(`self.log`), with keep_rows=False, or by an earlier version of ray_syncval"
)
_ONLY_RECORD = (
    "Tune's snapshot could not be read, so only the report that SyncValCallback recorded is known, "
    "and not its rivals. If the config holds your own classes or functions, run this where they "
    "can be imported."
)
_WAY_OUT = (
    "For other scores, get one for each row with evaluate(..., predictions=path), and pass "
    "compare({name: scores}, mode=...)."
)


def scored_trials(found: Results, goal: Goal) -> list[ScoredTrial]:
    """In the order in which equal scores win: as in `best_result`, saved first, then earliest."""

    def precedence(trial: ScoredTrial) -> tuple[bool, float, int]:
        best = trial.best
        return (best.saved is None, best.time, best.iteration or 0) if best else (True, 0, 0)

    trials = sorted((ScoredTrial(trial, goal) for trial in found.trials), key=precedence)
    if not any(trial.best for trial in trials):
        best_report(found, goal)  # It raises, and says which names were reported.
    return trials


def standings_of_sweep(trials: Sequence[ScoredTrial], goal: Goal, confidence: float) -> Standings:
    board = leaderboard(goal, confidence, [_line(trial) for trial in trials])
    by_name = {trial.name: trial for trial in trials}
    ranked = [by_name[line.name] for line in board.lines]
    notes = summarize([(trial.stored.fs, trial.stored.path) for trial in ranked], [goal.metric])
    if board.lines[0].checkpoint is None and any(trial.stored.saved for trial in trials):
        notes.append(
            "The winning report has no checkpoint, so `best_result` returns another. "
            f"SyncValCallback({goal.metric!r}, {goal.mode!r}) keeps the best from being deleted."
        )
    board = replace(board, notes=notes)
    if all(trial.stored.history is None for trial in trials):
        return replace(board, why_not=_ONLY_RECORD)
    return _compared(board, [trial for trial in ranked if trial.best])


def closing_remark(read: Callable[[], Results], goal: Goal) -> str:
    """A sentence for the end of a sweep, or "" if there is none to give. It never raises."""
    try:
        trials = scored_trials(read(), goal)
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


def _line(trial: ScoredTrial) -> Line:
    best = trial.best
    if best is None:
        return Line(trial.name, None, config=trial.config(None))
    checkpoint = best.saved.location() if best.saved else None
    return Line(trial.name, best.score, best.iteration, trial.config(best), checkpoint)


def _compared(board: Standings, trials: Sequence[ScoredTrial]) -> Standings:
    metric = board.goal.metric

    def read(trial: ScoredTrial) -> StoredRows:
        return read_rows(trial.stored.fs, trial.stored.path, metric)

    try:
        with ThreadPoolExecutor(_READERS) as pool:
            stored = list(pool.map(read, trials))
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

    data = _Data(lines[0][1])
    for trial, (_, sums) in zip(trials, lines, strict=True):
        if difference := data.difference(sums):
            why_not = (
                f"The trials were scored on different data: trial {trial.name} differs from those "
                f"above it in {difference}. Seed the split, and score every trial on the same rows."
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


class _Data:
    """The data on which the winner was scored."""

    def __init__(self, winner: RowSums) -> None:
        self._winner = winner
        # By shape, since padding to the longest row of a batch gives the same rows another.
        self._targets: dict[str, str] = {}

    def difference(self, sums: RowSums) -> str | None:
        if sums.rows != self._winner.rows:
            return f"the number of rows ({sums.rows:,} against {self._winner.rows:,})"
        if sums.data != self._winner.data:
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
    return f"{metric!r} cannot be traced to rows{where}: {why}.{instead} {_WAY_OUT}"
