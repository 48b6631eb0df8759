"""Tune a Lightning module on handwritten digits with two workers a trial, and check the winner.

One small callback logs exact scores, which EarlyStopping, ModelCheckpoint and Ray's callback then
read. The script reloads the best checkpoint in this process, scores it with scikit-learn, and fails
if that is not the reported score.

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
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import Mean, SyncValCallback, SyncValTrainer, best_result, validate

try:
    import lightning.pytorch as pl
except ModuleNotFoundError:
    sys.exit("This example needs Lightning: pip install 'ray-syncval[lightning]'.")
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback

EPOCHS = 4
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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


def train_loop(config: dict) -> None:
    pl.seed_everything(0, verbose=False)
    val_loader = DataLoader(config["val_set"], batch_size=32)
    metrics = {
        "val_loss": nn.CrossEntropyLoss(),
        "val_accuracy": Mean(lambda output, target: output.argmax(1) == target),
    }

    class Validate(pl.Callback):
        def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
            for name, score in validate(trainer.model, val_loader, metrics).items():
                # Lightning would round a Python float to 32 bits.
                module.log(name, torch.tensor(score, dtype=torch.float64))

    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[
            Validate(),  # Before Ray's callback, which reports what has been logged so far.
            RayTrainReportCallback(),
            pl.callbacks.EarlyStopping("val_loss", patience=2),
            pl.callbacks.ModelCheckpoint(monitor="val_loss"),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(config["lr"]), DataLoader(config["train_set"], batch_size=32))


def score_in_one_process(checkpoint: Checkpoint, val_set: TensorDataset) -> tuple[float, float]:
    with checkpoint.as_directory() as directory:
        model = Classifier.load_from_checkpoint(Path(directory, "checkpoint.ckpt"), "cpu").eval()
    x, y = val_set.tensors
    with torch.no_grad():
        probabilities = model(x).double().softmax(1).numpy()
    return log_loss(y, probabilities), accuracy_score(y, probabilities.argmax(1))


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
            param_space={"lr": tune.grid_search([0.001, 0.1, 0.01])},
            tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=storage, callbacks=[SyncValCallback("val_loss", "min")]
            ),
        ).fit()
        best = best_result(results)
        loss, accuracy = score_in_one_process(best.checkpoint, val_set)
    ray.shutdown()

    reported = best.metrics
    print(f"\nBest: lr={best.config['lr']}, epoch {reported['training_iteration']}")
    print(f"  val_loss reported           {reported['val_loss']:.6f}")
    print(f"  checkpoint, scikit-learn    {loss:.6f}")
    print(f"  accuracy reported           {reported['val_accuracy']:.6f}")
    print(f"  checkpoint, scikit-learn    {accuracy:.6f}")
    same = np.allclose(
        [reported["val_loss"], reported["val_accuracy"]], [loss, accuracy], rtol=1e-5
    )
    if results.errors or not same:
        print("FAILED: a trial failed, or the checkpoint does not reproduce the reported score.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
