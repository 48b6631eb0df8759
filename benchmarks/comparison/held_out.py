"""On real data, the winner's score and `expected` against its score on many held-out rows."""

from itertools import product

import numpy as np
from sklearn.datasets import load_digits
from sklearn.tree import ExtraTreeClassifier
from threadpoolctl import threadpool_limits

from benchmarks.harness.answers import check
from benchmarks.harness.findings import Findings
from ray_syncval import compare

_TRAIN, _HELD_OUT = 400, 1097
_SIZES = (50, 100, 300)
_GRID = list(product([8, 16, 24, 40, 64], [1, 2], [6, 7, 8, 10, None]))


def _split(inputs: np.ndarray, labels: np.ndarray, seed: int) -> list[list[float]]:
    """For each size of validation set: the three scores, the ties, and if the best is in them."""
    train, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [_TRAIN])
    right = []
    for number, (features, leaf, depth) in enumerate(_GRID):
        tree = ExtraTreeClassifier(
            max_features=features, min_samples_leaf=leaf, max_depth=depth, random_state=number
        )
        right.append(tree.fit(inputs[train], labels[train]).predict(inputs[rest]) == labels[rest])
    truth = [each[-_HELD_OUT:].mean() for each in right]
    found = []
    for size in _SIZES:
        result = compare({n: each[:size] for n, each in enumerate(right)}, mode="max")
        raw = result.table["score"][0].as_py()
        check("compare", {"best": raw}, {"best": max(each[:size].mean() for each in right)})
        covered = np.argmax(truth) in result.tied
        found.append([raw, result.expected, truth[result.winner], len(result.tied), covered])
    return found


def run(quick: bool) -> Findings:
    splits = 2 if quick else 100
    inputs, labels = load_digits(return_X_y=True)
    with threadpool_limits(1):
        means = np.mean([_split(inputs, labels, seed) for seed in range(splits)], axis=0)
    return Findings(
        f"Accuracy of the best of {len(_GRID)} trees on digits, over {splits} splits",
        ["Validation rows", "Winner's score", "`expected`", "Held out", "Tied", "Best is tied"],
        [
            [size, *(f"{score:.3f}" for score in scores), f"{tied:.0f}", f"{covered:.0%}"]
            for size, (*scores, tied, covered) in zip(_SIZES, means, strict=True)
        ],
    )
