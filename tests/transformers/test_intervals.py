"""An evaluation's scores have sums for `compare`, from the record that a session keeps."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from pyarrow.fs import LocalFileSystem
from ray.train import Checkpoint
from sklearn.metrics import f1_score

from ray_syncval._ray.context import current_context, set_context
from ray_syncval._ray.worker.scores import Scored
from ray_syncval._results.row_files import read_rows
from ray_syncval.transformers import with_exact_evaluation
from tests.transformers import trainers as tiny

RNG = np.random.default_rng(0)
ROWS = [{"input_ids": RNG.integers(1, 4, 2 + n % 5).tolist()} for n in range(37)]


def labelled(rows):
    return {**(batch := tiny.collate(rows)), "labels": batch["labels"][:, 0]}


def f1(prediction):
    logits, labels = prediction
    return {"f1": f1_score(labels, logits.argmax(1), average="macro")}


def classifier(directory, compute=f1, **arguments):
    config = hf.BertConfig(**tiny.BERT, num_labels=4)
    model = tiny.seeded(hf.BertForSequenceClassification, config)
    options = {"data_collator": labelled, "compute_metrics": compute}
    return tiny.trainer_of(model, directory, 4, ROWS, options=options, **arguments)


def stored(trainer, directory, checkpoint=lambda: None, **how):
    """On rank 0, the sums of each score, or why it has none."""
    fs, directory = LocalFileSystem(), str(directory / "rows")
    before, scored = current_context(), Scored(fs, directory, ["eval_loss"])
    session = SimpleNamespace(observers=lambda _, model: scored.observers(model, **how))
    set_context(replace(before, session=session))
    try:
        values = tiny.untimed(with_exact_evaluation(trainer).evaluate())
        values.setdefault("eval_f1", 0.5)
        scored.report(values, values, None, checkpoint())
        scored.close()
    finally:
        set_context(before)
    if before.exchange("test").rank == 0:
        return {key: read_rows(fs, directory, key).scores[0].sums for key in values}


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)])
def on_rank_0(request):
    if request.param == 1:
        return lambda job: job()
    run = request.getfixturevalue("on_ranks")
    return lambda job: run(2, job, alike=False)[0]


def test_the_loss_has_each_batchs_tokens(on_rank_0, tmp_path):
    sums = on_rank_0(lambda: stored(tiny.trainer_of(tiny.tiny_gpt(), tmp_path, 4, ROWS), tmp_path))
    loss, batches = sums["eval_loss"], [ROWS[n : n + 4] for n in range(0, 37, 4)]
    whole = tiny.as_one_batch(tiny.tiny_gpt(), tmp_path, ROWS)
    assert loss.totals.sum() / loss.weights.sum() == pytest.approx(whole, rel=1e-5)
    expected = [tiny.as_one_batch(tiny.tiny_gpt(), tmp_path, batch) for batch in batches]
    own = loss.weights > 0
    assert sorted(loss.totals[own] / loss.weights[own]) == pytest.approx(sorted(expected), rel=1e-5)


def test_a_loss_by_row_weighs_the_short_batch_by_its_rows(on_rank_0, tmp_path):
    def job():
        return stored(tiny.trainer_of(tiny.seeded(tiny.Tagger, False), tmp_path, 4, ROWS), tmp_path)

    weights = on_rank_0(job)["eval_loss"].weights
    assert sorted(weights[weights > 0]) == [1, *[4] * 9]


def test_compute_metrics_is_resampled_when_asked(on_rank_0, tmp_path):
    sums = on_rank_0(lambda: stored(classifier(tmp_path), tmp_path, resample=True))
    batch = labelled(ROWS)
    with torch.no_grad():
        logits, labels = classifier(tmp_path).model.eval()(**batch).logits, batch["labels"]
    assert sums["eval_loss"].totals.sum() == pytest.approx(37 * F.cross_entropy(logits, labels))
    whole = f1((logits.numpy(), labels.numpy()))["f1"]
    assert sums["eval_f1"].totals.sum() / sums["eval_f1"].weights.sum() == pytest.approx(whole)


def test_compute_metrics_is_called_once_unless_asked(on_rank_0, tmp_path):
    def job():
        calls = []
        trainer = classifier(tmp_path, lambda given: calls.append(1) or f1(given))
        return stored(trainer, tmp_path), len(calls)

    sums, calls = on_rank_0(job)
    assert calls == 1 and "resample=True" in sums["eval_f1"]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_checkpoint_with_other_weights_is_told_of(tmp_path, shift):
    def checkpoint():
        trainer.model.classifier.bias.data += shift
        trainer.save_model(str(tmp_path / "saved"))
        return Checkpoint.from_directory(tmp_path / "saved")

    stored(trainer := classifier(tmp_path), tmp_path, checkpoint)
    texts = [path.read_bytes() for path in (tmp_path / "rows").rglob("*") if path.is_file()]
    assert any(b"unscored-checkpoint" in text for text in texts) == bool(shift)


def test_predictions_in_a_list_of_batches_are_not_taken_for_rows(tmp_path):
    trainer = classifier(tmp_path, lambda given: {"f1": 0.25}, eval_do_concat_batches=False)
    assert "for each row" in stored(trainer, tmp_path, resample=True)["eval_f1"]
