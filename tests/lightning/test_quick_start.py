"""The steps of Ray's guide to Lightning with the swap alone, on 23 validation rows. One sweep."""

from pathlib import Path

import pytest
import ray.data
import ray.train
import torch
from ray import tune
from ray.train import ScalingConfig
from ray.train import lightning as ray_lightning
from torch.nn.functional import cross_entropy

from ray_syncval import SyncValTrainer
from ray_syncval._results.caveats import read_caveats
from ray_syncval._results.row_files import read_rows
from tests.helpers import labelled, loss_of
from tests.lightning.modules import QUIET, loader, module_of, pl

pytestmark = pytest.mark.slow


def step(self, logits, target, batch_idx):
    self.log("val_loss", cross_entropy(logits, target), sync_dist=True)


def carry(self, logits, target, batch_idx):
    """Every rank must run every batch of this one."""
    self.worst = max(self.worst, float(logits.max()))
    self.log("worst", self.worst)
    step(self, logits, target, batch_idx)


def gather(self, logits, target, batch_idx):
    self.log("val_loss", self.all_gather(cross_entropy(logits, target)).mean())


STEPS = {"gathers": gather, "carries": carry}


class OtherWeights(pl.Callback):
    """As a schedule-free optimizer's hooks do, but not in the first epoch."""

    def on_validation_start(self, trainer, module):
        self.own = module.net[0].weight.clone()
        module.net[0].weight.mul_(2 if trainer.current_epoch else 1)

    def on_validation_epoch_end(self, trainer, module):
        module.net[0].weight.copy_(self.own)


def train_loop(config):
    case = config["case"]
    trainer = pl.Trainer(
        max_epochs=2,
        devices="auto",
        strategy=ray_lightning.RayDDPStrategy(),
        plugins=[ray_lightning.RayLightningEnvironment()],
        callbacks=[ray_lightning.RayTrainReportCallback()]
        + [OtherWeights()] * (case == "other weights"),
        **QUIET,
    )
    trainer = ray_lightning.prepare_trainer(trainer)
    val_loader = loader(batch=2)
    if case == "Ray Data":
        val_loader = ray.train.get_dataset_shard("val").iter_torch_batches(
            batch_size=4, collate_fn=lambda batch: labelled(23)[batch["id"].tolist()]
        )
    module = module_of(pl, STEPS.get(case, step), worst=0.0)
    trainer.fit(module, loader(32, seed=1, shuffle=True), val_loader)


@pytest.fixture(scope="module")
def trials(sweep):
    """By case: the last report's loss, that of its checkpoint, the warnings' names, and sums."""
    trainer = SyncValTrainer(
        train_loop,
        scaling_config=ScalingConfig(num_workers=2),
        datasets={"val": ray.data.range(23, override_num_blocks=2)},
        timeout=100,
    )
    space = {"case": tune.grid_search(["other weights", "gathers", "plain", "carries", "Ray Data"])}
    results, _ = sweep(trainer, space, reuse_actors=True, max_concurrent_trials=1)
    return {
        each.config["case"]: (
            each.metrics["val_loss"],
            true_loss(each.checkpoint),
            {caveat.name for caveat in read_caveats(each.filesystem, each.path)},
            [s.sums for s in read_rows(each.filesystem, each.path, "val_loss").scores],
        )
        for each in results
    }


def true_loss(checkpoint):
    module = module_of(pl, step)
    module.load_state_dict(torch.load(Path(checkpoint.path, "checkpoint.ckpt"))["state_dict"])
    return loss_of(module.net, labelled(23))


@pytest.mark.parametrize("case", ["plain", "carries", "Ray Data"])
def test_the_swap_alone_gives_the_true_loss(trials, case):
    reported, true, warnings, _ = trials[case]
    assert (reported, warnings) == (pytest.approx(true, rel=1e-6), set())


@pytest.mark.parametrize("case", ["plain", "carries"])
def test_the_swap_alone_keeps_each_epochs_sums_for_compare(trials, case):
    _, true, _, (first, last) = trials[case]
    assert (first.rows, last.rows) == (23, 23)
    assert last.totals.sum() / last.weights.sum() == pytest.approx(true, rel=1e-6)


@pytest.mark.parametrize(
    ("case", "name"), [("gathers", "inexact-validation"), ("other weights", "unscored-checkpoint")]
)
def test_the_swap_alone_warns_of_a_score_that_is_not_the_checkpoints(trials, case, name):
    reported, true, warnings, _ = trials[case]
    assert reported != pytest.approx(true, rel=1e-4) and warnings == {name}
