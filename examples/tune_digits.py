"""Tune a small CNN on handwritten digits with several workers a trial, and check the winner.

The loop is an ordinary one, written for `TorchTrainer`, and only the trainer is swapped. Its 301
validation rows do not divide between the workers. The script reloads the best checkpoint in this
process, scores it with scikit-learn, and fails if that is not the reported score.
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

from ray_syncval import Mean, SyncValTrainer, compare, evaluate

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

        model.eval()
        loss, hits, rows = 0.0, 0, 0
        with torch.no_grad():
            for images, labels in val_loader:
                output = model(images)
                loss += loss_fn(output, labels).item() * len(labels)
                hits += (output.argmax(1) == labels).sum().item()
                rows += len(labels)

        with tempfile.TemporaryDirectory() as directory:
            torch.save(net.state_dict(), f"{directory}/model.pt")
            scores = {"val_loss": loss / rows, "val_accuracy": hits / rows}
            ray.train.report(scores, Checkpoint.from_directory(directory))


def load_model(checkpoint: Checkpoint, config: dict) -> nn.Module:
    model = make_model()
    with checkpoint.as_directory() as directory:
        model.load_state_dict(torch.load(f"{directory}/model.pt", map_location="cpu"))
    return model


def score_in_one_process(checkpoint: Checkpoint, val_set: TensorDataset) -> tuple[float, float]:
    model = load_model(checkpoint, {}).eval()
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
            ),
        ).fit()
        best = results.get_best_result()
        loss, accuracy = score_in_one_process(best.checkpoint, val_set)
        leaderboard = compare(results)
        test = evaluate(best, load_model, DataLoader(test_set, batch_size=100), METRICS).metrics
        # The same as `ray-syncval report PATH`, which prints the page's path.
        command = [sys.executable, "-m", "ray_syncval", "report", results.experiment_path]
        page = subprocess.check_output(command, text=True).strip()
    ray.shutdown()

    reported = best.metrics
    print(
        f"\nBest by its last report: lr={best.config['lr']}, epoch {reported['training_iteration']}"
    )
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
