"""The cross-rank step for 100 means, written for each library as its docs advise.

Only that step is timed. Filling the metrics is not.
"""

from collections.abc import Callable

import lightning
import torch
import torch.distributed as dist
import torcheval.metrics
import torchmetrics
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torcheval.metrics.toolkit import sync_and_compute_collection

from benchmarks.core.lightning_trainer import make_trainer
from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS
from benchmarks.harness.race import Contender, Stopwatch
from ray_syncval import WeightedBy, reduce_metrics

FLOOR = "Floor: one all_reduce"
NAMES = [f"metric_{number}" for number in range(100)]


def values_of(rank: int) -> dict[str, float]:
    return {name: number + (rank + 1) / 7 for number, name in enumerate(NAMES)}


def reference(size: int) -> Answer:
    return {name: number + (size + 1) / 14 for number, name in enumerate(NAMES)}


def with_ours(values: Answer, repeats: int) -> Contender:
    def run(watch: Stopwatch) -> Answer:
        watch.start()
        for _ in range(repeats):
            means = reduce_metrics(values)
        watch.stop(repeats)
        return means

    return run


def with_weights(values: Answer, repeats: int) -> Contender:
    """With a weight for each rank, as the metric classes of the peers keep."""
    report = {**values, "rows": 64}
    rules = {name: WeightedBy("rows") for name in values}

    def run(watch: Stopwatch) -> Answer:
        watch.start()
        for _ in range(repeats):
            means = reduce_metrics(report, rules)
        watch.stop(repeats)
        return means

    return run


def bare(values: Answer, repeats: int) -> Contender:
    def run(watch: Stopwatch) -> Answer:
        vectors = [torch.tensor(list(values.values()), dtype=torch.float64) for _ in range(repeats)]
        watch.start()
        for vector in vectors:
            dist.all_reduce(vector)
        watch.stop(repeats)
        return dict(zip(values, (vector / dist.get_world_size()).tolist(), strict=True))

    return run


def with_torchmetrics(values: Answer, repeats: int) -> Contender:
    # Compute groups would take these metrics for one, since they are of one class.
    metrics = torchmetrics.MetricCollection(
        {name: torchmetrics.MeanMetric() for name in values}, compute_groups=False
    )

    def run(watch: Stopwatch) -> Answer:
        metrics.reset()
        for name, value in values.items():
            metrics[name].update(value)
        watch.start()
        means = metrics.compute()
        watch.stop()
        return _floats(means)

    return run


def with_torcheval(values: Answer, repeats: int) -> Contender:
    metrics = {n: torcheval.metrics.Mean().update(torch.tensor(v)) for n, v in values.items()}

    def run(watch: Stopwatch) -> Answer:
        watch.start()
        means = sync_and_compute_collection(metrics)
        watch.stop()
        return _floats(means)

    return run


def with_accelerate(values: Answer, repeats: int) -> Contender:
    accelerator = Accelerator(cpu=True)
    tensors = {name: torch.tensor(value) for name, value in values.items()}

    def run(watch: Stopwatch) -> Answer:
        watch.start()
        means = accelerator.reduce(tensors, "mean")
        watch.stop()
        return _floats(means)

    return run


class _Logger(lightning.LightningModule):
    """Times what Lightning does between the last batch and the end of validation."""

    watch: Stopwatch

    def __init__(self, values: Answer) -> None:
        super().__init__()
        self.values = values

    def validation_step(self, batch: object) -> None:
        self.log_dict(self.values, sync_dist=True, batch_size=1)

    def on_validation_batch_end(self, *args: object) -> None:
        self.watch.start()

    def on_validation_end(self) -> None:
        self.watch.stop()


def with_lightning(values: Answer, repeats: int) -> Contender:
    trainer, module = make_trainer(), _Logger(values)
    loader = DataLoader(range(dist.get_world_size()))

    def run(watch: Stopwatch) -> Answer:
        module.watch = watch
        return trainer.validate(module, loader, verbose=False)[0]

    return run


def _floats(tensors: dict[str, torch.Tensor]) -> Answer:
    return {name: tensor.item() for name, tensor in tensors.items()}


# A step that is about as short as the barrier before it runs `repeats` times in each lap.
SYNCS: dict[str, Callable[[Answer, int], Contender]] = {
    OURS: with_ours,
    f"{OURS}, WeightedBy": with_weights,
    FLOOR: bare,
    "torchmetrics": with_torchmetrics,
    "torcheval": with_torcheval,
    "Accelerate": with_accelerate,
    "Lightning": with_lightning,
}
