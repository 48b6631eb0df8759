"""The scores that a module logs have sums for `compare`, from the record that a session keeps."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics as tm
from pyarrow.fs import LocalFileSystem
from sklearn.metrics import f1_score
from torch.nn.functional import cross_entropy
from torchmetrics.detection.mean_ap import MeanAveragePrecision

from ray_syncval._ray.context import current_context, set_context
from ray_syncval._ray.worker.scores import Scored
from ray_syncval._results.intervals import RowSums, scrambled
from ray_syncval._results.row_files import read_rows
from ray_syncval._validation import jackknife
from tests.helpers import labelled, network
from tests.lightning.modules import by_default, loader, module_of, pl, trainer_of
from tests.torchvision_stand_in import torchvision_stand_in

ROWS = 83


def step(self, logits, target, batch_idx):
    self.log("loss", cross_entropy(logits, target), on_step=True, on_epoch=True)
    self.log("worst", cross_entropy(logits, target), reduce_fx="max")
    self.accuracy(logits, target)
    self.log("accuracy", self.accuracy)
    self.several.update(logits, target)


def end(self):
    self.log_dict(self.several.compute())
    self.several.reset()


def stored(directory, tuned, data=lambda: loader(ROWS), make=None, **how):
    """On rank 0, the sums of each key of a report, or why it has none."""
    classes = {"task": "multiclass", "num_classes": 3, "average": "macro"}
    several = {"f1": tm.F1Score(**classes), "a_precision": tm.Precision(**classes)}
    metrics = {"accuracy": tm.Accuracy(**classes), "several": tm.MetricCollection(several)}
    module, trainer = make() if make else module_of(pl, step, end, **metrics), trainer_of(pl)
    before, scored = current_context(), Scored(LocalFileSystem(), str(directory), [tuned])
    session = SimpleNamespace(
        observers=lambda _, m: scored.observers(m, **how), note_scored=scored.note
    )
    set_context(replace(before, session=session))
    try:
        by_default(lambda: trainer.validate(module, data(), verbose=False))
        values = {key: value.item() for key, value in trainer.callback_metrics.items()}
        scored.report(values, values)
        scored.close()
    finally:
        set_context(before)
    found = (read_rows(LocalFileSystem(), str(directory), key).scores for key in values)
    return {key: each[0].sums for key, each in zip(values, found, strict=True) if each}


@pytest.mark.parametrize("size", [1, 2])
def test_means_and_metrics_have_the_sums_of_their_rows(ranks, tmp_path, size):
    def job(rank):
        return stored(tmp_path, "val_score")

    sums = ranks.run(size, job)[0] if size > 1 else job(0)
    assert {k for k, each in sums.items() if isinstance(each, RowSums)} == sums.keys() - {"worst"}
    inputs, target = labelled(ROWS).tensors
    logits = network()(inputs).detach()
    losses = cross_entropy(logits, target, reduction="none").split(4)
    loss = sums["loss_epoch"]
    expected = sorted(float(each.sum()) for each in losses)
    assert sorted(loss.totals[loss.weights > 0]) == pytest.approx(expected, rel=1e-5)

    f1 = f1_score(target, logits.argmax(1), average="macro")
    assert sums["f1"].totals.sum() / sums["f1"].weights.sum() == pytest.approx(f1)


@pytest.mark.parametrize("size", [1, 2])
def test_large_inputs_have_the_same_sums(ranks, tmp_path, size):
    def job(rank):
        with mock.patch.object(jackknife, "_FEW_BYTES", 100):
            return stored(tmp_path, "f1").get("f1")

    sums = ranks.run(size, job)[0] if size > 1 else job(0)
    inputs, target = labelled(ROWS).tensors
    found, buckets = network()(inputs).argmax(1), scrambled(np.arange(ROWS)) % 20
    rest = [buckets != bucket for bucket in range(21)]
    *left_out, whole = (f1_score(target[k], found[k], average="macro") for k in rest)
    sizes = sums.weights[:20]
    pull = (ROWS - sizes) * (whole - np.array(left_out))
    assert sums.totals[:20] == pytest.approx(pull + sizes * (whole - pull.sum() / ROWS), abs=1e-4)


def test_a_detection_map_that_equals_its_other_parts_has_sums(tmp_path):
    def detect(self, logits, target, batch_idx):
        box = torch.tensor([[0.0, 0, 9, 9]])
        for row, label in zip(logits, target, strict=True):  # Each image is an update.
            found = {"boxes": box, "scores": row.max()[None], "labels": row.argmax()[None]}
            self.map.update([found], [{"boxes": box, "labels": label[None]}])

    def log(self):
        result = self.map.compute()
        self.log_dict({"val_mAP": result["map"], "val_map_50": result["map_50"]})

    with torchvision_stand_in():
        metric = MeanAveragePrecision(iou_thresholds=[0.5])
        sums = stored(tmp_path, "val_mAP", make=lambda: module_of(pl, detect, log, map=metric))
    assert sums["val_mAP"].weights.sum() == ROWS and "in parts" in sums["val_mAP"].data


def test_resample_by_gets_the_batch_once(tmp_path):
    calls = []

    def key(batch, target):
        calls.append(len(target))
        return batch[0][:, 0] > 0

    weights = stored(tmp_path, "f1", resample_by=key)["f1"].weights
    above = int((labelled(ROWS).tensors[0][:, 0] > 0).sum())
    assert set(weights) == {0, above, ROWS - above} and sum(calls) == ROWS
    assert "`resample_by` failed" in stored(tmp_path / "b", "f1", resample_by=divmod)["f1"]


def test_only_the_same_rows_are_paired(ranks, tmp_path):
    def f1(name, **options):
        return stored(tmp_path / name, "f1", lambda: loader(ROWS, **options)).get("f1")

    ours, other = ranks.run(2, lambda rank: (f1("a"), f1("b", seed=1)))[0]
    alone = f1("c", batch=9)
    assert (ours.data, ours.targets) == (alone.data, alone.targets) != (other.data, other.targets)


def test_each_loader_has_its_own_sums(ranks, tmp_path):
    sums = ranks.run(2, lambda rank: stored(tmp_path, "f1", lambda: [loader(40), loader(3)]))[0]
    assert sums["loss_epoch/dataloader_idx_0"].rows == 40
    assert isinstance(sums["loss_epoch/dataloader_idx_1"], str) and isinstance(sums["f1"], str)
