"""What a report hears of Lightning's own validation."""

import pytest
import torch
import torchmetrics as tm
from torch.nn.functional import cross_entropy

from ray_syncval import SyncValError, validate
from ray_syncval._ray.worker.frameworks import FrameworkReports
from ray_syncval.lightning import with_exact_validation
from tests.helpers import LOSS
from tests.lightning.modules import loader, log_loss, module_of, pl, trainer_of


def log_synced(self, logits, target, batch_idx):
    self.log("loss", cross_entropy(logits, target), sync_dist=True)
    self.accuracy.update(logits, target)
    self.log("accuracy", self.accuracy)


def messages(reports):
    assert {each.name for each in reports.caveats()} <= {"inexact-validation"}
    return [each.message for each in reports.caveats()]


@pytest.mark.parametrize(
    ("rows", "step", "end", "options", "fault"),
    [
        (23, log_synced, None, {}, "2 ranks read 24 rows of a set of 23"),
        (24, log_synced, None, {"limit_val_batches": 2}, "2 ranks read 16 rows of a set of 24"),
        (24, log_loss, None, {}, "each rank logs ['loss'] from its own rows"),
        (24, log_synced, lambda self: self.log("f1", 0.5), {}, "a hook works out ['f1']"),
        (24, log_synced, None, {"use_distributed_sampler": False}, "nothing shows that 2 ranks"),
        (24, log_synced, None, {}, None),
    ],
)
def test_values_reported_by_hand(ranks, rows, step, end, options, fault):
    def job(rank, change=lambda trainer: trainer):
        reports, trainer = FrameworkReports(), change(trainer_of(pl, **options))
        module = module_of(pl, step, end, accuracy=tm.Accuracy("multiclass", num_classes=3))
        for _ in range(2):
            (values,) = trainer.validate(module, loader(rows), verbose=False)
            reports.fresh_metrics({"renamed": values["loss"]})
        return messages(reports)

    found = ranks.agreed(2, job)
    assert len(found) == bool(fault)
    assert all(
        fault in message and "with_exact_validation(trainer)" in message for message in found
    )
    assert ranks.agreed(2, lambda rank: job(rank, with_exact_validation)) == []


def test_a_trainer_that_is_gone_by_the_report(ranks):
    def job(rank):
        reports, seen = FrameworkReports(), []
        module = module_of(pl, lambda *_: seen.append(reports.is_evaluating()))
        module.on_train_batch_start = lambda *_: seen.append(reports.is_evaluating())
        trainer_of(pl, max_epochs=1, num_sanity_val_steps=0).fit(module, loader(8), loader(7))
        reports.fresh_metrics({"loss": 0.5})
        return seen, messages(reports)

    seen, (message,) = ranks.agreed(2, job)
    assert seen == [False, True] and "8 rows of a set of 7" in message


def test_a_score_from_validate_is_not_doubted(ranks):
    def job(rank):
        def end(self):
            scores = validate(self.net, loader(), LOSS)
            reports.note_exact(scores)
            self.log("exact", scores["loss"])

        reports, trainer = FrameworkReports(), trainer_of(pl)
        (values,) = trainer.validate(module_of(pl, log_loss, end), loader(), verbose=False)
        reports.fresh_metrics({"exact": torch.tensor(values["exact"])})
        before = messages(reports)
        reports.fresh_metrics({key: float(rank) for key in values})
        return len(before), len(messages(reports))

    assert ranks.agreed(2, job) == (0, 1)


def test_one_device_is_not_doubted():
    reports, trainer = FrameworkReports(), trainer_of(pl)
    reports.fresh_metrics(trainer.validate(module_of(pl, log_loss), loader(), verbose=False)[0])
    assert reports.caveats() == []


def test_a_lightning_that_is_too_old_is_named(monkeypatch):
    package = pl.__name__.partition(".")[0]
    monkeypatch.setattr(f"{package}.__version__", "2.0.9")
    with pytest.raises(SyncValError, match=rf"this is 2\.0\.9.*pip install '{package}>=2\.1'"):
        with_exact_validation(trainer_of(pl))
