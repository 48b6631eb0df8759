"""An epoch of an ordinary loop with its own validation, under `TorchTrainer` and after the swap.

The report is left out of the time, as `report` measures it, and Ray's waits for a poll.
"""

import logging
import random
import statistics
import tempfile
import time

import ray
import ray.train
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness.answers import check
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Laps
from ray_syncval import SyncValTrainer

THEIRS = "TorchTrainer"
TRAINERS = {THEIRS: TorchTrainer, OURS: SyncValTrainer}
TRAINING_ROWS, VALIDATION_ROWS = 4000, 1001


def loop(config: dict) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(TRAINING_ROWS + VALIDATION_ROWS, 256)
    target = inputs[:, :10].argmax(1)
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    model, loss_fn = prepare_model(net), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train_set = TensorDataset(inputs[:TRAINING_ROWS], target[:TRAINING_ROWS])
    val_set = TensorDataset(inputs[TRAINING_ROWS:], target[TRAINING_ROWS:])
    train_loader = prepare_data_loader(DataLoader(train_set, 32, shuffle=True))
    val_loader = prepare_data_loader(DataLoader(val_set, 32))
    seconds = []
    for _ in range(config["epochs"]):
        start = time.perf_counter()
        model.train()
        for x, y in train_loader:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            parts = [(loss_fn(model(x), y).item() * len(y), len(y)) for x, y in val_loader]
        seconds.append(time.perf_counter() - start)
    total, rows = map(sum, zip(*parts, strict=True))
    with torch.no_grad():
        whole = loss_fn(net(val_set.tensors[0]), val_set.tensors[1]).item()
    scores = {"val_loss": total / rows, "whole": whole, "seconds": statistics.median(seconds)}
    with tempfile.TemporaryDirectory() as directory:  # Ray keeps only reports with a checkpoint.
        ray.train.report(scores, ray.train.Checkpoint.from_directory(directory))


def fit(name: str, epochs: int) -> dict:
    with tempfile.TemporaryDirectory() as storage:
        trainer = TRAINERS[name](
            loop,
            train_loop_config={"epochs": epochs},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=storage),
        )
        return trainer.fit().metrics


def run(quick: bool) -> Findings:
    seconds: dict[str, list[float]] = {name: [] for name in TRAINERS}
    order = random.Random(0)
    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
    with ray.init(address="local", num_cpus=2, **quiet):
        for _ in range(1 if quick else 5):
            found = {n: fit(n, 2 if quick else 30) for n in order.sample([*TRAINERS], 2)}
            # The same weights as under TorchTrainer, and their loss in one process.
            check(OURS, found[OURS], {"whole": found[THEIRS]["whole"]}, tolerance=0)
            check(OURS, found[OURS], {"val_loss": found[OURS]["whole"]})
            for name, metrics in found.items():
                seconds[name].append(metrics["seconds"])
    laps = Laps(seconds)
    return Findings(
        "An epoch with the loop's own validation",
        ["", "Epoch", f"Against {THEIRS}"],
        [[n, duration(each), ratio(laps.ratio(n, THEIRS))] for n, each in laps.medians().items()],
        [Target(f"An epoch with validation, against {THEIRS}", laps.ratio(OURS, THEIRS), 1.02)],
    )
