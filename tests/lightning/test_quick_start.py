"""The steps of Ray's guide to Lightning, on a small network and 23 validation rows."""

from pathlib import Path

import pytest
import ray.data
import ray.train
import torch
from ray.train import ScalingConfig
from ray.train import lightning as ray_lightning
from torch.nn.functional import cross_entropy

from ray_syncval import SyncValTrainer
from ray_syncval.lightning import with_exact_validation
from tests.helpers import labelled, loss_of
from tests.lightning.modules import QUIET, loader, module_of, pl
from tests.quick_start import best_and_warnings

pytestmark = pytest.mark.slow


def step(self, logits, target, batch_idx):
    self.log("val_loss", cross_entropy(logits, target), sync_dist=True)


def train_loop(config):
    trainer = pl.Trainer(
        max_epochs=2,
        devices="auto",
        strategy=ray_lightning.RayDDPStrategy(),
        plugins=[ray_lightning.RayLightningEnvironment()],
        callbacks=[ray_lightning.RayTrainReportCallback()],
        **QUIET,
    )
    trainer = ray_lightning.prepare_trainer(trainer)
    if config["exact"]:
        trainer = with_exact_validation(trainer)
    val_loader = loader()
    if config.get("from_ray_data"):
        val_loader = ray.train.get_dataset_shard("val").iter_torch_batches(
            batch_size=4, collate_fn=lambda batch: labelled(23)[batch["id"].tolist()]
        )
    trainer.fit(module_of(pl, step), loader(32, seed=1, shuffle=True), val_loader)


def true_loss(best):
    module = module_of(pl, step)
    module.load_state_dict(torch.load(Path(best.checkpoint.path, "checkpoint.ckpt"))["state_dict"])
    return loss_of(module.net, labelled(23))


def test_the_swap_alone_warns(sweep, warnings_given):
    best, (ended,), (picked,) = best_and_warnings(
        sweep, warnings_given, train_loop, "val_loss", False
    )
    assert best.metrics["val_loss"] != pytest.approx(true_loss(best), rel=1e-4)
    for text in (ended, picked):
        assert "24 rows of a set of 23" in text and "with_exact_validation(trainer)" in text


def test_the_fix_gives_the_true_loss(sweep, warnings_given):
    best, *warnings = best_and_warnings(sweep, warnings_given, train_loop, "val_loss", True)
    assert best.metrics["val_loss"] == pytest.approx(true_loss(best), rel=1e-6)
    assert warnings == [[], []]


def test_a_ray_dataset_is_scored_whole_after_a_sanity_check(sweep, warnings_given):
    trainer = SyncValTrainer(
        train_loop,
        scaling_config=ScalingConfig(num_workers=2),
        datasets={"val": ray.data.range(23, override_num_blocks=2)},
        exact_datasets=["val"],
        timeout=60,
    )
    (last,), _ = sweep(trainer, {"exact": True, "from_ray_data": True})
    assert last.metrics["val_loss"] == pytest.approx(true_loss(last), rel=1e-6)
    assert warnings_given("ignore_warnings") == []
