"""Ray's Lightning strategy and callback under `SyncValTrainer`. One trial runs every schedule."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import ray.train
import torch
from ray.train import ScalingConfig
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import R2Score

from ray_syncval import SyncValTrainer, compare, validate
from tests.lightning.population import assert_trained_as_configured, run_pbt

pytestmark = pytest.mark.slow
GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(23, 3, generator=GENERATOR), torch.randn(23, 1, generator=GENERATOR)

# The hook that logs the score, the trainer's options, and the epochs that end with a fresh score.
# An epoch has 4 batches.
SCHEDULES = [
    ("on_train_epoch_end", {}, [0, 1, 2, 3]),
    ("every_second_epoch", {}, [0, 2]),
    ("module", {}, []),
    ("on_train_epoch_start", {}, []),
    ("on_train_batch_end", {}, [0, 1, 2, 3]),
    ("first_batch", {}, []),
    ("on_validation_epoch_end", {}, [0, 1, 2, 3]),
    ("on_validation_epoch_end", {"check_val_every_n_epoch": 2}, [1, 3]),
    ("on_validation_epoch_end", {"val_check_interval": 3}, []),
    ("on_validation_epoch_end", {"val_check_interval": 3, "check_val_every_n_epoch": None}, [2]),
    ("on_validation_epoch_end", {"max_steps": 6}, [0]),
    ("every_second_validation", {}, [0, 2]),
]


class Module(pl.LightningModule):
    def __init__(self, where):
        super().__init__()
        self.where = where
        self.net = nn.Linear(3, 1)
        self.scores = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_epoch_end(self):
        self.score_if("module")

    def score_if(self, where, due=True):
        if where == self.where and due:
            loader = DataLoader(TensorDataset(X, Y), batch_size=5)
            score = validate(self.trainer.model, loader, {"loss": nn.MSELoss()})["loss"]
            self.scores.append(score)
            self.log("val_loss", torch.tensor(score, dtype=torch.float64))


class Validate(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.score_if("on_train_epoch_start")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        module.score_if("on_train_batch_end")
        module.score_if("first_batch", index == 0)

    def on_validation_epoch_end(self, trainer, module):
        module.score_if("on_validation_epoch_end")
        module.score_if("every_second_validation", trainer.current_epoch % 2 == 0)

    def on_train_epoch_end(self, trainer, module):
        module.score_if("on_train_epoch_end")
        module.score_if("every_second_epoch", trainer.current_epoch % 2 == 0)


def fit(where, callbacks=(), **options):
    torch.manual_seed(0)
    module = Module(where)
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[Validate(), RayTrainReportCallback(), *callbacks],
        max_epochs=4,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = DataLoader(TensorDataset(X, Y), batch_size=3)
    trainer.fit(module, loader, loader)
    return module


def loop():
    for where, options, _ in SCHEDULES:
        fit(where, **options)
        ray.train.report({"end": {}})
    stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=99, patience=2)
    saving = pl.callbacks.ModelCheckpoint(monitor="val_loss")
    scores = fit("on_train_epoch_end", [stopping, saving]).scores
    seen = {"stopping": stopping.best_score, "saving": saving.best_model_score, "scores": scores}
    ray.train.report({"end": seen})


@pytest.fixture(scope="module")
def fits(sweep):
    """The reports of each fit, and the one that marks its end."""
    _, reports = sweep(SyncValTrainer(loop, scaling_config=ScalingConfig(num_workers=2)))
    ends = [number for number, report in enumerate(reports) if "end" in report]
    starts = [0] + [end + 1 for end in ends]
    return [(reports[a:b], reports[b]["end"]) for a, b in zip(starts, ends, strict=False)]


def reference(report):
    weights = torch.load(report["saved"] / "checkpoint.ckpt")["state_dict"]
    output = X.numpy() @ weights["net.weight"].numpy().T + weights["net.bias"].numpy()
    return float(((output - Y.numpy()) ** 2).mean())


@pytest.mark.parametrize("number", range(len(SCHEDULES)), ids=[f"{w}{o}" for w, o, _ in SCHEDULES])
def test_a_score_is_reported_only_with_its_own_weights(fits, number):
    reports, _ = fits[number]
    scored = [report for report in reports if "val_loss" in report]
    assert [report["epoch"] for report in scored] == SCHEDULES[number][2]
    assert len(reports) >= 2
    assert all("train_loss" in report for report in reports)
    for report in scored:
        assert report["val_loss"] == pytest.approx(reference(report), rel=1e-6)


def test_every_bit_reaches_tune_and_lightnings_callbacks(fits):
    reports, seen = fits[-1]
    scores = seen["scores"]
    assert scores == pytest.approx([reference(report) for report in reports], rel=1e-6)
    assert [report["val_loss"] for report in reports] == scores
    assert (len(scores), seen["stopping"], seen["saving"]) == (3, scores[0], min(scores))


class Data(pl.LightningDataModule):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def train_dataloader(self):
        return DataLoader(TensorDataset(X, Y), self.batch, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(X, Y), self.batch)


class Tuned(pl.LightningModule):
    """As the guides of Ray and Lightning write one."""

    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.r2, self.outputs = nn.Linear(3, 1), R2Score(), []

    def training_step(self, batch, batch_idx):
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        output = self.net(batch[0])
        self.r2.update(output, batch[1])
        self.log_dict({"val_loss": nn.functional.mse_loss(output, batch[1]), "r2": self.r2})
        self.outputs.append((output - batch[1]).square())

    def on_validation_epoch_end(self):
        self.log("gathered", self.all_gather(torch.cat(self.outputs)).mean(), sync_dist=True)
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


def resuming(config):
    trainer = pl.Trainer(
        max_epochs=3,
        devices="auto",
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        enable_progress_bar=False,
    )
    checkpoint = ray.train.get_checkpoint()
    start = checkpoint and Path(checkpoint.to_directory(), "checkpoint.ckpt")
    trainer.fit(Tuned(config["lr"]), Data(config["batch"]), ckpt_path=start)


@pytest.fixture(scope="module")
def population(sweep):
    return run_pbt(sweep, resuming, "r2", "max")


def test_a_clone_trains_at_its_own_rate(population):
    assert_trained_as_configured(population[1], "rate")
    for report in population[1]:
        assert [report["val_loss"], report["gathered"]] == pytest.approx(
            [reference(report)] * 2, 1e-5
        )


@pytest.mark.parametrize(("metric", "mode"), [("val_loss", "min"), ("r2", "max")])
def test_logged_scores_get_intervals_at_any_batch_size(population, metric, mode):
    found = compare(population[0], metric, mode)
    assert found.tied, found.reason
