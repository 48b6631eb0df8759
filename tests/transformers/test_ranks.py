"""What is said of a Transformers evaluation on two gloo ranks."""

import os

import pytest
import transformers as hf

from ray_syncval._base.warn import process_warnings
from ray_syncval._ray.worker.frameworks import FrameworkReports
from ray_syncval.transformers import with_exact_evaluation
from tests.helpers import cross_entropy
from tests.transformers.test_quick_start import IDS, LABELS, REVIEWS, classifier_trainer
from tests.transformers.test_transformers import reference, tiny_gpt, trainer_of


class KeepsItsOwnScore(hf.Trainer):
    """As TRL's `SFTTrainer` keeps its token accuracy."""

    tokens = 0

    def compute_loss(self, model, inputs, **options):
        self.tokens = int(self.accelerator.gather_for_metrics((inputs["labels"] >= 0).sum()).sum())
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, *args):
        super().log({**logs, "eval_tokens": self.tokens}, *args)


def evaluations(rank, directory):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    swapped = {}
    for averages in (True, False):
        reports, trainer = FrameworkReports(), classifier_trainer(directory)
        trainer.args.average_tokens_across_devices = averages
        loss = reports.fresh_metrics(trainer.evaluate(REVIEWS[:16]))["eval_loss"]
        swapped[averages] = loss, [each.message for each in reports.caveats()]
    trainer = with_exact_evaluation(trainer_of(tiny_gpt(), directory, kind=KeepsItsOwnScore))
    loss = trainer.evaluate()["eval_loss"]
    return swapped, loss, [each.message for each in process_warnings.take_caveats()]


def test_a_scaled_loss_and_a_subclasss_own_score_are_told(doomed, tmp_path):
    (swapped, loss, (message,)), other = doomed.run(2, lambda rank: evaluations(rank, tmp_path))
    true = cross_entropy(classifier_trainer(tmp_path).model.eval()(IDS[:16]).logits, LABELS[:16])
    assert swapped[False] == (pytest.approx(true, rel=1e-6), [])
    # Some versions of Transformers double it.
    assert swapped[True][0] == pytest.approx(true, rel=1e-6) or "2 times" in swapped[True][1][0]
    assert loss == pytest.approx(reference(tiny_gpt()), rel=1e-6)
    assert "so ['eval_tokens'] may not be exact. ['eval_loss'] are." in message and not other[2]
