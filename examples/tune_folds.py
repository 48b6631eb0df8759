"""Tune over three folds of the breast cancer data, and print the config that won.

One fold is always the easiest, so the best trial says little. `compare` sees that each config was
repeated over `fold`, and ranks the configs by their mean AUROC. The script fails unless the
winner's checkpoints give that mean in scikit-learn.
"""

import sys
import tempfile

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
from command_line import start_ray
from ray import tune
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAUROC

from ray_syncval import (
    SyncValTrainer,
    best_result,
    compare,
    load_checkpoint,
    save_checkpoint,
    validate,
)

FOLDS = 3
EPOCHS = 3


def load_fold(fold: int) -> tuple[TensorDataset, TensorDataset]:
    inputs, labels = load_breast_cancer(return_X_y=True)
    splits = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(inputs, labels)
    train, val = list(splits)[fold]
    inputs = (inputs - inputs[train].mean(0)) / inputs[train].std(0)
    inputs, labels = torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels)
    return TensorDataset(inputs[train], labels[train]), TensorDataset(inputs[val], labels[val])


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2), nn.LogSoftmax(1))


def train_loop(config: dict) -> None:
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    train_set, val_set = load_fold(config["fold"])
    train_loader = ray.train.torch.prepare_data_loader(DataLoader(train_set, batch_size=16))
    metrics = {"auroc": (MulticlassAUROC(2), lambda output, target: (output.exp(), target))}
    for _ in range(EPOCHS):
        for inputs, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.nll_loss(model(inputs), labels).backward()
            optimizer.step()
        scores = validate(model, DataLoader(val_set, batch_size=32), metrics)
        ray.train.report(scores, save_checkpoint(model=model))


def score_in_one_process(trial: tune.Result) -> float:
    model = make_model()
    load_checkpoint(best_result(trial, "auroc", "max").checkpoint, model=model)
    inputs, labels = load_fold(trial.config["fold"])[1].tensors
    return roc_auc_score(labels, model(inputs)[:, 1].detach())


def main() -> int:
    where, directory = start_ray(__doc__)
    with tempfile.TemporaryDirectory(dir=directory) as storage:
        results = tune.Tuner(
            SyncValTrainer(train_loop, **where),
            param_space={
                "lr": tune.grid_search([0.0002, 0.02, 0.1]),
                "fold": tune.grid_search(list(range(FOLDS))),
            },
            tune_config=tune.TuneConfig(metric="auroc", mode="max", reuse_actors=True),
            run_config=tune.RunConfig(name="folds", storage_path=storage, verbose=0),
        ).fit()
        ranking = compare(results)
        repeats = [trial for trial in results if trial.config["lr"] == ranking.config["lr"]]
        mean = np.mean([score_in_one_process(trial) for trial in repeats])
    ray.shutdown()

    print(f"\n{ranking}\n\nThe winning config: {ranking.config}")
    print(f"Its checkpoints' mean AUROC in scikit-learn: {mean:.6f}")
    if results.errors or not np.isclose(ranking.table["score"][0].as_py(), mean, rtol=1e-3):
        print("FAILED: a trial failed, or the checkpoints do not reproduce the winner's score.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
