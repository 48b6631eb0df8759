"""A Lightning epoch with exact validation, as it is in our workers, beside Lightning's own."""

from contextlib import nullcontext
from functools import partial

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset
from torchmetrics import Accuracy

from benchmarks.core.lightning_trainer import make_trainer
from benchmarks.core.problem import BATCH, CLASSES, Problem, make_problem
from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, race, timed
from benchmarks.harness.ranks import on_ranks
from ray_syncval.lightning._trainer import in_worker

_OWN = "Lightning's own"
_TRAINING_ROWS_FOR_EACH = 4


class _Classifier(lightning.LightningModule):
    """Logs a value, updates a metric and keeps a list. A rate of 0 keeps the answer known."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()
        self.accuracy = Accuracy("multiclass", num_classes=CLASSES)
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        output, target = self.model(batch[0]), batch[1]
        self.losses.append(cross_entropy(output, target, reduction="none"))
        self.accuracy.update(output, target)
        self.log("loss", self.losses[-1].mean(), sync_dist=True)
        self.log("accuracy", self.accuracy)

    def on_validation_epoch_end(self) -> None:
        self.log("listed", torch.cat(self.losses).mean(), sync_dist=True)
        self.losses.clear()


def _epoch(problem: Problem, *, ours: bool) -> Answer:
    """All of a one-epoch `fit`, so that what we do once counts too."""
    rows = [*range(len(problem.data))] * _TRAINING_ROWS_FOR_EACH
    loaders = DataLoader(Subset(problem.data, rows), BATCH), DataLoader(problem.data, BATCH)
    with in_worker("lightning.pytorch", exact=True) if ours else nullcontext():
        trainer = make_trainer(max_epochs=1, num_sanity_val_steps=0)
        trainer.fit(_Classifier(problem.model), *loaders)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _measure(rows: int, rounds: int) -> Laps:
    problem = make_problem(rows)  # An even number, with which Lightning's own is right too.
    contenders = {name: timed(partial(_epoch, problem, ours=name == OURS)) for name in (OURS, _OWN)}
    expected = problem.reference()
    return race(contenders, {**expected, "listed": expected["loss"]}, rounds)


def run(quick: bool) -> Findings:
    rows, rounds = (200, 1) if quick else (10_000, 21)
    laps = on_ranks(2, _measure, rows, rounds)
    return Findings(
        f"A Lightning epoch: a 64-32-10 MLP, {_TRAINING_ROWS_FOR_EACH * rows:,} rows to train and "
        f"{rows:,} to validate, 2 ranks",
        ["", "Time", "Against Lightning's own"],
        [[name, duration(s), ratio(laps.ratio(name, _OWN))] for name, s in laps.medians().items()],
        [Target("Lightning epoch, against Lightning's own", laps.ratio(OURS, _OWN), 1.05)],
    )
