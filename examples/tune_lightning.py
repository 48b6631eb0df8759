"""Tune a Lightning module on handwritten digits with two workers a trial, and check the winner.

The module is written as for one device. Under SyncValTrainer its logged loss, its torchmetrics
object and its list of outputs all cover every row once. The script reloads the best checkpoint in
this process, scores it with scikit-learn, and fails if that is not the reported score.

Needs, in a clone: pip install '.[lightning,examples]'
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import ray
import torch
from ray import tune
from ray.train import Checkpoint, ScalingConfig
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, f1_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValTrainer, best_result

try:
    import lightning.pytorch as pl
except ModuleNotFoundError:
    sys.exit("This example needs Lightning: pip install 'ray-syncval[lightning]'.")
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback
from torchmetrics import Accuracy

EPOCHS = 3
VALIDATION_ROWS = 301


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x = torch.tensor(digits.data[order] / 16, dtype=torch.float32)
    y = torch.tensor(digits.target[order])
    return (
        TensorDataset(x[VALIDATION_ROWS:], y[VALIDATION_ROWS:]),
        TensorDataset(x[:VALIDATION_ROWS], y[:VALIDATION_ROWS]),
    )


class Classifier(pl.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
        )
        self.accuracy = Accuracy("multiclass", num_classes=10)
        self.outputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", self.accuracy)
        self.outputs.append((batch[1], logits.argmax(1)))

    def on_validation_epoch_end(self) -> None:
        labels, predictions = map(torch.cat, zip(*self.outputs, strict=True))
        self.log("val_f1", f1_score(labels, predictions, average="macro"))
        self.outputs.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


def train_loop(config: dict) -> None:
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback(), pl.callbacks.EarlyStopping("val_loss", patience=2)],
        enable_checkpointing=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = [DataLoader(config[name], batch_size=32) for name in ("train_set", "val_set")]
    trainer.fit(Classifier(config["lr"]), *loaders)


def score_in_one_process(checkpoint: Checkpoint, val_set: TensorDataset) -> list[float]:
    with checkpoint.as_directory() as directory:
        model = Classifier.load_from_checkpoint(Path(directory, "checkpoint.ckpt"), "cpu").eval()
    x, y = val_set.tensors
    with torch.no_grad():
        probabilities = model(x).double().softmax(1).numpy()
    predictions = probabilities.argmax(1)
    f1 = f1_score(y, predictions, average="macro")
    return [log_loss(y, probabilities), accuracy_score(y, predictions), f1]


def main() -> int:
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    train_set, val_set = load_data()
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop,
                train_loop_config={"train_set": train_set, "val_set": val_set},
                scaling_config=ScalingConfig(num_workers=2),
            ),
            param_space={"lr": tune.grid_search([0.001, 0.1])},
            tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
        best = best_result(results)
        checked = score_in_one_process(best.checkpoint, val_set)
    ray.shutdown()

    reported = [best.metrics[name] for name in ("val_loss", "val_accuracy", "val_f1")]
    print(f"\nBest: lr={best.config['lr']}, epoch {best.metrics['training_iteration']}")
    print("  reported                  loss {:.6f}, accuracy {:.6f}, F1 {:.6f}".format(*reported))
    print("  checkpoint, scikit-learn  loss {:.6f}, accuracy {:.6f}, F1 {:.6f}".format(*checked))
    if results.errors or not np.allclose(reported, checked, rtol=1e-5):
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
