"""Each of torch's losses gives what it gives on the whole set as one batch, in float64."""

import pytest
import torch
from torch import nn

from ray_syncval import SyncValError, validate

ROWS = 11
_random = torch.Generator().manual_seed(0)
A, B, C = torch.randn(3, ROWS, 4, generator=_random, dtype=torch.float64)
MAPS = torch.randn(ROWS, 4, 5, generator=_random, dtype=torch.float64)
LABEL = torch.tensor([1, 1, 1, 0, 2, 3, 3, 1, 0, 2, 2])  # The first batch is all class 1.
PIXELS = torch.randint(4, (ROWS, 5), generator=_random)
WEIGHT = torch.tensor([0.1, 1, 3, 10], dtype=torch.float64)
SIGNS = B.sign()

CASES = [
    (nn.CrossEntropyLoss(), A, LABEL),
    (nn.CrossEntropyLoss(WEIGHT), A, LABEL),
    (nn.CrossEntropyLoss(WEIGHT, ignore_index=1), A, LABEL),
    (nn.CrossEntropyLoss(WEIGHT, ignore_index=1, label_smoothing=0.2), A, LABEL),
    (nn.CrossEntropyLoss(WEIGHT, reduction="sum"), A, LABEL),
    (nn.CrossEntropyLoss(WEIGHT), A, B.softmax(1)),
    (nn.CrossEntropyLoss(WEIGHT, ignore_index=255), MAPS, PIXELS.masked_fill(PIXELS == 2, 255)),
    (nn.NLLLoss(WEIGHT, ignore_index=2), A.log_softmax(1), LABEL),
    (nn.MSELoss(), A, B),
    (nn.L1Loss(), A, B),
    (nn.HuberLoss(delta=0.3), A, B),
    (nn.SmoothL1Loss(), A, B),
    (nn.BCELoss(WEIGHT), A.sigmoid(), B.sigmoid()),
    (nn.BCEWithLogitsLoss(pos_weight=WEIGHT), A, B.sigmoid()),
    (nn.KLDivLoss(reduction="batchmean"), A.log_softmax(1), B.softmax(1)),
    (nn.PoissonNLLLoss(), A, B.abs()),
    (nn.GaussianNLLLoss(), A, B, C.exp()),
    (nn.SoftMarginLoss(), A, SIGNS),
    (nn.HingeEmbeddingLoss(), A, SIGNS),
    (nn.MultiMarginLoss(weight=WEIGHT), A, LABEL),
    (nn.MultiLabelMarginLoss(), A, PIXELS[:, :4] - 1),
    (nn.MultiLabelSoftMarginLoss(WEIGHT), A, (B > 0).double()),
    (nn.MarginRankingLoss(), A, C, SIGNS),
    (nn.CosineEmbeddingLoss(), A, C, SIGNS[:, 0]),
    (nn.TripletMarginLoss(), A, B, C),
    (nn.TripletMarginWithDistanceLoss(), A, B, C),
]
if hasattr(nn, "LinearCrossEntropyLoss"):
    CASES.append(
        (nn.LinearCrossEntropyLoss(4, 4, weight=WEIGHT, ignore_index=1).double(), A, LABEL)
    )


def in_batches(loss, columns, pick=lambda output, _: output):
    batches = [(rows, None) for rows in zip(*(c.split(3) for c in columns), strict=True)]
    return validate(nn.Identity(), batches, {"loss": (loss, pick)})["loss"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case[0]).__name__)
def test_batches_give_the_whole_set_s_loss(case):
    loss, *columns = case
    assert in_batches(loss, columns) == pytest.approx(loss(*columns).item(), rel=1e-13)


def test_ctc_divides_each_row_by_its_target_s_length():
    def pick(columns, _):
        return columns[0].permute(2, 0, 1), *columns[1:]

    columns = MAPS.log_softmax(1), PIXELS[:, :2] % 3 + 1, torch.full((ROWS,), 5), LABEL % 3
    expected = nn.CTCLoss()(*pick(columns, None)).item()
    assert in_batches(nn.CTCLoss(), columns, pick) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("shape", [(ROWS, 100_000), (ROWS, 300_000), (ROWS, 500, 200)])
def test_logits_of_a_large_vocabulary(shape):
    logits = torch.randn(shape, generator=_random, dtype=torch.float64)
    target = torch.randint(3, (ROWS, *shape[2:]), generator=_random)
    weight = torch.rand(shape[1], generator=_random, dtype=torch.float64)
    loss = nn.CrossEntropyLoss(weight, ignore_index=1, label_smoothing=0.1)
    assert in_batches(loss, (logits, target)) == pytest.approx(loss(logits, target).item(), 1e-13)
    with pytest.raises(SyncValError, match=r"batch.size"):
        in_batches(loss, (logits, target), lambda both, _: (both[0], both[1][:2]))


def test_arguments_by_keyword():
    loss = nn.CrossEntropyLoss(WEIGHT)
    found = in_batches(loss, (A, LABEL), lambda both, _: {"target": both[1], "input": both[0]})
    assert found == pytest.approx(loss(A, LABEL).item(), rel=1e-13)


def test_an_unreduced_loss_gives_its_mean():
    found = in_batches(nn.MSELoss(reduction="none"), (A, B))
    assert found == pytest.approx(((A - B).numpy() ** 2).mean(), rel=1e-13)


def test_a_subclass_with_its_own_forward_is_not_guessed_at():
    class RootLoss(nn.MSELoss):
        def forward(self, output, target):
            return super().forward(output, target).sqrt()

    with pytest.raises(SyncValError, match="one number for the whole batch"):
        in_batches(RootLoss(), (A, B))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_shapes_that_broadcast_across_rows_are_refused(reduction):
    with pytest.raises(SyncValError, match=r"\(3, 1\) and \(3,\) broadcast to \(3, 3\)"):
        in_batches(nn.MSELoss(reduction=reduction), (A[:, :1], B[:, 0]))


def test_a_set_whose_targets_are_all_ignored_has_no_score():
    with pytest.raises(SyncValError, match="'loss': It has no data"):
        in_batches(nn.CrossEntropyLoss(ignore_index=1), (A[:3], LABEL[:3]))
