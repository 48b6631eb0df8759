"""How often the 95% intervals hold, in simulated sweeps whose true scores are known.

Each sweep has four close candidates, of which the first is the best, and a clearly worse one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from benchmarks.harness.findings import Findings, Target
from ray_syncval._results.intervals import (
    BUCKETS,
    FEW_BUCKETS,
    PAIRS_OF_PARTS,
    PARTS,
    Estimates,
    RowSums,
    estimate,
    estimate_repeats,
    few_buckets_of,
    in_runs,
    jackknife_sums,
    part_sums,
    summed,
    sums_of,
)

_ROWS = 400
_POSITIVE = 0.3
# How far apart each candidate puts the two classes, in standard deviations.
_SEPARATIONS = np.array([1.5, 1.48, 1.45, 1.4, 0.3])
_LOSSES = np.array([0.0, 0.005, 0.01, 0.03, 0.6])
# The true losses, the candidates from the best seen, and the intervals in that order.
Sweep = tuple[np.ndarray, np.ndarray, Estimates]


def _of_rows(truth: np.ndarray, sums: list[RowSums]) -> Sweep:
    scores = np.array([each.totals.sum() / each.weights.sum() for each in sums])
    order = scores.argsort(kind="stable")
    gaps = scores[order] - scores.min()
    return truth, order, estimate([sums[i] for i in order], gaps, len(sums), 1, 0.95)


def _classifiers(
    random: np.random.Generator, truth: np.ndarray, loss: Callable, in_parts: bool = False
) -> Sweep:
    labels = random.random(_ROWS) < _POSITIVE
    shared = random.normal(0, 0.8, _ROWS)
    buckets = few_buckets_of(np.arange(_ROWS))
    sums = []
    for separation in _SEPARATIONS:
        outputs = separation * (labels - 0.5) + shared + random.normal(0, 0.6, _ROWS)
        kept = [buckets != bucket for bucket in range(FEW_BUCKETS)]
        sizes, sums_from = np.bincount(buckets).astype(float), jackknife_sums
        if in_parts:
            kept = [np.isin(buckets, [*each]) for each in PAIRS_OF_PARTS]
            sizes, sums_from = sizes.reshape(PARTS, -1).sum(1), part_sums
        scores = np.array([loss(outputs[each], labels[each]) for each in kept])
        parts = sums_from(loss(outputs, labels), scores, sizes)
        sums.append(RowSums(*parts, _ROWS, coarse=True))
    return _of_rows(truth, sums)


def _f1(random: np.random.Generator) -> Sweep:
    def loss(outputs: np.ndarray, labels: np.ndarray) -> float:
        return -2 * (labels & (outputs > 0)).sum() / (labels.sum() + (outputs > 0).sum())

    recall = norm.cdf(_SEPARATIONS / 2)
    predicted = _POSITIVE * recall + (1 - _POSITIVE) * (1 - recall)
    return _classifiers(random, -2 * _POSITIVE * recall / (_POSITIVE + predicted), loss)


def _auroc(random: np.random.Generator, in_parts: bool = False) -> Sweep:
    def loss(outputs: np.ndarray, labels: np.ndarray) -> float:
        mean_rank = outputs.argsort().argsort()[labels].mean() + 1
        return -(mean_rank - (labels.sum() + 1) / 2) / (~labels).sum()

    return _classifiers(random, -norm.cdf(_SEPARATIONS / np.sqrt(2)), loss, in_parts)


def _patients(random: np.random.Generator) -> Sweep:
    """12 patients of unequal size, each of whom suits some candidates more than others."""
    patients = np.repeat(np.arange(12), random.integers(10, 60, 12))
    sums = []
    for level in _LOSSES:
        losses = level + random.normal(0, 0.15, 12)[patients] + random.normal(0, 0.2, len(patients))
        weights = summed(patients, np.ones(len(patients)))
        sums.append(RowSums(summed(patients, losses), weights, len(patients), coarse=True))
    return _of_rows(_LOSSES, sums)


def _batches(random: np.random.Generator, sizes: list[int]) -> Sweep:
    """One mean for each batch, as frameworks log it. Rows differ more than candidates do."""
    hardness, sums = random.normal(0, 0.5, _ROWS), []
    for level, size in zip(_LOSSES, random.permutation(sizes), strict=True):
        batches = in_runs(np.arange(_ROWS) // size, BUCKETS)
        parts = level + hardness + random.normal(0, 0.3, _ROWS), np.ones(_ROWS)
        totals, weights = (summed(batches, part) for part in parts)
        sums.append(RowSums(totals, weights, _ROWS, f"; in batches {size}", coarse=True))
    return _of_rows(_LOSSES, sums)


def _repeats(random: np.random.Generator, spreads: list[float], *, folds: bool) -> Sweep:
    """Three repeats. A config suits some rows, and each training is luckier or less so."""
    suits = random.normal(0, 0.5, (len(_LOSSES), 3 if folds else 1, _ROWS))
    luck = random.normal(0, 1, (len(_LOSSES), 3, 1)) * np.array(spreads)[:, None, None]
    rows = _LOSSES[:, None, None] + suits + luck + random.normal(0, 0.2, (len(_LOSSES), 3, _ROWS))
    if folds:
        rows += random.normal(0, 1, (3, 1))
    order = rows.mean((1, 2)).argsort()
    sums = [[[sums_of(each)] for each in config] for config in rows[order]]
    return _LOSSES, order, estimate_repeats(rows[order].mean(2), sums, 1, 0.95)


CASES: dict[str, Callable[[np.random.Generator], Sweep]] = {
    "F1": _f1,
    "AUROC": _auroc,
    "AUROC in five parts, as for mAP": lambda random: _auroc(random, in_parts=True),
    "12 patients": _patients,
    "Batches of 8 to 50 rows": lambda random: _batches(random, [8, 16, 24, 32, 50]),
    "Only 4 batches": lambda random: _batches(random, [16, 32, 64, 100, 100]),
    "3 seeds": lambda random: _repeats(random, [0.06] * 5, folds=False),
    "3 seeds, the best config 3x as noisy": lambda random: _repeats(
        random, [0.09, 0.03, 0.03, 0.03, 0.03], folds=False
    ),
    "3 folds": lambda random: _repeats(random, [0.06] * 5, folds=True),
}


class Rates(NamedTuple):
    covered: float  # Of the intervals for the gaps to the winner.
    best_tied: float
    bad_left_out: float


def simulate(case: str, sweeps: int) -> Rates:
    random, outcomes = np.random.default_rng(0), []
    for _ in range(sweeps):
        truth, order, found = CASES[case](random)
        gaps = (truth[order] - truth[order[0]])[1:]
        tied = set(order[found.low <= 0])
        covered = (found.low[1:] <= gaps) & (gaps <= found.high[1:])
        outcomes.append((covered.mean(), 0 in tied, len(truth) - 1 not in tied))
    return Rates(*np.mean(outcomes, axis=0))


def run(quick: bool) -> Findings:
    sweeps = 2 if quick else 500
    rates = {case: simulate(case, sweeps) for case in CASES}
    return Findings(
        f"95% intervals in {sweeps} simulated sweeps",
        ["Score", "Intervals that cover", "The true best is tied", "A bad config is left out"],
        [[case, *(f"{rate:.1%}" for rate in each)] for case, each in rates.items()],
        [Target(f"{case}: misses", 100 * (1 - r.covered), 5, "%") for case, r in rates.items()],
    )
