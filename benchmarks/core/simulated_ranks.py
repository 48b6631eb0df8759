"""One rank's work in a world too large to start. Only the network is replaced.

Each rank's call is run alone, to record what it would send. Rank 0's call is then timed with all
of those messages arriving.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.core.syncs import NAMES, reference, values_of
from benchmarks.harness.answers import Answer, check, require
from benchmarks.harness.findings import Findings, Target, duration
from benchmarks.harness.ranks import on_ranks
from ray_syncval import Mean, reduce_metrics, validate
from ray_syncval._exchange.channel import Channel
from ray_syncval._exchange.connection import FixedConnection
from ray_syncval._ray.context import RankContext, set_context

Call = Callable[[int], Answer]
_ROWS_EACH = 8


class _Recorder(Channel):
    """Acts as one rank of many, and hears only itself."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(dist.HashStore(), 0, 1)
        self.rank, self.size = rank, size
        self.sent: list[Tensor] = []

    def _all_to_all(self, into: Tensor, data: Tensor, wanted: list[int], *rest: Any) -> None:
        require(not wanted, "A message took a second collective, which is not simulated.")
        self.sent.append(data.clone())
        into.copy_(data)


class _Replayer(Channel):
    """Rank 0, which hears what the recorders sent."""

    def __init__(self, recorders: list[_Recorder]) -> None:
        super().__init__(dist.HashStore(), 0, len(recorders))
        self.turns = [torch.cat(sent) for sent in zip(*(r.sent for r in recorders), strict=True)]
        self._heard = 0

    def _all_to_all(self, into: Tensor, *rest: Any) -> None:
        into.copy_(self.turns[self._heard % len(self.turns)])
        self._heard += 1


def _reduce(size: int) -> tuple[Call, Answer]:
    values = [values_of(rank) for rank in range(size)]
    return lambda rank: reduce_metrics(values[rank]), reference(size)


def _validate(size: int) -> tuple[Call, Answer]:
    """One batch for each rank, so that nearly all the time is the two exchanges."""
    torch.manual_seed(0)
    values = torch.rand(size * _ROWS_EACH, len(NAMES), dtype=torch.float64)
    loader = DataLoader(TensorDataset(values, values[:, 0]), _ROWS_EACH)
    metrics = {name: Mean(lambda out, _, i=i: out[:, i]) for i, name in enumerate(NAMES)}
    expected = dict(zip(NAMES, values.numpy().mean(0).tolist(), strict=True))
    return lambda rank: validate(nn.Identity(), loader, metrics), expected


def _on(channel: Channel, call: Call) -> Answer:
    set_context(RankContext(FixedConnection(channel)))
    try:
        return call(channel.rank)
    finally:
        set_context(RankContext())


def simulate(name: str, size: int, rounds: int) -> tuple[int, int, float]:
    """The collectives of one call, the bytes that a rank receives in them, and its time."""
    call, expected = {"reduce_metrics": _reduce, "validate": _validate}[name](size)
    recorders = [_Recorder(rank, size) for rank in range(size)]
    for recorder in recorders:
        _on(recorder, call)
    channel, seconds = _Replayer(recorders), []
    for _ in range(rounds):
        start = time.perf_counter()
        answer = _on(channel, call)
        seconds.append(time.perf_counter() - start)
        check(name, answer, expected, 1e-12)
    # The mean, since the garbage collector's pauses fall on some rounds only.
    return len(channel.turns), sum(t.nbytes for t in channel.turns), statistics.fmean(seconds)


def run(quick: bool) -> Findings:
    sizes, rounds = ((16,), 1) if quick else ((64, 1024), 20)
    table, targets = [], []
    for name in ("reduce_metrics", "validate"):
        for size in sizes:
            collectives, received, seconds = on_ranks(1, simulate, name, size, rounds)
            mebibytes = f"{received / 2**20:g} MiB"
            table.append([f"`{name}`", f"{size:,}", collectives, mebibytes, duration(seconds)])
        targets.append(Target(f"`{name}` on {size:,} simulated ranks", seconds * 1e3, 100, " ms"))
    return Findings(
        "Growth with the ranks: simulated, 100 means",
        ["Call", "Ranks", "Collectives", "Bytes each way, for each rank", "Time for each rank"],
        table,
        targets,
    )
