"""Who won, who is tied and what to expect, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from ray_syncval._base.errors import SetupError, SyncValError
from ray_syncval._results.bootstrap import estimate
from ray_syncval._results.buckets import Floats, RowSums, sums_of
from ray_syncval._results.selection import Goal, finite

# Further out, too few resamples fall in a tail to place its end.
_HIGHEST_CONFIDENCE = 0.995
_FEW_ROWS = 30
# In standard errors of its score. Luck among a million equal candidates is worth five.
_MOST_LUCK = 10


@dataclass(frozen=True)
class Line:
    """A trial's best report, or one entry of a mapping."""

    name: Any
    score: float | None
    iteration: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # Flat.
    checkpoint: str | None = None
    gap: float | None = None  # How much worse than the winner it scored.
    interval: tuple[float, float] | None = None
    tied: bool | None = None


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
        return replace(board, why_not="One row cannot show how much the scores vary.")
    count = sum(line.score is not None for line in board.lines)
    with np.errstate(over="ignore", invalid="ignore"):  # A diverged trial's score may be huge.
        found = estimate(sums, sign * (np.array(scores) - scores[0]), count, sign, board.confidence)
    lines = [
        replace(line, interval=(low, high), tied=low <= 0)
        for line, low, high in zip(
            board.lines, found.low.tolist(), found.high.tolist(), strict=False
        )
    ]
    lines += [replace(line, tied=False) for line in board.lines[count:]]
    notes = [f"With only {rows} rows, the intervals are too narrow."] if rows < _FEW_ROWS else []
    if found.optimism > _MOST_LUCK * found.error > 0:
        notes.append(
            "The expected score may be far too gloomy. It comes from rivals that are close to the "
            "winner on most rows and far worse on a few. Score the winner on test data."
        )
    return replace(
        board,
        lines=lines,
        expected=scores[0] + sign * found.optimism,
        rows=rows,
        candidates=len(candidates),
        notes=[*board.notes, *notes],
    )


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
