"""What a pass keeps for `compare`: sums whose buckets hold the same rows in every trial."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from pyarrow.fs import LocalFileSystem
from sklearn.metrics import f1_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.audio import PermutationInvariantTraining
from torchmetrics.classification import (
    BinaryAUROC,
    BinaryF1Score,
    BinaryJaccardIndex,
    MulticlassF1Score,
    MulticlassJaccardIndex,
)
from torchmetrics.detection.mean_ap import MeanAveragePrecision
from torchmetrics.regression import PearsonCorrCoef
from torchmetrics.text import WordErrorRate

from ray_syncval import ByGroup, Collect, Mean, Whole
from ray_syncval._ray.context import current_context
from ray_syncval._results.intervals import aligned, scrambled
from ray_syncval._results.selection import flatten
from ray_syncval._validation import jackknife
from ray_syncval._validation.row_sums import RowSumsObserver, gather_scores
from ray_syncval._validation.run import PassOptions, run_validation
from tests.torchvision_stand_in import torchvision_stand_in

_random = np.random.default_rng(0)
LABELS = _random.integers(2, size=300)
SCORES = 0.7 * _random.random(300) + 0.3 * LABELS
# The buckets of torchmetrics' metrics, and those of the others.
BUCKET = (scrambled(np.arange(300)) % 20).astype(int)
RUN = scrambled(np.arange(300)).argsort().argsort() // 15
RECALLS = [0.103, 0.307, 0.401]
VALUE = Mean(lambda output, _: output)


def loader(batch=16, scores=SCORES, labels=LABELS):
    return DataLoader(TensorDataset(torch.tensor(scores), torch.tensor(labels)), batch)


def kept(metric, data=None, name="m", model=None, **how):
    """The sums of a reported score, or why it has none."""
    context, passes = current_context(), []
    exchange, observer = context.exchange("validate"), RowSumsObserver([name], passes.append, **how)
    model = model or nn.Identity()
    arguments = model, data or loader(), {"m": metric}, PassOptions(), [observer]
    scores = flatten(run_validation(exchange, context.sources, *arguments))
    found = gather_scores(exchange, passes, [scores[name]])
    return next((each.sums for each in found if each.name == name), None)


def auroc(scores, labels):
    return np.mean(np.asarray(scores[labels == 1])[:, None] > np.asarray(scores[labels == 0]))


def by_torchmetrics(output, target):
    return BinaryAUROC()(output, target)  # It gathers from all ranks, if it sees any.


def pairs(output, target):
    return list(zip(output.tolist(), target.tolist(), strict=True))


def assert_jackknife(sums, score, buckets=BUCKET):
    """`score` takes a mask of the rows."""
    whole, sizes = score(buckets >= 0), np.bincount(buckets)
    pull = (300 - sizes) * (whole - np.array([score(k != buckets) for k in range(20)]))
    assert list(sums.weights[sums.weights > 0]) == list(sizes) and sums.coarse
    np.testing.assert_allclose(sums.totals[:20], pull + sizes * (whole - pull.sum() / 300), 0, 1e-3)


def assert_parts(sums, score):
    """Each two neighbouring fifths add up to their own score, less what all five lose alike."""
    fifth, totals, sizes = BUCKET // 4, sums.totals[:5], np.bincount(BUCKET // 4)
    assert list(sums.weights[sums.weights > 0]) == list(sizes)
    own = np.array([score((fifth == k) | (fifth == (k + 1) % 5)) for k in range(5)])
    found = (totals + np.roll(totals, -1)) / (sizes + np.roll(sizes, -1))
    np.testing.assert_allclose(found - found.mean(), own - own.mean(), 0, 1e-6)
    assert totals.sum() / 300 == pytest.approx(score(fifth >= 0))


@pytest.mark.parametrize(
    ("metric", "how", "reference"),
    [
        (BinaryAUROC(), {}, auroc),
        (BinaryF1Score(), {}, lambda scores, labels: f1_score(labels, scores > 0.5)),
        ((PearsonCorrCoef(), lambda x, y: (x, y.double())), {}, lambda *xy: np.corrcoef(*xy)[0, 1]),
        (Whole(by_torchmetrics), {"resample": True}, auroc),
        (Collect(pairs, compute=lambda rows: auroc(*np.array(rows).T)), {"resample": True}, auroc),
    ],
)
def test_the_sums_follow_the_score_without_each_bucket(ranks, metric, how, reference):
    sums = ranks.run(2, lambda rank: kept(metric, **how))[0]
    buckets = RUN if how else BUCKET
    assert_jackknife(sums, lambda rows: reference(SCORES[rows], LABELS[rows]), buckets)
    assert sums.data == kept(metric, loader(50), **how).data


def wide(output, target):
    """For 300 rows, 48 MB of logits: 400 like tokens a row, over 100 classes."""
    logits = torch.eye(100)[(output * 3).long()]
    return logits[..., None].expand(-1, -1, 400), target[:, None].expand(-1, 400)


def masks(output, target):
    """Each row's 256 x 256 pixels: a share of them by its score, against a half or a quarter."""
    pixels = torch.arange(2**16).view(256, 256) / 2**16
    return (pixels < output[:, None, None]).float(), pixels < (1 + target[:, None, None]) / 4


