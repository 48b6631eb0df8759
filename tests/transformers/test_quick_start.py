"""The steps of Ray's guide to Transformers, on a small classifier and 23 validation rows."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

from ray_syncval._ray.worker.frameworks import FrameworkReports
from ray_syncval.transformers import with_exact_evaluation
from tests.helpers import cross_entropy
from tests.quick_start import best_and_warnings
from tests.transformers.test_transformers import tiny_gpt, trainer_of

pytestmark = pytest.mark.slow
GENERATOR = torch.Generator().manual_seed(0)
IDS, LABELS = (
    torch.randint(n, shape, generator=GENERATOR) for n, shape in [(20, (23, 6)), (5, (23,))]
)
REVIEWS = [{"input_ids": ids, "labels": label} for ids, label in zip(IDS, LABELS, strict=True)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def classifier_trainer(directory="test_trainer"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=20, num_labels=5, initializer_range=0.5, **sizes)
    arguments = hf.TrainingArguments(
        str(directory),
        eval_strategy="epoch",
        save_strategy="epoch",
        num_train_epochs=2,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = hf.BertForSequenceClassification(config)
    return hf.Trainer(model, arguments, None, REVIEWS, REVIEWS, compute_metrics=accuracy)


def train_loop(config):
    trainer = classifier_trainer()
    trainer.add_callback(RayTrainReportCallback())
    trainer = prepare_trainer(trainer)
    if config["exact"]:
        trainer = with_exact_evaluation(trainer)
    trainer.train()


def true_scores(best):
    path = Path(best.checkpoint.path, "checkpoint")
    logits = hf.BertForSequenceClassification.from_pretrained(path).eval()(IDS).logits
    return cross_entropy(logits, LABELS), (logits.argmax(1) == LABELS).double().mean().item()


def test_the_swap_alone_warns(sweep, warnings_given):
    best, (ended,), (picked,) = best_and_warnings(
        sweep, warnings_given, train_loop, "eval_loss", False
    )
    assert best.metrics["eval_loss"] != pytest.approx(true_scores(best)[0], rel=1e-4)
    for text in (ended, picked):
        assert "32 rows of a set of 23" in text and "with_exact_evaluation(trainer)" in text


def test_the_fix_gives_the_true_scores(sweep, warnings_given):
    best, *warnings = best_and_warnings(sweep, warnings_given, train_loop, "eval_loss", True)
    reported = best.metrics["eval_loss"], best.metrics["eval_accuracy"]
    assert reported == pytest.approx(true_scores(best), rel=1e-6)
    assert warnings == [[], []]


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_a_loss_over_tokens_reported_by_hand_is_doubted_on_one_rank_too(tmp_path, call):
    def caveats(trainer):
        reports = FrameworkReports()
        reports.fresh_metrics({"epoch": 0})
        assert reports.caveats() == []
        rows = trainer.eval_dataset
        reports.fresh_metrics(
            trainer.evaluate() if call == "evaluate" else trainer.predict(rows)[2]
        )
        return reports.caveats()

    (found,) = caveats(trainer_of(tiny_gpt(), tmp_path))
    assert found.name == "inexact-validation" and "not the loss per token" in found.message
    assert caveats(with_exact_evaluation(trainer_of(tiny_gpt(), tmp_path))) == []
    assert caveats(classifier_trainer(tmp_path)) == []


def test_the_trainers_own_loop_is_known_and_remembered(tmp_path):
    reports, seen = FrameworkReports(), []
    options = {"compute_metrics": lambda _: seen.append(reports.is_evaluating()) or {}}
    scores = trainer_of(tiny_gpt(), tmp_path, options=options).evaluate()
    reports.fresh_metrics(scores)
    assert (seen, reports.is_evaluating(), len(reports.caveats())) == ([True], False, 1)


def test_a_trainer_with_its_own_loop_is_not_sent_to_a_refusal(tmp_path):
    class OwnLoop(hf.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            return super().evaluation_loop(*args, **kwargs)

    reports, trainer = FrameworkReports(), trainer_of(tiny_gpt(), tmp_path, kind=OwnLoop)
    reports.fresh_metrics(trainer.evaluate())
    (found,) = reports.caveats()
    assert "ray_syncval.validate(" in found.message and "with_exact" not in found.message
