"""A metric that keeps every row: AUROC, through `validate` and through torchmetrics' own sync."""

import random
import resource
import statistics
import sys
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

from benchmarks.harness.answers import Answer, check
from benchmarks.harness.findings import OURS, Findings, Target, duration, figure, ratio
from benchmarks.harness.race import Laps, Stopwatch
from benchmarks.harness.ranks import from_all, on_ranks
from ray_syncval import validate

PEER = "torchmetrics"
_BATCH = 1024
Batches = list[tuple[Tensor, Tensor]]


def _data(rows: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    scores = torch.rand(rows)
    return scores, torch.bernoulli(scores).long()


def _reference(rows: int) -> Answer:
    """The share of pairs that are in the right order, with half a point for a tie."""
    scores, labels = (tensor.numpy() for tensor in _data(rows))
    negatives, positives = (np.sort(scores[labels == label]) for label in (0, 1))
    twice = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right"))
    return {"auroc": twice / (2 * len(positives) * len(negatives))}


# A model's outputs are new tensors, which only the metric keeps alive.
def _step(model: nn.Module | None, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return batch[0].clone(), batch[1].clone()


def _with_ours(batches: Batches) -> Answer:
    metrics = {"auroc": BinaryAUROC(validate_args=False)}
    loader: DataLoader[Any] = DataLoader(batches, batch_size=None)
    return validate(nn.Identity(), loader, metrics, step=_step, progress=False)


def _with_torchmetrics(batches: Batches) -> Answer:
    metric = BinaryAUROC(validate_args=False)
    shard = range(dist.get_rank(), len(batches), dist.get_world_size())
    with torch.no_grad():
        for batch in DataLoader(batches, batch_size=None, sampler=shard):
            metric.update(*_step(None, batch))
    return {"auroc": metric.compute().item()}


_CONTENDERS = {OURS: _with_ours, PEER: _with_torchmetrics}


def _measure(name: str, rows: int, expected: Answer) -> tuple[float, list[int]]:
    """The slowest rank's time, and how far each rank's resident memory rose."""
    batches = list(zip(*(tensor.split(_BATCH) for tensor in _data(rows)), strict=True))
    _CONTENDERS[name](batches[:4])
    before, watch = psutil.Process().memory_info().rss, Stopwatch()
    watch.start()
    answer = _CONTENDERS[name](batches)
    watch.stop()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    check(name, answer, expected)
    rise = peak * (1 if sys.platform == "darwin" else 1024) - before
    return max(from_all(watch.seconds)), from_all(rise)


def run(quick: bool) -> Findings:
    rows, rounds = (100_000, 1) if quick else (10_000_000, 7)
    expected, order = _reference(rows), random.Random(0)
    laps = Laps({name: [] for name in _CONTENDERS})
    rises: dict[str, list[list[int]]] = {name: [] for name in _CONTENDERS}
    for _ in range(rounds):
        # On new processes each time, as a process's peak never falls.
        for name in order.sample(list(_CONTENDERS), len(_CONTENDERS)):
            seconds, rise = on_ranks(2, _measure, name, rows, expected)
            laps.seconds[name].append(seconds)
            rises[name].append(rise)
    peaks = {name: statistics.median(map(max, found)) for name, found in rises.items()}
    return Findings(
        f"AUROC over {rows:,} rows, on 2 ranks",
        ["", "Time", f"Against {PEER}", "Peak memory, fullest rank", "Both ranks"],
        [
            [
                name,
                duration(seconds),
                ratio(laps.ratio(name, PEER)),
                f"{figure(peaks[name] / 1e6)} MB",
                f"{figure(statistics.median(map(sum, rises[name])) / 1e6)} MB",
            ]
            for name, seconds in laps.medians().items()
        ],
        [
            Target(f"AUROC's time against {PEER}", laps.ratio(OURS, PEER), 1),
            Target(f"AUROC's peak memory against {PEER}", peaks[OURS] / max(peaks[PEER], 1), 1),
        ],
    )