def iou(rows):
    shares = SCORES[rows], (1 + LABELS[rows]) / 4
    return np.minimum(*shares).sum() / np.maximum(*shares).sum()


@pytest.mark.parametrize(
    ("metric", "size", "reference"),
    [
        (
            (MulticlassF1Score(100), wide),
            1,
            lambda rows: f1_score(LABELS[rows], (SCORES[rows] * 3).astype(int), average="macro"),
        ),
        ((BinaryJaccardIndex(), masks), 2, iou),
    ],
)
def test_large_inputs_go_into_a_state_for_each_bucket(ranks, metric, size, reference):
    def job(rank):
        with mock.patch.object(jackknife.Inputs, "_host_chunks", lambda _: []):  # None is sent.
            return kept(metric, loader(16 if size == 1 else 40))

    sums = ranks.run(size, job)[0] if size > 1 else job(0)
    assert_jackknife(sums, reference)
    assert sums.data == kept(BinaryF1Score()).data


def test_a_state_too_large_for_each_bucket_must_be_asked_for(monkeypatch):
    monkeypatch.setattr(jackknife, "_FEW_BYTES", 1000)
    monkeypatch.setattr(jackknife, "_MOST_BYTES", 1000)
    metric = MulticlassJaccardIndex(3), lambda x, y: ((x * 3).long(), y)
    assert "resample=True" in kept(metric) and kept(metric, resample=True).rows == 300


def test_of_many_passes_before_a_report_only_the_last_keep_large_states(monkeypatch, tmp_path):
    from ray_syncval._ray.worker.scores import Scored  # The other tests need no Ray.

    monkeypatch.setattr(jackknife, "_FEW_BYTES", 1000)
    monkeypatch.setattr(jackknife, "_MOST_BYTES", 4000)  # A pass has 20 times 9 counts: 1,440.
    context, scored = current_context(), Scored(LocalFileSystem(), str(tmp_path), ["m"])
    exchange, model = context.exchange("validate"), nn.Identity()
    metrics = {"m": (MulticlassJaccardIndex(3), lambda x, y: ((x * 3).long(), y))}
    for _ in range(6):
        arguments = model, loader(), metrics, PassOptions(), scored.observers(model)
        score = run_validation(exchange, context.sources, *arguments)["m"]
    found = gather_scores(exchange, [*scored._rows], [score])
    assert [isinstance(each.sums, str) for each in found] == [True] * 3 + [False] * 3


def test_a_state_of_many_rows_is_scored_in_parts_unless_asked(monkeypatch):
    monkeypatch.setattr(jackknife, "_FEW_BYTES", 1000)
    parts, asked = kept(BinaryAUROC()), kept(BinaryAUROC(), resample=True)
    assert_parts(parts, lambda rows: auroc(SCORES[rows], LABELS[rows]))
    assert_jackknife(asked, lambda rows: auroc(SCORES[rows], LABELS[rows]))
    assert parts.draw == asked.draw
    assert list(aligned([asked, parts])[0].weights) == list(parts.weights)


def boxes(output, target):
    """One object in each image, and one box that hits it if the row's label is 1."""
    box, label = torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([0])
    pairs = zip(output, target, strict=True)
    found = [{"boxes": box + 20 * (1 - y), "scores": x[None], "labels": label} for x, y in pairs]
    return found, [{"boxes": box, "labels": label}] * len(found)


def average_precision(rows):
    hits = LABELS[rows][(-SCORES[rows]).argsort()].cumsum()
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / len(hits)
    return np.mean([precision[recall >= each].max(initial=0) for each in RECALLS])


def test_detection_map_costs_two_more_scores(ranks):
    def job(rank):
        images, compute = [], MeanAveragePrecision.compute

        def counted(self):
            images.append(len(self.detection_labels))
            return compute(self)

        with torchvision_stand_in(), mock.patch.object(MeanAveragePrecision, "compute", counted):
            metric = MeanAveragePrecision(iou_thresholds=[0.5], rec_thresholds=RECALLS)
            return kept((metric, boxes), name="m/map_50"), sum(images)

    sums, images = ranks.run(2, job)[0]
    assert_parts(sums, average_precision)
    assert images == 3 * 300


def test_a_function_inside_a_metric_is_the_users_too():
    calls = []
    metric = PermutationInvariantTraining(lambda x, y: calls.append(1) or (x - y).abs().mean(-1))
    pair = metric, lambda x, y: (x[:, None, None], y[:, None, None])
    assert "resample=True" in kept(pair, loader(100)) and len(calls) == 3


def test_logits_stay_logits_in_a_bucket_that_has_none_outside_0_to_1():
    logits = np.where(BUCKET == 0, SCORES, 10 * SCORES - 5)
    sums = kept(BinaryF1Score(), loader(100, logits))
    assert_jackknife(sums, lambda rows: f1_score(LABELS[rows], logits[rows] > 0))


