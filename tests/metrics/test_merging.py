"""Many ranks' states, some of them empty, give exact sums and each warning once."""

from fractions import Fraction

import pytest
import torch
from torch import nn

from ray_syncval import Mean, Sum
from ray_syncval._base.warn import process_warnings
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from tests.helpers import logged

# A row for each of 6 batches. A sum that rounds anywhere loses the small ones.
VALUES = [[1e30, 0.1], [1.0, 1e-30], [3.0, 0.7], [-1e30, 1e15], [0.3, -1e15], [2.0, 1e-9]]
TOTAL = float(sum(Fraction(value) for row in VALUES for value in row))


def merged(metric, batches):
    """The score and warnings of 9 ranks, of which three are idle."""
    process_warnings.reset()
    scorers = [Scorer({"m": metric()}, None) for _ in range(9)]
    for rank, own in zip((0, 2, 3, 4, 5, 8), batches, strict=False):
        for number, batch in enumerate(own):
            batch = torch.tensor(batch, dtype=torch.float64)
            scorers[rank].update(BatchPosition((rank, number)), batch, torch.zeros_like(batch))
    root, states = scorers[0], [each.states(at_root=False) for each in scorers]
    with logged() as messages:
        return root.compute(states)["m"], messages


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (lambda: Sum(lambda output, _: output), TOTAL),
        (lambda: Sum(lambda output, _: len(output)), 12),
        (lambda: Mean(lambda output, _: output), TOTAL / 12),
        (lambda: (Mean(lambda output: output), lambda output, _: output), TOTAL / 12),
        (nn.L1Loss, float(sum(Fraction(abs(v)) for row in VALUES for v in row)) / 12),
    ],
)
def test_sums_keep_their_bits(metric, expected):
    batches = [[[value] for value in row] for row in VALUES]
    assert repr(merged(metric, batches)) == repr((expected, []))


def test_a_negative_weight_on_one_rank_is_warned_of():
    def metric():
        return Mean(lambda output, _: output, weight=lambda output, _: output)

    score, [message] = merged(metric, [[[3.0]], [[2.0]], [[-1.0]]])
    assert score == 14 / 4 and "negative-weight" in message


@pytest.mark.parametrize(("last", "warnings"), [([1.0, 2.0], 1), ([1.0, 2.0, 3.0], 0)])
def test_batch_means_are_warned_of_only_if_no_rank_saw_otherwise(last, warnings):
    def metric():
        return Mean(lambda output, _: output[1:])

    assert len(merged(metric, [[[1.0, 2.0]], [[1.0, 2.0]], [last]])[1]) == warnings


def test_a_function_that_remembers_on_any_rank_is_warned_of():
    def metric():
        seen = []
        return Mean(lambda output, _: seen.append(output) or output * len(seen))

    score, [message] = merged(metric, [[], [[1.0], [1.0]]])
    assert score == 1.5 and "accumulating-metric" in message
