"""Whether a dataset sorted by length leaves one rank with most of the work."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.harness.answers import check
from benchmarks.harness.findings import OURS, Findings, Target
from benchmarks.harness.ranks import from_all, on_ranks
from ray_syncval import Sum, validate

_BATCH = 64


class _Work:
    """A step that adds up the padded tokens and the CPU time that it was given."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds = 0.0

    def __call__(self, model: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # CPU time, because with more ranks than cores a rank's wall time is mostly waiting.
        start = time.thread_time()
        output = model(tokens)
        self.seconds += time.thread_time() - start
        self.tokens += tokens.numel()
        return output, tokens


def _pad(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def _measure(rows: int, rounds: int) -> dict[str, tuple[float, float]]:
    """For each way to split: how far the busiest rank is over the mean, in tokens and in time."""
    lengths = np.sort(np.random.default_rng(0).lognormal(4, 0.8, rows).clip(1, 512).astype(int))
    data: Any = [torch.ones(length, dtype=torch.long) for length in lengths]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    @torch.no_grad()
    def shard(sampler: Iterable[int], work: _Work) -> None:
        for batch in DataLoader(data, _BATCH, sampler=sampler, collate_fn=_pad):
            work(model, batch)

    shard([rows - 1] * _BATCH, _Work())  # Warms the model up.
    loader = DataLoader(data, _BATCH, collate_fn=_pad)
    metrics = {"tokens": Sum(lambda output, tokens: tokens)}
    samplers = {
        "DistributedSampler": DistributedSampler(data, shuffle=False),
        "Contiguous blocks": np.array_split(range(rows), dist.get_world_size())[dist.get_rank()],
    }
    works = {name: _Work() for name in (OURS, *samplers)}
    for _ in range(rounds):  # One pass is too short to time.
        scores = validate(model, loader, metrics, step=works[OURS])
        check(OURS, scores, {"tokens": int(lengths.sum())}, 0)
        for name, sampler in samplers.items():
            shard(sampler, works[name])
    return {name: (_excess(work.tokens), _excess(work.seconds)) for name, work in works.items()}


def _excess(amount: float) -> float:
    amounts = from_all(amount)
    return 100 * (max(amounts) / statistics.fmean(amounts) - 1)


def run(quick: bool) -> Findings:
    sizes, rows, rounds = ((2,), 500, 1) if quick else ((2, 4, 8), 10_000, 10)
    found = [on_ranks(size, _measure, rows, rounds) for size in sizes]
    tokens, seconds = (max(column) for column in zip(*(each[OURS] for each in found), strict=True))
    return Findings(
        "Skew: the busiest rank over the mean, in padded tokens / in CPU time",
        ["", *(f"{size} ranks" for size in sizes)],
        [[name, *("{:.1f}% / {:.1f}%".format(*each[name]) for each in found)] for name in found[0]],
        [
            Target("Skew, busiest rank over the mean, in tokens", tokens, 15, "%"),
            Target("The same in CPU time", seconds, 15, "%"),
        ],
    )
