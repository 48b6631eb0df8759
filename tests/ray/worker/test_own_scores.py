"""Scores that a loop works out from its own rows, on real ranks and without a cluster."""

import gc
import math
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.metrics import f1_score, roc_auc_score
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.own_scores import OwnScores
from ray_syncval._ray.worker.reads import OwnReads
from tests.helpers import labelled, logged, loss_of, network, train_step

RANDOM = np.random.default_rng(0)
LABEL, CLASS = RANDOM.integers(2, size=47), RANDOM.integers(3, size=47)
CHANCE = (LABEL + 2 * RANDOM.random(47)) / 3
GUESS = np.where(RANDOM.random(47) < 0.6, CLASS, RANDOM.integers(3, size=47))
TAGS = RANDOM.integers(2, size=(2, 47, 4))
LABEL[1::3] = 1  # The second of three ranks sees one class.


def scores_of(rows):
    """On all rows, this is the reference."""
    label, chance, true, guess = LABEL[rows], CHANCE[rows], CLASS[rows], GUESS[rows]
    listed = list(guess)
    found = {
        "macro": f1_score(true.tolist(), listed, average="macro"),
        "nested": {"auc": float(roc_auc_score(y_true=label, y_score=torch.tensor(chance)))},
        "percent": 100 * metrics.cohen_kappa_score(true, guess),
        "rmse": np.sqrt(metrics.mean_squared_error(label, chance)),
        "negative": -metrics.median_absolute_error(label, chance),
        "error": 1 - f1_score(true, guess, average="weighted"),
        "rounded": round(metrics.jaccard_score(true, guess, average="macro"), 4),
        "weighted": metrics.r2_score(chance, true, sample_weight=chance),
        "recall": metrics.precision_recall_fscore_support(true, guess, average="macro")[1],
        "of_class": f1_score(true, guess, average=None)[2],
        "table": metrics.classification_report(true, guess, output_dict=True)["1"]["f1-score"],
        "over_classes": f1_score(true, guess, average=None).mean(),
        "area": metrics.auc(*metrics.roc_curve(true == 1, chance)[:2]),
        "pr_area": metrics.auc(*metrics.precision_recall_curve(true == 1, chance)[1::-1]),
        "flat": f1_score(TAGS[0, rows].ravel(), TAGS[1, rows].ravel()),
        "train_like": metrics.matthews_corrcoef(true, guess),
    }
    listed.clear()
    return found


def reduced(loop, rank, *, size, reads=(47,), rules=None, **limits):
    own = OwnScores()
    with own.watching():
        for rows in reads:
            own.note_read(len(range(rank, rows, size)))
        values = loop(np.arange(rank, 47, size))
    before = repr(values)
    found = own.reduce(current_context().exchange("report", **limits), values, rules, int)[0]
    assert repr(values) == before
    return found


def mean_over_ranks(loop, size, key):
    return np.mean([loop(np.arange(rank, 47, size))[key] for rank in range(size)])


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("size", [2, 3])
def test_a_score_from_scikit_learn_is_that_of_all_rows(ranks, size):
    found = ranks.agreed(size, partial(reduced, scores_of, size=size))
    expected = scores_of(np.arange(47))
    assert found.pop("nested") == pytest.approx(expected.pop("nested"), rel=1e-12)
    assert found == pytest.approx(expected, rel=1e-12)


def unproved(rows):
    return {
        "train_part": f1_score(CLASS[rows[:9]], GUESS[rows[:9]], average="macro"),
        "train_changed": f1_score(CLASS[rows], GUESS[rows], average="macro") + 1,
        "train_options": metrics.fbeta_score(
            CLASS[rows], GUESS[rows], beta=rows[1], average="macro"
        ),
        "gathered": f1_score(CLASS, GUESS, average="macro"),
        "ruled": roc_auc_score(LABEL[rows], CHANCE[rows]),
    }


