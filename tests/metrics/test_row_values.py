"""What an observer learns of each row's part in a score."""

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

from ray_syncval import Collect, Mean, Sum
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer

OUTPUT = torch.tensor([[1.0, 2.0], [0.0, 4.0], [3.0, 1.0]])
TARGET = torch.tensor([0, 1, 1])
LOSSES = np.log(np.exp(OUTPUT.numpy()).sum(1)) - [1, 4, 1]


def observed(metric, rows=range(3)):
    scorer, seen = Scorer({"m": metric}, None), []
    assert scorer.observe_rows("m", lambda *parts: seen.append(parts))
    scorer.update(BatchPosition((0, 0), rows), OUTPUT, TARGET)
    (parts,) = seen
    return parts


@pytest.mark.parametrize("rows", [range(3), None])
@pytest.mark.parametrize(
    ("metric", "totals", "weights"),
    [
        (nn.CrossEntropyLoss(), LOSSES, [1, 1, 1]),
        (nn.CrossEntropyLoss(ignore_index=0), LOSSES * [0, 1, 1], [0, 1, 1]),
        (nn.CrossEntropyLoss(torch.tensor([2.0, 3.0])), LOSSES * [2, 3, 3], [2, 3, 3]),
        ((nn.L1Loss(), lambda output, _: (output, output * 0)), [3, 4, 4], [2, 2, 2]),
        (Mean(lambda output, _: output, weight=lambda output, _: output > 1), [2, 4, 3], [1, 1, 1]),
        (lambda output, target: output.argmax(1) == target, [0, 1, 0], [1, 1, 1]),
    ],
)
def test_each_row_has_a_total_and_a_weight(metric, totals, weights, rows):
    found = observed(metric, rows)
    assert [part.dtype for part in found] == [torch.float64] * 2
    np.testing.assert_allclose(torch.stack(found), [totals, weights], atol=1e-6)


def test_one_number_for_a_batch_has_one_total_and_weight():
    found = observed(Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target)))
    np.testing.assert_allclose(torch.stack(found), [[5.5], [3]], atol=1e-6)


@pytest.mark.parametrize(
    "metric", [Sum(max), Collect(max), MeanSquaredError(), nn.L1Loss(reduction="sum")]
)
def test_other_metrics_have_no_rows(metric):
    assert not Scorer({"m": metric}, None).observe_rows("m", print)
