"""Metrics that are fed in a way that makes the score depend on the batch size."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy, MulticlassAUROC

from ray_syncval import Mean, validate
from tests.helpers import logged

# In batches of 2, the last batch of each could be probabilities.
BINARY = torch.tensor([-2.0, 0.2, 3.0, -1.0, 0.3]), torch.tensor([0, 0, 1, 0, 1])
CLASSES = torch.tensor([[-2.0, 0, 1], [3, 1, 0], [0.2, 0.1, 0.4]]), torch.tensor([2, 0, 1])


def on_two_ranks(ranks, rows, metric):
    """The score, and what any rank logged."""

    def job(rank):
        with logged() as messages:
            found = validate(nn.Identity(), DataLoader(TensorDataset(*rows), 2), {"m": metric})
        return found["m"], messages

    (score, first), (_, second) = ranks.run(2, job)
    return score, " ".join(first + second)


@pytest.mark.parametrize(
    ("rows", "metric", "warning"),
    [
        (BINARY, BinaryAUROC(), "BinaryAUROC is off"),
        (BINARY, MetricCollection([BinaryAUROC()]), "BinaryAUROC is off"),
        (CLASSES, MulticlassAUROC(3), "MulticlassAUROC is off"),
        (BINARY, (MeanMetric(), lambda output, _: output.mean()), "mean of batch means"),
        (CLASSES, Mean(lambda output, _: output.mean(0)), "mean of batch means"),
    ],
)
def test_it_gets_a_warning(ranks, rows, metric, warning):
    assert warning in on_two_ranks(ranks, rows, metric)[1]


@pytest.mark.parametrize(
    ("rows", "metric", "expected"),
    [
        (BINARY, (BinaryAUROC(), lambda output, target: (output.sigmoid(), target)), 1.0),
        (CLASSES, MulticlassAccuracy(3, average="micro"), 2 / 3),
        (BINARY, (MeanMetric(), lambda output, target: (output.mean(), len(target))), 0.1),
        (BINARY, (MeanMetric(), lambda output, _: output), 0.1),
        (CLASSES, Mean(lambda output, _: output), 3.7 / 9),
    ],
)
def test_the_right_way_gets_none(ranks, rows, metric, expected):
    assert on_two_ranks(ranks, rows, metric) == (pytest.approx(expected, abs=1e-6), "")
