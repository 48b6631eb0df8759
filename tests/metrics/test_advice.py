"""Following the advice in a message gives the right value."""

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAUROC

from ray_syncval import ByGroup, Collect, Mean, Whole
from tests.helpers import assert_close, logged
from tests.metrics.scoring import LABELS, LOGITS, LOSSES, batches_of, dealt, on_ranks, said_about

X, Y = LOGITS.numpy(), LABELS.numpy()
SQUARES = np.mean((X[:, 0] - Y) ** 2)


def rows(_, target):
    return len(target)


def macro_f1(output, target):
    said, true = (
        np.asarray(output).argmax(1)[:, None] == range(3),
        np.asarray(target)[:, None] == range(3),
    )
    return np.mean(2 * (said & true).sum(0) / np.maximum(said.sum(0) + true.sum(0), 1))


def without_class_0(output, target):
    return cross_entropy(output, target, ignore_index=0)


def first_column(output, target):
    return output[:, 0], target.double()


def running():
    return tm.wrappers.Running(tm.MeanSquaredError())


def running_on_all(output, target):
    metric = running()
    metric.update(*first_column(output, target))
    return metric.compute()


# What gets the message, words of its advice, what follows that advice, and the right value.
CASES = {
    "an F1": (macro_f1, "an F1 or an AUROC, pass Whole(fn)", Whole(macro_f1), macro_f1(X, Y)),
    "a mean, by rows": (
        cross_entropy,
        "reduction='none'",
        lambda output, target: cross_entropy(output, target, reduction="none"),
        LOSSES.mean(),
    ),
    "a mean, weighted": (
        cross_entropy,
        "len(target)) if that is rows",
        Mean(cross_entropy, weight=rows),
        LOSSES.mean(),
    ),
    "a mean over tokens": (
        without_class_0,
        "the number of scored tokens",
        Mean(without_class_0, weight=lambda _, target: (target != 0).sum()),
        LOSSES[Y != 0].mean(),
    ),
    "an F1 in a list": (
        lambda *batch: [macro_f1(*batch)],
        "pass Whole(fn)",
        Whole(macro_f1),
        macro_f1(X, Y),
    ),
    "means of columns": (
        lambda output, _: output.mean(0),
        "a value for each row",
        lambda output, _: output,
        X.mean(),
    ),
    "one weight for many values": (
        Mean(lambda output, _: output[:, 0], weight=rows),
        "one weight for each value",
        Mean(lambda output, _: output[:, 0], weight=lambda _, target: target),
        np.average(X[:, 0], weights=Y),
    ),
    "a negative weight": (
        Mean(lambda output, _: output[:, 0], weight=lambda _, target: 2 * target - 1),
        "give it the weight 0",
        Mean(lambda output, _: output[:, 0], weight=lambda _, t: (2 * t - 1).clamp(min=0)),
        np.average(X[:, 0], weights=(2 * Y - 1).clip(0)),
    ),
    "text": (
        lambda _, target: [f"#{label}" for label in target],
        "Collect takes other values",
        Collect(
            lambda _, target: [f"#{label}" for label in target], compute=lambda x: x.count("#1")
        ),
        (Y == 1).sum(),
    ),
    "a number in Collect": (
        Collect(lambda _, target: target.sum()),
        "one item for each row",
        Collect(lambda _, target: target),
        Y,
    ),
    "columns in Collect": (
        Collect(first_column),
        "list(zip(output, target))",
        Collect(lambda *batch: list(zip(*first_column(*batch), strict=True))),
        np.stack([X[:, 0], Y], 1),
    ),
    "a broadcast": (
        (nn.MSELoss(), lambda output, target: (output[:, :1], target.double())),
        "the same shape",
        (nn.MSELoss(), first_column),
        SQUARES,
    ),
    "a class": (nn.CrossEntropyLoss, "CrossEntropyLoss(...)", nn.CrossEntropyLoss(), LOSSES.mean()),
    "a name": ("f1", "Whole(fn) scores anything else", Whole(macro_f1), macro_f1(X, Y)),
    "no merge": (running(), "gives all the rows to a new one", Whole(running_on_all), SQUARES),
    "no merge, by Collect": (
        running(),
        "Collect(fn, compute=...)",
        Collect(lambda output, target: (output[:, 0] - target) ** 2, compute=np.mean),
        SQUARES,
    ),
    "a MeanMetric": (
        (tm.MeanMetric(), cross_entropy),
        "pass (value, len(target))",
        (tm.MeanMetric(), lambda output, target: (cross_entropy(output, target), len(target))),
        LOSSES.mean(),
    ),
    "a key for a batch": (
        ByGroup(cross_entropy, lambda *_: "all"),
        "one group for each row",
        ByGroup(nn.CrossEntropyLoss(), lambda _, target: ["all"] * len(target)),
        {"groups": {"all": LOSSES.mean()}, "rows": {"all": 23}}
        | dict.fromkeys(["min", "max"], LOSSES.mean()),
    ),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("wrong", "advice", "right", "expected"), CASES.values(), ids=CASES)
def test_the_advice_gives_the_right_value(wrong, advice, right, expected):
    assert advice in said_about(wrong, batches_of())
    with logged() as messages:
        assert_close(dealt(right, batches_of()), expected, 1e-6)
    assert not messages


def test_a_pair_picks_a_part_of_the_output():
    batches = [(indices, {"logits": x}, y) for indices, x, y in batches_of()]
    assert "pass the pair" in said_about(nn.CrossEntropyLoss(), batches)
    pair = nn.CrossEntropyLoss(), lambda output, target: (output["logits"], target)
    assert dealt(pair, batches) == pytest.approx(LOSSES.mean())


def test_softmax_ends_the_guessing():
    logits = torch.cat([LOGITS[:20], LOGITS[20:].sigmoid()])
    assert "softmax" in said_about(MulticlassAUROC(3), batches_of(logits))
    p = logits.softmax(1).numpy()
    expected = np.mean([(p[c == Y, c][:, None] > p[c != Y, c]).mean() for c in range(3)])
    pair = MulticlassAUROC(3), lambda output, target: (output.softmax(1), target)
    assert dealt(pair, batches_of(logits)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "weights"),
    [
        (Mean(lambda output, _: output[:, 0], weight=lambda _, t: 2 * t - 1), 2 * Y - 1),
        (
            Mean(
                lambda output, _: output[:, 0].mean(), weight=lambda _, t: 4 if len(t) == 4 else -3
            ),
            [1] * 20 + [-1] * 3,
        ),
    ],
)
def test_a_negative_weight_keeps_its_value_and_gets_one_warning(ranks, metric, weights):
    found, (message,) = on_ranks(ranks, metric)
    assert found == pytest.approx(np.average(X[:, 0], weights=weights))
    assert "negative-weight" in message