def test_a_metric_whose_update_is_slow_sees_each_row_only_once_more(monkeypatch):
    seen, update = [], WordErrorRate.update

    def counted(self, said, meant):
        seen.extend(said)
        update(self, said, meant)

    monkeypatch.setattr(WordErrorRate, "update", counted)
    metric = WordErrorRate(), lambda x, y: ([f"a {n}" for n in y.tolist()], ["a 1"] * len(y))
    assert_jackknife(kept(metric), lambda rows: (LABELS[rows] != 1).mean() / 2)
    assert len(seen) == 2 * 300


def test_the_users_function_is_called_again_only_when_asked():
    calls = []
    metric = Whole(lambda output, _: calls.append(1) or output.median())
    assert "resample=True" in kept(metric) and len(calls) == 1
    assert kept(metric, resample=True).rows == 300 and len(calls) == 2 + 21


def test_a_part_of_a_score_has_its_own_sums():
    metric = ByGroup(VALUE, lambda _, target: target)
    sums = kept(metric, name="m/max", resample=True)
    assert sums.totals.sum() / sums.weights.sum() == pytest.approx(SCORES[LABELS == 1].mean())


def test_a_score_that_rests_on_one_bucket_says_so():
    labels = np.arange(300) == 7
    metric = Whole(lambda output, target: output[target].max())
    assert "no value without" in kept(metric, loader(labels=labels), resample=True)


@pytest.mark.parametrize("metric", [VALUE, Whole(lambda output, _: output.mean())])
def test_rows_with_one_key_share_a_bucket(metric):
    patients = np.arange(300) % 5
    how = {"resample": True, "resample_by": lambda _, target: target}
    sums, other = (kept(metric, loader(size, labels=patients), **how) for size in (16, 7))
    expected = sorted(SCORES[patients == patient].sum() for patient in range(5))
    assert sorted(sums.totals[sums.weights > 0]) == pytest.approx(expected)
    assert sums.coarse and sums.data == other.data != kept(metric, resample=True).data


def test_a_loss_over_flattened_tokens_is_summed_by_row():
    logits, tokens = torch.randn(40, 6, 3), torch.randint(-1, 3, (40, 6))
    flat = nn.CrossEntropyLoss(ignore_index=-1), lambda x, y: (x.flatten(0, 1), y.flatten())
    sums = kept(flat, DataLoader(TensorDataset(logits, tokens), 7))
    losses = cross_entropy(logits.transpose(1, 2), tokens, ignore_index=-1, reduction="none")
    np.testing.assert_allclose(sums.totals[:40], losses.sum(1), 1e-5)
    assert sums.weights[:40].tolist() == (tokens >= 0).sum(1).tolist()


@pytest.mark.parametrize("size", [1, 3])
def test_one_number_for_a_batch_has_the_batches_in_order(ranks, size):
    metric = Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target))

    def job(rank):
        return [kept(metric, loader(batch)) for batch in (30, 150, 300)]

    sums, two, one = ranks.run(size, job)[0] if size > 1 else job(0)
    assert sums.totals[:10] == pytest.approx(SCORES.reshape(10, 30).sum(1))
    assert sums.coarse and sums.data != two.data and sums.draw == two.draw
    assert "Use smaller ones" in one
    assert "cannot split" in kept(metric, resample_by=lambda _, target: target)


def padded(rows, sorts, shift):
    rows = sorted(rows, key=lambda row: len(row[0]) * sorts)
    tokens, labels = zip(*rows, strict=True)
    return pad_sequence(tokens, True) + shift, torch.tensor(labels)


@pytest.mark.parametrize(("sorts", "shift"), [(True, 0), (False, 1), (True, 1)])
def test_rows_that_a_collate_sorts_are_never_paired_wrongly(sorts, shift):
    rows = [(torch.full((1 + row * 7 % 5,), SCORES[row]), LABELS[row]) for row in range(300)]
    collate = partial(padded, sorts=sorts, shift=shift)
    first = Mean(lambda output, _: output[:, 0])
    one, other = (kept(first, DataLoader(rows, size, collate_fn=collate)) for size in (16, 30))
    if sorts and shift:
        assert one.data != other.data and np.count_nonzero(other.weights) == 10
    else:
        assert one.data == other.data
        np.testing.assert_allclose(
            [one.totals[:300], other.totals[:300]], [SCORES + shift] * 2, 1e-6
        )


@pytest.mark.gpu
@pytest.mark.parametrize("metric", [BinaryJaccardIndex, BinaryAUROC])
def test_inputs_are_folded_on_their_device(monkeypatch, metric):
    monkeypatch.setattr(jackknife, "_FEW_BYTES", 1000)
    model = nn.Identity()
    model.unused = nn.Parameter(torch.zeros(1, device="cuda"))
    on_gpu = kept(metric(), model=model)
    np.testing.assert_allclose(on_gpu.totals, kept(metric()).totals, 0, 1e-4)
