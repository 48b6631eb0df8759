"""Any split of any batches over 1 to 64 simulated ranks gives the same bits."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryF1Score

from ray_syncval import Collect, Mean, Sum, validate
from ray_syncval._base.exact import compress, exact_sum
from ray_syncval._metrics import totals
from tests.helpers import on_simulated_ranks

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
FINITE = st.floats(-1e300, 1e300)


@st.composite
def splits(draw, values):
    """Batches of values, the rank of each batch, and the number of ranks."""
    size = draw(st.integers(1, 64))
    batch = st.tuples(st.lists(values, min_size=1, max_size=4), st.integers(0, size - 1))
    batches, owners = zip(*draw(st.lists(batch, min_size=1, max_size=20)), strict=True)
    return batches, owners, size


def split_and_whole(metrics, batches, owners, size):
    return (
        on_simulated_ranks(metrics, batches, owners, size),
        on_simulated_ranks(metrics, batches, [0] * len(batches), 1),
    )


@seeded
@given(st.lists(FINITE, max_size=30))
def test_sums_are_those_of_exact_fractions(terms):
    true = sum(map(Fraction, terms))
    assert exact_sum(terms) == float(true)
    assert sum(map(Fraction, compress(terms))) == true


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([1e308, 1e308, -1e308], 1e308),
        ([1e308, 1e308], math.inf),
        ([1e308, 1e308, -math.inf], -math.inf),
        ([math.inf, -math.inf], math.nan),
        ([1.0, math.nan], math.nan),
        ([2**70, 1], 2**70 + 1),
    ],
)
def test_the_edges_of_the_float_range(terms, expected):
    assert repr(exact_sum(terms)) == repr(exact_sum(compress(terms))) == repr(expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded
@given(splits(st.one_of(st.floats(-1e30, 1e30), st.floats())))
def test_our_metrics_and_losses_have_the_same_bits_in_any_split(split):
    rows, owners, size = split
    tensors = [torch.tensor(batch, dtype=torch.float64) for batch in rows]
    metrics = {
        "loss": nn.L1Loss(),
        "sum": Sum(lambda output, _: output),
        "mean": Mean(lambda output, _: output),
        "scalar": Mean(lambda output, _: output.mean(), weight=lambda output, _: len(output)),
        "rows": Collect(lambda output, _: output),
    }
    found, whole = split_and_whole(metrics, [(t, t / 3) for t in tensors], owners, size)
    assert repr(found) == repr(whole)
    assert repr(found["rows"]) == repr([row for batch in rows for row in batch])


@seeded
@given(splits(FINITE))
def test_the_batches_sums_are_added_without_any_rounding(split):
    rows, owners, size = split
    batches = [(batch[0], None) for batch in rows]
    found = on_simulated_ranks({"sum": Sum(lambda value, _: value)}, batches, owners, size)
    assert found == {"sum": float(sum(Fraction(value) for value, _ in batches))}


@settings(seeded, max_examples=20)
@given(splits(st.tuples(st.floats(0, 1, width=32), st.integers(0, 1))))
def test_torchmetrics_counts_have_the_same_bits_and_sums_agree_to_1e_12(split):
    rows, owners, size = split
    batches = [tuple(map(torch.tensor, zip(*batch, strict=True))) for batch in rows]
    metrics = {"f1": BinaryF1Score(), "mse": MeanSquaredError()}
    found, whole = split_and_whole(metrics, batches, owners, size)
    score, target = np.concatenate(rows).T
    hits, claims = ((score > 0.5) * target).sum(), (score > 0.5).sum() + target.sum()
    assert found["f1"] == whole["f1"] == pytest.approx(2 * hits / max(claims, 1), rel=1e-15)
    assert found["mse"] == pytest.approx(((score - target) ** 2).mean(), rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_totals_are_not_kept_in_the_output_s_precision(dtype):
    batches = [(torch.tensor(rows, dtype=dtype),) * 2 for rows in ([2.0**15] * 2**10 + [1], [1.0])]
    metrics = {
        "sum": Sum(lambda output, _: output),
        "mse": (MeanSquaredError(), lambda output, _: (output, output * 0)),
    }
    assert validate(nn.Identity(), batches, metrics) == {
        "sum": 2**25 + 2,
        "mse": (2**40 + 2) / 1026,
    }


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(totals, "_FOLD_EVERY", 16)
    metrics = {"loss": nn.L1Loss(), "sum": Sum(lambda o, _: o), "mse": MeanSquaredError()}
    used = []

    def batches():
        for number in range(701):
            if number == 50:
                tracemalloc.start()
            if number in (100, 700):
                used.append(tracemalloc.get_traced_memory()[0])
            yield torch.tensor([number / 7]), torch.zeros(1)

    try:
        validate(nn.Identity(), batches(), metrics)
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 600 * 8  # Less than a pointer a batch.
