"""`ByGroup` gives each group the score that its rows alone would get."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.regression import SpearmanCorrCoef

from ray_syncval import ByGroup, Collect, LimitError, Mean, SetupError, Sum, Whole, validate
from tests.helpers import assert_close, logged
from tests.metrics.scoring import LABELS, LOGITS, LOSSES, batches_of, dealt, on_ranks, score

# The last site is in one batch, which is not rank 0's.
SITES = np.array(["Zürich", "a/b"] * 2 + ["rare"] * 3 + ["Zürich", "a/b"] * 8)
X, Y = LOGITS.numpy(), LABELS.numpy()
ONES = Sum(lambda output, _: len(output))


def ranked(values):
    return values.argsort().argsort()


def site_of(output, _):
    return [SITES[X[:, 0] == value][0] for value in output[:, 0].tolist()]


# Each metric, and its score on the rows of a mask.
CASES = {
    "loss": (nn.CrossEntropyLoss(), lambda rows: LOSSES[rows].mean()),
    "function": (lambda output, _: output, lambda rows: X[rows].mean()),
    "weighted": (
        Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target)),
        lambda rows: X[rows].mean(),
    ),
    "sum": (Sum(lambda _, target: target), lambda rows: Y[rows].sum()),
    "collect": (Collect(lambda _, target: target, compute=np.std), lambda rows: Y[rows].std()),
    "whole": (Whole(lambda output, _: output[-1, 0]), lambda rows: X[rows][-1, 0]),
    "counts": (
        MulticlassAccuracy(3, average="micro"),
        lambda rows: (X.argmax(1) == Y)[rows].mean(),
    ),
    "lists in a pair": (
        (SpearmanCorrCoef(), lambda output, _: (output[:, 0], output[:, 1])),
        lambda rows: np.corrcoef(ranked(X[rows, 0]), ranked(X[rows, 1]))[0, 1],
    ),
}


@pytest.mark.parametrize("size", [1, 2, 7])
def test_any_metric_gives_each_group_its_one_process_score(ranks, size):
    def job(rank):
        metrics = {name: ByGroup(metric, site_of) for name, (metric, _) in CASES.items()}
        return validate(nn.Identity(), [batch[1:] for batch in batches_of()], metrics)

    found = ranks.agreed(size, job)
    for name, (_, reference) in CASES.items():
        groups = {site: reference(site == SITES) for site in set(SITES.tolist())}
        rows = {"Zürich": 10, "a/b": 10, "rare": 3}
        low, high = min(groups.values()), max(groups.values())
        assert_close(found[name], {"groups": groups, "rows": rows, "min": low, "max": high}, 1e-5)


def test_groups_nest_and_lists_keep_dataset_order():
    inner = ByGroup(Collect(lambda output, _: output[:, 0]), lambda _, target: target)
    found = dealt(ByGroup(inner, site_of), batches_of()[::-1], 3)
    for site, label in set(zip(SITES.tolist(), Y.tolist(), strict=True)):
        expected = X[(site == SITES) & (label == Y), 0].tolist()
        assert found["groups"][site]["groups"][str(label)] == expected
    assert found["groups"]["rare"]["min"] is None


def test_nested_arguments_are_split_and_dict_scores_have_a_minimum_for_each_key():
    batches = [
        (rows, {"x": x, "names": tuple(SITES[rows].tolist())}, [y, y * 2])
        for rows, x, y in batches_of(size=2)
    ]
    metric = Whole(lambda output, target: {"n": len(output["names"]), "sum": target[1].sum()})
    found = dealt(ByGroup(metric, lambda output, _: output["names"]), batches)
    sums = [2 * Y[site == SITES].sum() for site in set(SITES)]
    assert (found["min"], found["max"]) == ({"n": 3, "sum": min(sums)}, {"n": 10, "sum": max(sums)})


def by_keys(keys, metric=ONES):
    batches = [(None, torch.ones(1), [key]) for key in keys]
    return dealt(ByGroup(metric, lambda _, target: target), batches)


def test_names_are_text_and_different_keys_stay_different_groups():
    keys = [10, 2, 1, "1", "1", math.nan, float("nan"), None, "", "<b>/", "min", ("a", 1)]
    expected = {"1 (int)": 1, "2": 1, "10": 1, "": 1, "('a', 1)": 1, "1": 2}
    expected |= {"<b>/": 1, "None": 1, "min": 1, "nan": 2}
    metric = ByGroup(ONES, lambda output, _: [keys[row] for row in output])
    found = dealt(metric, batches_of(*[torch.arange(len(keys))] * 2))
    assert list(found["groups"].items()) == list(found["rows"].items()) == list(expected.items())


def test_values_that_round_to_zero_from_either_side_are_one_group():
    batches = batches_of(*[torch.tensor([-0.2, 0.2, 0.9])] * 2)
    found = dealt(ByGroup(ONES, lambda output, _: output.round()), batches)
    assert found["groups"] == {"0.0": 2, "1.0": 1}
    found = dealt(ByGroup(ONES, lambda o, _: list(zip(o.round(), o < 1, strict=True))), batches)
    assert found["groups"] == {"(0.0, True)": 2, "(1.0, True)": 1}


def test_names_do_not_collide_when_they_are_flattened():
    metric = Whole(lambda _, names: {"b/c": 1, "c": 2})
    assert list(by_keys(["a", "a/b"], metric)["groups"]) == ["a", "a%2Fb"]
    assert list(by_keys(["a", "a/b"])["groups"]) == ["a", "a/b"]


@pytest.mark.parametrize("ignored", [0, 1, 2])
def test_a_group_without_a_score_is_never_passed_over(ranks, ignored):
    loss = nn.CrossEntropyLoss(ignore_index=ignored)
    found, (message,) = on_ranks(ranks, ByGroup(loss, lambda _, target: target))
    assert all(map(math.isnan, [found["groups"][str(ignored)], found["min"], found["max"]]))
    assert f"group '{ignored}' is NaN" in message and "in another group" in message
    kept = (ignored + 1) % 3
    found = score(ByGroup(loss, lambda _, target: target.masked_fill(target == ignored, kept)))
    assert found["max"] == pytest.approx(max(LOSSES[y == Y].mean() for y in {0, 1, 2} - {ignored}))


def test_too_many_groups_are_refused_at_once():
    endless = ((torch.ones(100), torch.arange(100) + 100 * n) for n in itertools.count())
    with pytest.raises(LimitError, match="more than 1,000 groups"):
        score(ByGroup(ONES, lambda _, target: target), endless)
    batches = batches_of(torch.ones(1001), torch.arange(1001), 100)
    with pytest.raises(LimitError, match="fewer groups"):  # No rank has too many by itself.
        dealt(ByGroup(ONES, lambda _, target: target), batches)
    with logged() as messages:
        found = dealt(ByGroup(ONES, lambda _, target: target % 1000), batches)
    assert (len(found["groups"]), found["min"], found["max"], messages) == (1000, 1, 2, [])


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (ByGroup(ONES, lambda output, _: output), "one group for each row"),
        (ByGroup(ONES, lambda _, target: (target,) * len(target)), r"list\(zip"),
        (ByGroup(ONES, lambda *_: "site"), "one group for each row"),
        (ByGroup(ONES, lambda _, target: target[1:]), "4 rows in a batch of 3"),
        (ByGroup(ONES, lambda _, target: [object()] * 4), "a string or a number"),
        (ByGroup(nn.L1Loss, site_of), r"Pass L1Loss\(...\)"),
        (ByGroup("loss", site_of), "whose metric is loss"),
        (ByGroup(Mean(lambda output, _: output[:0]), site_of), "has no data"),
    ],
)
def test_bad_input_is_refused(metric, words):
    with pytest.raises(SetupError, match=words):
        score(metric)
