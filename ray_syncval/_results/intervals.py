"""Intervals for scores, from their sums in a fixed number of buckets and one paired bootstrap.

Each resample draws the same buckets for all candidates. A score that is no mean is first made into
one by the jackknife.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1024  # A power of two.
# Where each bucket costs a call of the metric, or some noise. More narrow an interval only by 7%.
FEW_BUCKETS = 20
# A slow metric is scored on each two neighbouring runs of those buckets, which costs two scores in
# all. On single runs it would cost one, but rare classes would be missing too often for 95%.
PARTS = 5  # An odd number.
_PAIRS = np.eye(PARTS) + np.roll(np.eye(PARTS), 1, axis=1)
PAIRS_OF_PARTS = [set(np.flatnonzero(e.repeat(FEW_BUCKETS // PARTS)).tolist()) for e in _PAIRS]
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
    # Whether the buckets are groups of rows or the jackknife's, and so may be few.
    coarse: bool = False

    @property
    def draw(self) -> str:
        """Sums for which this is the same can be resampled together, once they are `aligned`."""
        return re.sub(r"; in (batches \w+|parts)", "", self.data)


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


def in_runs(ids: NDArray[Any], buckets: int) -> NDArray[np.int64]:
    """The bucket of each id, if the distinct ids are cut in order into equally long runs."""
    distinct, places = np.unique(ids, return_inverse=True)
    return places * buckets // max(len(distinct), buckets)


def few_buckets_of(ids: NDArray[Any]) -> NDArray[np.int64]:
    """Unlike runs, these are known before all the ids are, and are not equally large."""
    return (scrambled(ids) % FEW_BUCKETS).astype(np.int64)


def summed(buckets: NDArray[np.int64], values: Floats) -> Floats:
    return np.asarray(np.bincount(buckets, values, BUCKETS), dtype=np.float64)


def sums_of(values: Floats) -> RowSums:
    """One score for each row, in the buckets that a pass would have kept."""
    indices = np.arange(len(values), dtype=np.int64)
    buckets = buckets_of(slots_of(indices, scrambled(indices)))
    return RowSums(summed(buckets, values), summed(buckets, np.ones(len(values))), len(values))


def jackknife_sums(score: float, left_out: Floats, rows: Floats) -> tuple[Floats, Floats] | None:
    """Totals and weights whose ratio moves with the buckets as `score` does, to first order.

    `left_out` is the score without each bucket, and `rows` the size of each. For a mean, these are
    its own sums. None if the score rests on a single bucket, so that it has no value without it.
    """
    return _pulled(score, np.where(rows > 0, (score - left_out) * (rows.sum() - rows), 0), rows)


def part_sums(score: float, pairs: Floats, rows: Floats) -> tuple[Floats, Floats] | None:
    """The same, from the score on each of `PAIRS_OF_PARTS` and the size of each part."""
    sizes = _PAIRS @ rows
    # Fewer rows may shift a score, and that is no noise.
    return _pulled(score, np.linalg.solve(_PAIRS, sizes * (pairs - pairs.mean())), rows)


def _pulled(score: float, pull: Floats, rows: Floats) -> tuple[Floats, Floats] | None:
    if not np.isfinite(pull).all():
        return None
    places = np.arange(len(rows))
    return summed(places, pull + rows * (score - pull.sum() / rows.sum())), summed(places, rows)


def aligned(candidates: Sequence[RowSums]) -> Sequence[RowSums]:
    """Sums over different batches of the same rows, merged into a few blocks that all share.

    The blocks end where the largest batches do, and any other batch goes to the block of its
    middle. Rows that so fall into different blocks are unpaired, which only widens an interval.
    """
    if all(each.data == candidates[0].data for each in candidates):
        return candidates
    coarsest = min((each.weights[each.weights > 0] for each in candidates), key=len)
    runs = in_runs(np.arange(len(coarsest)), FEW_BUCKETS)
    ends = np.bincount(runs, coarsest).cumsum()[:-1] / coarsest.sum()

    def merged(sums: RowSums) -> RowSums:
        middles = (sums.weights.cumsum() - sums.weights / 2) / sums.weights.sum()
        totals, weights = (
            summed(ends.searchsorted(middles), p) for p in (sums.totals, sums.weights)
        )
        return replace(sums, totals=totals, weights=weights, coarse=True)

    return list(map(merged, candidates))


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
    error: float = 0.0  # The standard error of the winner's own score, where that is one trial's.


@np.errstate(over="ignore", invalid="ignore")  # A diverged trial's score may be huge.
def estimate(
    candidates: Sequence[RowSums], gaps: Floats, lines: int, sign: float, confidence: float
) -> Estimates:
    """Intervals for the first `lines` candidates, allowing for any candidate having won.

    `gaps` says how much worse each is than the winner, and `sign` is -1 if higher is better.
    Candidate 0 is the winner.
    """
    candidates = aligned(candidates)
    draws = _Draws(candidates, sign, np.random.default_rng(_SEED))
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

    own_gaps = np.where(gaps[:lines] <= noise, 0, gaps[:lines])
    low, high = _intervals(shifts, own_gaps, spreads[:lines], draws.widening(), confidence)

    # The winner's own score on the rows left out averages to its score on all of them, so
    # subtracting it removes most of the resampling noise and none of the correction.
    excess = draws.left_out(candidates, picked) - draws.left_out(candidates, picked * 0)
    excess = excess[np.isfinite(excess)]
    optimism = float(excess.mean()) if len(excess) else 0.0
    (error,) = _spread_at_any_scale(np.nan_to_num(winner))
    return Estimates(
        low, high, optimism if optimism > noise else 0.0, error if error > noise else 0
    )


@np.errstate(over="ignore", invalid="ignore")
def estimate_repeats(
    scores: Floats, sums: Sequence[Sequence[Sequence[RowSums]]], sign: float, confidence: float
) -> Estimates:
    """Intervals for configs, each scored by the mean of its repeats. The first is the winner.

    `scores` has a line for each config, in order, and a column for each repeat. `sums` has the
    sums of the trials behind each of these, and is empty if they are not known.
    """
    random = np.random.default_rng(_SEED)
    configs, repeats = scores.shape
    by_data: dict[str, list[tuple[int, float, RowSums]]] = {}
    for config, cells in enumerate(sums):
        for cell in cells:
            for each in cell:
                by_data.setdefault(each.draw, []).append((config, 1 / repeats / len(cell), each))
    # Seeds are scored on the same rows and share a draw. Each fold has its own.
    plain, widened = np.zeros((2, configs, RESAMPLES))
    for trials in by_data.values():
        owners, shares, own = zip(*trials, strict=True)
        draws = _Draws(paired := aligned(own), sign, random)
        widening = draws.widening()
        for start in range(0, len(trials), _CHUNK):
            part = slice(start, start + _CHUNK)
            moved = np.nan_to_num(draws.shifts(paired[part])) * np.array(shares[part])[:, None]
            np.add.at(plain, list(owners[part]), moved)
            np.add.at(widened, list(owners[part]), moved * widening)
    # The most that luck can have added. Rivals with a diverged repeat would suggest far more.
    most = np.sqrt(2 * np.log(configs) * (plain[0].var() + scores[0].var()))
    errors, freedom = _errors_of_repeats(scores)
    noise = errors[:, None] * random.standard_normal((configs, RESAMPLES))
    plain += noise
    widened += noise * _student(freedom, random)

    gaps = sign * (scores.mean(1) - scores[0].mean())
    spread, unit = _spread_at_any_scale(widened - widened[0]), np.abs(scores[0]).mean() or 1.0
    shifts = ((widened - widened[0]) / unit).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)
    low, high = _intervals(shifts.astype(np.float32), gaps, spread, 1.0, confidence)
    picked = (gaps[:, None] + plain).argmin(0)
    luck = np.fmin((plain[0] - plain[picked, np.arange(RESAMPLES)]).mean(), most)
    return Estimates(low, high, max(float(luck), 0.0))


def _errors_of_repeats(scores: Floats) -> tuple[Floats, int]:
    """Each config's standard error from the spread of its repeats, and the degrees of freedom.

    What a repeat adds to all configs alike, as a hard fold does, is no error of their gaps. A few
    repeats say little about one config's spread, so it counts as at least that of the better half.
    """
    configs, repeats = scores.shape
    pooled = min(configs, max(3, configs // 2))
    if pooled == 1 or repeats == 1:
        return np.zeros(configs), 1
    rest = scores - scores[:pooled].mean(0)
    own = rest.var(1, ddof=1) * pooled / (pooled + np.where(np.arange(configs) < pooled, -1, 1))
    return np.sqrt(np.maximum(own, own[:pooled].mean()) / repeats), (pooled - 1) * (repeats - 1)


def _student(freedom: float, random: np.random.Generator) -> Floats:
    """For each resample, the factor that makes normal noise into Student's t."""
    return np.sqrt(freedom / random.chisquare(freedom, RESAMPLES))