def test_what_is_not_proved_is_left_alone_and_a_rule_wins(ranks):
    found = ranks.agreed(2, partial(reduced, unproved, size=2, rules={"ruled": "mean"}))
    assert found == pytest.approx({key: mean_over_ranks(unproved, 2, key) for key in found})


def test_scores_that_are_equal_on_all_ranks_are_told_from_a_constant(ranks):
    def separable(rows):  # On each rank, but with another threshold.
        return {"auc": roc_auc_score(LABEL[rows], LABEL[rows] + 2 * (rows % 2)), "weight": 1.0}

    found = ranks.agreed(2, partial(reduced, separable, size=2))
    assert found == separable(np.arange(47)) and found["auc"] < 0.9


def test_repeats_that_had_to_stay_are_left_out(ranks):
    def job(rank):
        own, rows = OwnScores(), [[0, 3], [2, 0], [0, 0]][rank]
        with own.watching():
            own.note_read(2, padding=rank)
            values = {"median": metrics.median_absolute_error(CHANCE[rows], LABEL[rows])}
        return own.reduce(current_context().exchange("report"), values, None, int)[0]["median"]

    assert ranks.agreed(3, job) == np.median(abs(CHANCE - LABEL)[[0, 2, 3]])


def test_arrays_over_the_limit_cost_the_exact_score_and_say_so(ranks):
    def job(rank):
        def loop(rows):
            return {"f1": f1_score(*(np.tile(each[rows] == 1, 999) for each in (CLASS, GUESS)))}

        with logged() as warnings:
            found = reduced(loop, rank, size=2, max_exchange_bytes=9000)
        return 0 < found["f1"] < 1, ["max_exchange_bytes" in each for each in warnings]

    assert ranks.agreed(2, job) == (True, [True])


def means(rows):
    return {
        "val": {"loss": torch.tensor(CHANCE[rows].mean())},
        "accuracy": np.mean(CLASS[rows] == GUESS[rows]),
        "testAccuracy": np.mean(LABEL[rows[rows < 20]] == 1),
        "same": 0.1,
        "rows": len(rows),
        "train_error": CHANCE[rows].mean(),
        "loss": CHANCE[rows].mean(),
    }


@pytest.mark.parametrize("size", [2, 3])
def test_a_mean_is_weighted_by_the_rows_of_its_own_read_unless_it_is_of_training(ranks, size):
    whole = means(np.arange(47))
    found = ranks.agreed(size, partial(reduced, means, size=size))
    assert found["val"]["loss"] == pytest.approx(CHANCE.mean(), rel=1e-12)
    assert found["same"] == 0.1
    for key in ("rows", "train_error", "loss"):
        assert found[key] == pytest.approx(mean_over_ranks(means, size, key), rel=1e-12)
    found = ranks.agreed(size, partial(reduced, means, size=size, reads=(47, 20)))
    for key in ("accuracy", "testAccuracy"):
        assert found[key] == pytest.approx(whole[key], rel=1e-12)


def test_rows_weigh_the_report_after_the_read_and_later_only_the_same_values(ranks):
    def job(rank):
        own, exchange = OwnScores(), current_context().exchange("report")
        own.note_read((3, 1, 0)[rank])
        score, other = (1.0, 5.0, math.nan)[rank], (2.0, 4.0, 9.0)[rank]
        first = own.reduce(exchange, {"score": score}, None, int, is_report=True)[0]
        later = own.reduce(exchange, {"again": score, "other": other}, None, int, is_report=True)[0]
        return first | later

    assert ranks.agreed(3, job) == {"score": 2, "again": 2, "other": 5}


def test_a_rank_that_validates_alone_weighs_nothing(ranks):
    def job(rank):
        own = OwnScores()
        if rank == 0:
            own.note_read(7)
        values = {"score": None if rank else 0.8, "loss": (1.0, 9.0)[rank]}
        return own.reduce(current_context().exchange("report"), values, None, int)[0]

    assert ranks.agreed(2, job) == {"score": 0.8, "loss": 5}


