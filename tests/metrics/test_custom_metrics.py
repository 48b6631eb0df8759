"""Users' own torchmetrics: merged exactly, or refused by name."""

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torchmetrics import wrappers

from ray_syncval import SyncValError, validate
from tests.helpers import on_simulated_ranks

# Every rank's first batch is the same, so a test of the merge on those alone would show nothing.
ROWS = [[1.0, 2.0], [1.0, 2.0], [9.0], [4.0, 7.0, 5.0], [3.0]]
BATCHES = [(torch.tensor(rows), torch.zeros(len(rows))) for rows in ROWS]
VALUES = np.concatenate(ROWS)


def on_two_ranks(metric, owners=(0, 1, 1, 0, 0)):
    return on_simulated_ranks({"m": metric}, BATCHES, owners, 2)["m"]


def with_state(default, reduction, update, compute=lambda state: state):
    class Own(tm.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("state", default, dist_reduce_fx=reduction)

        def update(self, output, target):
            self.state = update(self.state, output)

        def compute(self):
            return compute(self.state)

    return Own()


class RootMeanSquare(tm.Metric):
    """The example in docs/metrics.md."""

    def __init__(self):
        super().__init__()
        self.add_state("squares", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, output, target):
        self.squares += ((output - target) ** 2).sum()
        self.count += target.numel()

    def compute(self):
        return (self.squares / self.count).sqrt()


MERGED = {
    "sums": (RootMeanSquare(), np.sqrt((VALUES**2).mean())),
    "a sum that starts above 0": (
        with_state(torch.tensor(100.0), "sum", lambda state, x: state + x.sum()),
        100 + VALUES.sum(),
    ),
    "its own reduction": (
        with_state(torch.tensor(1.0), lambda s: s.prod(0), lambda state, x: state * x.prod()),
        VALUES.prod(),
    ),
    "a tensor that grows": (
        with_state(torch.zeros(0), "cat", lambda state, x: torch.cat([state, x])),
        VALUES,
    ),
    "a list with its own reduction": (
        with_state([], torch.cat, lambda state, x: [*state, x], torch.cat),
        VALUES,
    ),
}


@pytest.mark.parametrize(("metric", "expected"), MERGED.values(), ids=MERGED)
def test_states_are_merged_as_one_process_would_hold_them(metric, expected):
    np.testing.assert_allclose(on_two_ranks(metric), expected, rtol=1e-14)


class Peak(RootMeanSquare):
    def __init__(self):
        super().__init__()
        self.peak = np.zeros(1)

    def update(self, output, target):
        self.peak[0] = max(self.peak[0], output.max())

    def compute(self):
        return self.peak[0]


class Hiding(RootMeanSquare):
    def __init__(self):
        super().__init__()
        self.parts = [tm.MeanSquaredError()]


REFUSED = {
    "BootStrapper": wrappers.BootStrapper(tm.MeanSquaredError()),
    "MinMaxMetric": wrappers.MinMaxMetric(tm.MeanSquaredError()),
    "MetricTracker": wrappers.MetricTracker(tm.MeanSquaredError(), maximize=False),
    "Running": tm.MetricCollection([wrappers.Running(tm.MeanSquaredError())]),
    "Peak.*'peak'": Peak(),
    "Hiding.*ModuleList": Hiding(),
    "Own.*a mean over ranks": with_state(torch.tensor(0.0), "mean", lambda _, x: x.mean()),
    "Own.*on sample batches": with_state(torch.tensor(0.0), None, lambda s, x: s + x.sum()),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_metric_that_cannot_be_merged_is_refused_by_name(words):
    with pytest.raises(SyncValError, match=f"Metric 'm': {words}.*Collect"):
        on_two_ranks(REFUSED[words])


def test_every_rank_reaches_the_same_refusal_when_one_has_all_the_data():
    with pytest.raises(SyncValError, match="'peak'"):
        on_two_ranks(Peak(), owners=[0] * 5)


def test_a_merge_that_loses_the_middle_rank_is_refused():
    metric = with_state(
        torch.tensor(0.0),
        lambda peaks: torch.maximum(peaks[0], peaks[-1]),
        lambda peak, output: torch.maximum(peak, output.max()),
    )
    with pytest.raises(SyncValError, match="on sample batches"):
        on_simulated_ranks({"m": metric}, BATCHES, [0, 0, 1, 2, 2], 3)


def test_one_process_has_nothing_to_merge():
    assert validate(nn.Identity(), BATCHES, {"m": Peak()}) == {"m": 9.0}


def test_a_metric_in_use_for_training_is_neither_read_nor_changed():
    metric = tm.MeanSquaredError()
    metric(torch.tensor([3.0], requires_grad=True), torch.zeros(1))
    assert on_two_ranks(metric) == (VALUES**2).mean()
    assert metric.compute() == 9


def test_a_collection_can_be_the_metrics_even_after_it_has_grouped_its_states():
    metrics = tm.MetricCollection(
        {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(squared=False)}, prefix="val_"
    )
    for _ in range(2):
        metrics.update(*BATCHES[2])
    squares = (VALUES**2).mean()
    expected = pytest.approx({"val_mse": squares, "val_rmse": squares**0.5}, rel=1e-14)
    assert validate(nn.Identity(), BATCHES, metrics) == expected
