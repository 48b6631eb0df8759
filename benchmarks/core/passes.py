"""One validation pass for loss and accuracy, written for each library as its docs advise.

Each function does the set-up that a user would do once, and returns the pass.
"""

from collections.abc import Callable

import lightning
import torch
import torch.distributed as dist
import torcheval.metrics
import torchmetrics
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler
from torcheval.metrics.toolkit import sync_and_compute_collection

from benchmarks.core.lightning_trainer import make_trainer
from benchmarks.core.problem import BATCH, CLASSES, Problem
from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS
from ray_syncval import Mean, validate

Pass = Callable[[], Answer]
Shard = Callable[[Problem], DataLoader]
FLOOR = "Floor: bare loop"
METRICS = {
    "loss": nn.CrossEntropyLoss(),
    "accuracy": Mean(lambda output, target: output.argmax(1) == target),
}


def padded_shard(problem: Problem) -> DataLoader:
    return DataLoader(problem.data, BATCH, sampler=DistributedSampler(problem.data, shuffle=False))


def unpadded_shard(problem: Problem) -> DataLoader:
    rows = range(dist.get_rank(), len(problem.data), dist.get_world_size())
    return DataLoader(problem.data, BATCH, sampler=rows)


def with_ours(problem: Problem) -> Pass:
    loader = DataLoader(problem.data, BATCH)
    return lambda: validate(problem.model, loader, METRICS)


def bare(problem: Problem) -> Pass:
    """The least that gives the right answer: shards without padding, and one `all_reduce`."""
    rows, loader = len(problem.data), unpadded_shard(problem)

    @torch.no_grad()
    def run() -> Answer:
        loss = correct = 0.0
        for inputs, target in loader:
            output = problem.model(inputs)
            loss += cross_entropy(output, target, reduction="sum").item()
            correct += (output.argmax(1) == target).sum().item()
        totals = torch.tensor([loss, correct], dtype=torch.float64)
        dist.all_reduce(totals)
        return dict(zip(("loss", "accuracy"), (totals / rows).tolist(), strict=True))

    return run


def _accuracy() -> torchmetrics.Metric:
    # Its docs suggest turning the checks of each batch off for speed.
    return torchmetrics.Accuracy("multiclass", num_classes=CLASSES, validate_args=False)


def with_torchmetrics(problem: Problem, shard: Shard = padded_shard) -> Pass:
    loader = shard(problem)
    loss, accuracy = torchmetrics.MeanMetric(), _accuracy()

    @torch.no_grad()
    def run() -> Answer:
        loss.reset()
        accuracy.reset()
        for inputs, target in loader:
            output = problem.model(inputs)
            loss.update(cross_entropy(output, target), len(target))
            accuracy.update(output, target)
        return {"loss": loss.compute().item(), "accuracy": accuracy.compute().item()}

    return run


def with_torcheval(problem: Problem, shard: Shard = padded_shard) -> Pass:
    loader = shard(problem)
    loss, accuracy = torcheval.metrics.Mean(), torcheval.metrics.MulticlassAccuracy()

    @torch.no_grad()
    def run() -> Answer:
        loss.reset()
        accuracy.reset()
        for inputs, target in loader:
            output = problem.model(inputs)
            loss.update(cross_entropy(output, target), weight=len(target))
            accuracy.update(output, target)
        scores = sync_and_compute_collection({"loss": loss, "accuracy": accuracy})
        return {name: score.item() for name, score in scores.items()}

    return run


def with_accelerate(problem: Problem) -> Pass:
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(problem.data, BATCH))

    @torch.no_grad()
    def run() -> Answer:
        loss = correct = rows = 0.0
        for inputs, target in loader:
            output, target = accelerator.gather_for_metrics((problem.model(inputs), target))
            loss += cross_entropy(output, target, reduction="sum").item()
            correct += (output.argmax(1) == target).sum().item()
            rows += len(target)
        return {"loss": loss / rows, "accuracy": correct / rows}

    return run


class _Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.accuracy = _accuracy()

    def validation_step(self, batch: list[Tensor]) -> None:
        output, target = self.model(batch[0]), batch[1]
        self.accuracy.update(output, target)
        self.log("loss", cross_entropy(output, target), sync_dist=True, batch_size=len(target))
        self.log("accuracy", self.accuracy, batch_size=len(target))


def with_lightning(problem: Problem) -> Pass:
    trainer, module = make_trainer(), _Classifier(problem.model)
    loader = DataLoader(problem.data, BATCH)
    return lambda: trainer.validate(module, loader, verbose=False)[0]


PASSES: dict[str, Callable[[Problem], Pass]] = {
    OURS: with_ours,
    FLOOR: bare,
    "torchmetrics": with_torchmetrics,
    "torcheval": with_torcheval,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
}