def test_a_read_with_gradients_on_counts_for_the_scores_that_follow_it(ranks):
    inputs, target = (rows := labelled(48)).tensors

    def job(rank):
        model, sources = network(), current_context().sources
        reads = OwnReads([model], sources, lambda n, *_: own.note_read(n), exact=True)
        own = OwnScores(settle=reads.settle)
        with reads.watching(), own.watching():
            train_step(model, torch.optim.SGD(model.parameters(), 0), inputs, target)
            loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, shuffle=False))
            pairs = [(y, model.eval()(x).argmax(1)) for x, y in loader]
            score = f1_score(*map(torch.cat, zip(*pairs, strict=True)), average="macro")
            return own.reduce(current_context().exchange("report"), {"f1": score}, None, int)[0]

    expected = f1_score(target, network()(inputs).argmax(1), average="macro")
    assert ranks.agreed(2, job) == {"f1": expected}


@pytest.mark.parametrize(
    ("size", "batch", "is_late"),
    [(2, 32, True), (3, 2, False), (4, 4, False), (2, 128, False), (1, 4, False), (3, 1, False)],
)
def test_a_mean_of_batch_means_is_the_mean_over_rows(ranks, size, batch, is_late):
    rows = labelled(197)

    def job(rank):
        model, sources = network().eval(), current_context().sources
        reads = OwnReads([model], sources, lambda n, *_: own.note_read(n), exact=True)
        own, losses, accuracy = OwnScores(settle=reads.settle), [], 0
        loader = DataLoader(rows, batch, sampler=DistributedSampler(rows, shuffle=False))
        with reads.watching(), torch.set_grad_enabled(is_late):
            for x, y in loader:
                output = torch.no_grad()(model)(x)
                losses.append(cross_entropy(output, y).item())
                accuracy += float((output.argmax(1) == y).float().mean()) / len(loader)
            values = {"val_loss": np.mean(losses), "val_accuracy": accuracy}
            values["val_percent"] = 100 * accuracy
            values["train_loss"] = torch.tensor(size * (rank == 0) + 1.0).item()
            return own.reduce(current_context().exchange("report"), values, None, int)[0]

    inputs, target = rows.tensors
    accuracy = metrics.accuracy_score(target, network()(inputs).argmax(1))
    expected = {"val_loss": loss_of(network(), rows), "val_accuracy": accuracy, "train_loss": 2}
    expected["val_percent"] = 100 * accuracy
    assert ranks.agreed(size, job) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("rows", [20_000, 200_000])
def test_one_copy_of_the_predictions_is_held_however_many_scores_and_epochs(rows):
    true, guess = np.arange(rows) % 2, np.arange(rows) % 3 % 2
    own = OwnScores()
    with own.watching():
        f1_score(true[:9], guess[:9])  # Its first call imports more.
        tracemalloc.start()
        for epoch in range(3):
            own.note_read(rows)
            for score in (f1_score, metrics.recall_score, metrics.accuracy_score):
                score(true, np.roll(guess, epoch))
            own.reduce(current_context().exchange("report"), {}, None, int, is_report=True)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert 0 <= held - (true.nbytes + guess.nbytes) < 100_000


def test_scikit_learn_is_left_as_it_was():
    def cells():
        return [cell.cell_contents for cell in f1_score.__closure__]

    before = cells()
    with OwnScores().watching():
        assert cells() != before
    assert cells() == before


LATE_IMPORT = """
import sys
from ray_syncval._ray.worker.own_scores import OwnScores

with (own := OwnScores()).watching():
    assert "sklearn" not in sys.modules
    from sklearn.metrics import f1_score

    own.note_read(2)
    f1_score([0, 1], [1, 1])
assert len(own._calls) == 1
"""


def test_scikit_learn_is_left_for_the_loop_to_import():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
