"""Intervals for means over rows: sums in a fixed number of buckets, and one paired bootstrap.

Each resample draws the same buckets for all candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1024  # A power of two.
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class RowSums:
    """One score in parts: it is the sum of `totals` over the sum of `weights`."""

    totals: Floats
    weights: Floats
    rows: int
    data: str = ""  # Names the indices that were scored.
    # The shape of a row's target and a checksum of all targets, where they have a fixed shape.
    targets: tuple[str, str] | None = None


def scrambled(indices: NDArray[Any]) -> NDArray[np.uint64]:
    """A 64-bit hash of each index (SplitMix64). Stored sweeps depend on it, so it never changes."""
    bits: NDArray[np.uint64] = indices.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def _bucket_of(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    # With `index % BUCKETS`, data sorted by class would put the same mix into every bucket, and
    # resampling the buckets would miss that part of the noise.
    return hashes.view(np.int64) & (BUCKETS - 1)


_BUCKET_OF_SLOT = np.concatenate([_bucket_of(scrambled(np.arange(BUCKETS))), np.arange(BUCKETS)])


def slots_of(indices: NDArray[np.int64], hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Where rows are summed until all are known: a low index alone, and any other by its hash."""
    return np.where(indices.view(np.uint64) < BUCKETS, indices, BUCKETS + _bucket_of(hashes))


def buckets_of(slots: NDArray[Any]) -> NDArray[np.int64]:
    """The buckets of all a pass's slots. With only low indices, each row has one of its own."""
    return _BUCKET_OF_SLOT[slots] if slots.max() >= BUCKETS else slots.astype(np.int64)


def summed(buckets: NDArray[np.int64], values: Floats) -> Floats:
    return np.asarray(np.bincount(buckets, values, BUCKETS), dtype=np.float64)


def sums_of(values: Floats) -> RowSums:
    """One score for each row, in the buckets that a pass would have kept."""
    indices = np.arange(len(values), dtype=np.int64)
    buckets = buckets_of(slots_of(indices, scrambled(indices)))
    return RowSums(summed(buckets, values), summed(buckets, np.ones(len(values))), len(values))


# Here lower is better, and candidate 0 is the winner.
RESAMPLES = 2000
_SEED = 0
# Candidates that are resampled at once, and rivals that are standardized at once.
_CHUNK = 512
_RIVALS_AT_ONCE = 64
# The most pairs of candidates for which critical values are worked out.
_MOST_PAIRS = 250_000
# Relative differences below these are rounding: of sums in float64, and of shifts in float32.
_ROUNDING = 1e-12
_SHIFT_ROUNDING = 1e-5
# In units of the winner's score. The squares of a diverged trial's shifts would overflow float32.
_LARGEST_SHIFT = 1e15

Shifts = NDArray[np.float32]


class Estimates(NamedTuple):
    low: Floats  # For each line, the ends of the interval for its gap to the winner.
    high: Floats
    optimism: float  # How much better the winner looks for having been picked.
    error: float  # The standard error of the winner's own score.


def estimate(
    candidates: Sequence[RowSums], gaps: Floats, lines: int, sign: float, confidence: float
) -> Estimates:
    """Intervals for the first `lines` candidates, allowing for any candidate having won.

    `gaps` says how much worse each is than the winner, and `sign` is -1 if higher is better.
    """
    used = np.zeros(len(candidates[0].weights), dtype=bool)
    for each in candidates:
        used |= each.weights != 0
    draws = _Draws(used, sign)
    winner = draws.shifts(candidates[:1])
    shifts = np.empty((len(candidates), RESAMPLES), dtype=np.float32)
    lead, picked = np.zeros(RESAMPLES), np.zeros(RESAMPLES, dtype=np.intp)
    spreads = np.empty(len(candidates))
    size = np.abs(candidates[0].totals).sum() / abs(candidates[0].weights.sum())
    noise, unit = _ROUNDING * size, size or 1.0
    for start in range(0, len(candidates), _CHUNK):
        part = slice(start, start + _CHUNK)
        own = draws.shifts(candidates[part]) - winner
        own[np.abs(own) <= noise] = 0
        drawn = np.where(np.isnan(own), np.inf, own + gaps[part, None])
        best = drawn.min(0)
        better = best < lead - noise
        lead[better], picked[better] = best[better], start + drawn.argmin(0)[better]
        own[np.isnan(own)] = 0
        spreads[part] = _spread_at_any_scale(own)
        shifts[part] = (own / unit).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)

    below, above = _critical_values(shifts, lines, confidence)
    spread = spreads[:lines]
    own_gaps = np.where(gaps[:lines] <= noise, 0, gaps[:lines])
    low, high = own_gaps + below * spread, own_gaps + above * spread
    # An end that lies on 0, as it can with scores of 0 and 1, must not miss it by rounding.
    low[np.abs(low) <= _SHIFT_ROUNDING * spread] = 0

    # The winner's own score on the rows left out averages to its score on all of them, so
    # subtracting it removes most of the resampling noise and none of the correction.
    excess = draws.left_out(candidates, picked) - draws.left_out(candidates, picked * 0)
    excess = excess[np.isfinite(excess)]
    optimism = float(excess.mean()) if len(excess) else 0.0
    (error,) = _spread_at_any_scale(np.nan_to_num(winner))
    return Estimates(
        low, high, optimism if optimism > noise else 0.0, error if error > noise else 0
    )


