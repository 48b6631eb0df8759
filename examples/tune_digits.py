"""Tune a small CNN on handwritten digits with several workers a trial, and check the winner.

The validation set has 301 rows, so it does not divide evenly between the workers. The script prints
what rank 0 alone would have reported beside the true score. It then reloads the best checkpoint in
this process, scores it with scikit-learn, and fails if that is not the reported score.
It ends with the leaderboard, the winner's score on test rows, and a page about the sweep.
"""

import subprocess
import sys
import tempfile

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
from command_line import start_ray
from ray import tune
from ray.train import Checkpoint
from ray.tune.schedulers import ASHAScheduler
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import (
    Mean,
    SyncValCallback,
    SyncValTrainer,
    best_result,
    compare,
    evaluate,
    load_checkpoint,
    save_checkpoint,
    validate,
)

EPOCHS = 8
VALIDATION_ROWS = 301
TEST_ROWS = 300
METRICS = {
    "loss": nn.CrossEntropyLoss(),
    "accuracy": Mean(lambda output, target: output.argmax(1) == target),
}


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.images[order] / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target[order])
    return (
        TensorDataset(images[VALIDATION_ROWS:], labels[VALIDATION_ROWS:]),
        TensorDataset(images[:VALIDATION_ROWS], labels[:VALIDATION_ROWS]),
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )


def train_loop(config: dict) -> None:
    torch.manual_seed(0)
    net = make_model()
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    loss_fn = nn.CrossEntropyLoss()
    train_loader, val_loader = (
        ray.train.torch.prepare_data_loader(DataLoader(data, batch_size=32))
        for data in (config["train_set"], config["val_set"])
    )
    for _ in range(EPOCHS):
        model.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            loss_fn(model(images), labels).backward()
            optimizer.step()

        # The usual way: a mean of batch means over this rank's padded shard.
        model.eval()
        with torch.no_grad():
            own_loss = np.mean([loss_fn(net(x), y).item() for x, y in val_loader])

        scores = validate(model, val_loader, {f"val_{name}": m for name, m in METRICS.items()})
        ray.train.report({**scores, "rank0_loss": own_loss}, save_checkpoint(model=model))


def load_model(checkpoint: Checkpoint, config: dict) -> nn.Module:
    model = make_model()
    load_checkpoint(checkpoint, model=model)
    return model


def score_in_one_process(checkpoint: Checkpoint, val_set: TensorDataset) -> tuple[float, float]:
    model = make_model().eval()
    with checkpoint.as_directory() as directory:
        model.load_state_dict(torch.load(f"{directory}/model.pt", map_location="cpu"))
    images, labels = val_set.tensors
    with torch.no_grad():
        probabilities = model(images).double().softmax(1).numpy()
    return log_loss(labels, probabilities), accuracy_score(labels, probabilities.argmax(1))


def main() -> int:
    where, directory = start_ray(__doc__)
    rest, val_set = load_data()
    train_set, test_set = TensorDataset(*rest[TEST_ROWS:]), TensorDataset(*rest[:TEST_ROWS])

    with tempfile.TemporaryDirectory(dir=directory) as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop,
                train_loop_config={"train_set": train_set, "val_set": val_set},
                reduce={"rank0_loss": "rank0"},
                **where,
            ),
            param_space={"lr": tune.grid_search([0.03, 0.001, 0.3, 0.1])},
            tune_config=tune.TuneConfig(
                metric="val_loss",
                mode="min",
                scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=2, reduction_factor=2),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                name="digits",
                storage_path=storage,
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
                callbacks=[SyncValCallback("val_loss", "min")],
            ),
        ).fit()
        best = best_result(results)
        loss, accuracy = score_in_one_process(best.checkpoint, val_set)
        leaderboard = compare(results)
        test = evaluate(best, load_model, DataLoader(test_set, batch_size=100), METRICS).metrics
        # The same as `ray-syncval report PATH`, which prints the page's path.
        command = [sys.executable, "-m", "ray_syncval", "report", results.experiment_path]
        page = subprocess.check_output(command, text=True).strip()
    ray.shutdown()

    reported = best.metrics
    print(f"\nBest: lr={best.config['lr']}, epoch {reported['training_iteration']}")
    print(f"  val_loss on rank 0 alone    {reported['rank0_loss']:.6f}")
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
    print(f"\n{leaderboard}\n")
    print(f"On {TEST_ROWS} test rows: loss {test['loss']:.4f}, accuracy {test['accuracy']:.4f}")
    print(f"The page: {page}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