class _Draws:
    """How often each resample holds each bucket."""

    def __init__(
        self, candidates: Sequence[RowSums], sign: float, random: np.random.Generator
    ) -> None:
        used = np.zeros(len(candidates[0].weights), dtype=bool)
        for each in candidates:
            used |= each.weights != 0
        self._used, self._sign, self._random, self._first = used, sign, random, candidates[0]
        size = int(used.sum())
        drawn = random.integers(size, size=(RESAMPLES, size))
        drawn += size * np.arange(RESAMPLES)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=drawn.size)
        self._counts = counts.reshape(drawn.shape).astype(np.float64)

    def widening(self) -> Floats | float:
        """What makes up for the spread being known from few buckets, of unequal weight."""
        if not self._first.coarse:
            return 1.0
        weights = self._first.weights
        freedom = max(weights.sum() ** 2 / (weights**2).sum() - 1, 1)
        widening: Floats = np.sqrt(1 + 1 / freedom) * _student(freedom, self._random)
        return widening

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


def _intervals(
    shifts: Shifts, gaps: Floats, spread: Floats, widening: Floats | float, confidence: float
) -> tuple[Floats, Floats]:
    """Around each of `gaps`, the bounds that its standardized gaps to all rivals keep to at once.

    These are unconstrained multiple comparisons with the best (Edwards and Hsu). The truly best
    line stays within them against every rival, and so against whichever has won. With two
    candidates they give the percentile interval.
    """
    lines = len(gaps)
    count = min(lines, max(_MOST_PAIRS // len(shifts), 8))
    measured = np.unique(np.linspace(0, lines - 1, count).round().astype(int))
    extremes = np.array([_extremes(shifts, line) for line in measured]) * np.float32(widening)
    tail = (1 - confidence) / 2
    lows, highs = np.quantile(extremes[:, 0], tail, 1), np.quantile(extremes[:, 1], 1 - tail, 1)
    # The values differ little between lines. In a large sweep the rest take the widest found.
    below, above = np.full(lines, lows.min(), float), np.full(lines, highs.max(), float)
    below[measured], above[measured] = lows, highs
    low, high = gaps + below * spread, gaps + above * spread
    # An end that lies on 0, as it can with scores of 0 and 1, must not miss it by rounding.
    low[np.abs(low) <= _SHIFT_ROUNDING * spread] = 0
    return low, high


def _extremes(shifts: Shifts, line: int) -> tuple[Shifts, Shifts]:
    """For each resample, the lowest and the highest of a line's standardized gaps to its rivals."""
    lowest, highest = np.zeros((2, RESAMPLES), dtype=np.float32)
    least = _SHIFT_ROUNDING * _spread(shifts[line : line + 1])
    for start in range(0, len(shifts), _RIVALS_AT_ONCE):
        gaps = shifts[line] - shifts[start : start + _RIVALS_AT_ONCE]
        spread = _spread(gaps)
        gaps /= np.where(spread > least, spread, np.float32(np.inf))[:, None]
        np.minimum(lowest, gaps.min(0), out=lowest)
        np.maximum(highest, gaps.max(0), out=highest)
    return lowest, highest