class _Draws:
    """How often each resample holds each bucket."""

    def __init__(self, used: NDArray[np.bool_], sign: float) -> None:
        self._used, self._sign = used, sign
        size = int(used.sum())
        drawn = np.random.default_rng(_SEED).integers(size, size=(RESAMPLES, size))
        drawn += size * np.arange(RESAMPLES)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=drawn.size)
        self._counts = counts.reshape(drawn.shape).astype(np.float64)

    def shifts(self, candidates: Sequence[RowSums]) -> Floats:
        """By candidate and resample, how far the score moves. NaN if no weight was drawn."""
        totals = np.stack([each.totals[self._used] for each in candidates])
        weights = np.stack([each.weights[self._used] for each in candidates])
        scores = totals.sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        moved = (self._sign * (totals - scores * weights)) @ self._counts.T
        if (weights == weights[0]).all():
            weights = weights[:1]
        return _ratio(moved, weights @ self._counts.T)

    def left_out(self, candidates: Sequence[RowSums], picked: NDArray[np.intp]) -> Floats:
        """For each resample, its picked candidate's score on the buckets that were not drawn."""
        scores = np.empty(RESAMPLES)
        for number in np.unique(picked):
            each, its = candidates[number], picked == number
            rest = (self._counts[its] == 0).astype(np.float64)
            scores[its] = _ratio(rest @ each.totals[self._used], rest @ each.weights[self._used])
        return self._sign * scores


def _ratio(totals: Floats, weights: Floats) -> Floats:
    return totals / np.where(weights == 0, np.nan, weights)


def _spread_at_any_scale(shifts: Floats) -> Floats:
    scale = np.abs(shifts).max(1, initial=np.finfo(np.float64).tiny)
    spread: Floats = scale * np.linalg.norm(shifts / scale[:, None], axis=1) / np.sqrt(RESAMPLES)
    return spread


def _spread(shifts: Shifts) -> Shifts:
    spread: Shifts = np.sqrt(np.einsum("ij,ij->i", shifts, shifts) / RESAMPLES)
    return spread


def _critical_values(shifts: Shifts, lines: int, confidence: float) -> tuple[Floats, Floats]:
    """For each line, the bounds that its standardized gaps to all rivals keep to at once.

    These are unconstrained multiple comparisons with the best (Edwards and Hsu). The truly best
    line stays within them against every rival, and so against whichever has won. With two
    candidates they give the percentile interval.
    """
    count = min(lines, max(_MOST_PAIRS // len(shifts), 8))
    measured = np.unique(np.linspace(0, lines - 1, count).round().astype(int))
    found = np.array([_bounds(shifts, line, (1 - confidence) / 2) for line in measured])
    # The values differ little between lines. In a large sweep the rest take the widest found.
    below, above = np.full(lines, found[:, 0].min()), np.full(lines, found[:, 1].max())
    below[measured], above[measured] = found.T
    return below, above


def _bounds(shifts: Shifts, line: int, tail: float) -> tuple[float, float]:
    lowest, highest = np.zeros((2, RESAMPLES), dtype=np.float32)
    least = _SHIFT_ROUNDING * _spread(shifts[line : line + 1])
    for start in range(0, len(shifts), _RIVALS_AT_ONCE):
        gaps = shifts[line] - shifts[start : start + _RIVALS_AT_ONCE]
        spread = _spread(gaps)
        gaps /= np.where(spread > least, spread, np.float32(np.inf))[:, None]
        np.minimum(lowest, gaps.min(0), out=lowest)
        np.maximum(highest, gaps.max(0), out=highest)
    return float(np.quantile(lowest, tail)), float(np.quantile(highest, 1 - tail))
