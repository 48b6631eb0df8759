"""Every rank's work in a world too large to start. Only gloo is replaced.

A rank's call is run alone, until it needs a message that nobody has sent yet. It is run again from
the start once that is there. A run that reaches the end has so done all of the rank's own work on
the real messages of the others, and has waited for nothing.
"""

import gc
import random
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.core.syncs import NAMES, reference, values_of
from benchmarks.harness.answers import Answer, check
from benchmarks.harness.findings import Findings, duration, figure
from benchmarks.harness.ranks import on_ranks
from ray_syncval import Mean, reduce_metrics, validate
from ray_syncval._distributed.channel import Channel, FixedConnection
from ray_syncval._ray.context import RankContext, set_context

Call = Callable[[int], Answer]
# What was sent to each member of a group, by the group, the number of its collective, and the rank.
Posts = dict[tuple[range, int, int], list[bytes]]
_ROWS_EACH = 8


class _NotSent(BaseException):
    """Its argument is the keys of the posts that a rank needs."""


class _Group:
    """Stands in for one rank's gloo group, and for the work objects that it returns."""

    def __init__(self, posts: Posts, ranks: range, rank: int) -> None:
        self._posts, self._ranks, self._rank = posts, ranks, rank
        self._place = ranks.index(rank)
        self._turn = self.bytes = 0

    def alltoall_base(
        self, into: Tensor, data: Tensor, wanted: list[int], sent: list[int], options: Any
    ) -> "_Group":
        size, whole = len(self._ranks), data.numpy().tobytes()
        sent, wanted = sent or [len(whole) // size] * size, wanted or [len(whole) // size] * size
        self._post([whole[end - n : end] for end, n in zip(accumulate(sent), sent, strict=True)])
        self.bytes += sum(sent) + sum(wanted) - 2 * sent[self._place]
        return self._read(into, [r for r, n in zip(self._ranks, wanted, strict=True) if n])

    def broadcast(self, tensors: list[Tensor], options: Any) -> "_Group":
        (data,), size = tensors, len(self._ranks)
        # gloo's broadcast doubles the ranks that have the data in each step.
        place = (self._place - options.rootRank) % size
        passes_on = sum(place < 2**step < size - place for step in range(size.bit_length()))
        self.bytes += data.nbytes * (passes_on + (place > 0))
        if place == 0:
            self._post([data.numpy().tobytes()] * size)
        return self._read(data, [self._ranks[options.rootRank]])

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: Any) -> None:
        pass

    def _post(self, parts: list[bytes]) -> None:
        self._posts[self._ranks, self._turn, self._rank] = parts

    def _read(self, into: Tensor, senders: list[int]) -> "_Group":
        keys = [(self._ranks, self._turn, rank) for rank in senders]
        if not all(key in self._posts for key in keys):
            raise _NotSent(keys)
        into.numpy().reshape(-1).data[:] = b"".join(self._posts[key][self._place] for key in keys)
        self._turn += 1
        return self


def _reduce(size: int) -> tuple[Call, Answer]:
    values = [values_of(rank) for rank in range(size)]
    return lambda rank: reduce_metrics(values[rank]), reference(size)


def _validate(size: int) -> tuple[Call, Answer]:
    """One batch for each rank, so that the exchanges are much of the time."""
    torch.manual_seed(0)
    values = torch.rand(size * _ROWS_EACH, len(NAMES), dtype=torch.float64)
    data = TensorDataset(values, values[:, 0])
    metrics = {name: Mean(lambda out, _, i=i: out[:, i]) for i, name in enumerate(NAMES)}
    expected = dict(zip(NAMES, values.numpy().mean(0).tolist(), strict=True))

    def call(rank: int) -> Answer:
        # A new loader, since a process checks one less closely once it has scored it.
        return validate(nn.Identity(), DataLoader(data, _ROWS_EACH), metrics, keep_rows=False)

    return call, expected


CALLS = {"reduce_metrics": _reduce, "validate": _validate}


class Cost(NamedTuple):
    bytes: int  # Sent and received together.
    seconds: float


def simulate(name: str, size: int, rounds: int) -> tuple[Cost, Cost]:
    """What one call costs the median rank, and the busiest."""
    call, expected = CALLS[name](size)
    posts: Posts = {}

    def run(rank: int) -> Cost:
        channel = Channel(dist.HashStore(), rank, size)
        group = channel._group = _Group(posts, range(size), rank)
        set_context(RankContext(FixedConnection(channel)))
        start = time.process_time()
        answer = call(rank)
        seconds = time.process_time() - start
        check(name, answer, expected, 1e-12)
        return Cost(group.bytes, seconds)

    needs: dict[int, list[Any]] = {rank: [] for rank in reversed(range(size))}
    costs: dict[int, Cost] = {}
    while ready := [rank for rank in needs if all(key in posts for key in needs[rank])]:
        for rank in ready:
            try:
                costs[rank] = run(rank)
                del needs[rank]
            except _NotSent as missing:
                needs[rank] = missing.args[0]
    moved = [costs[rank].bytes for rank in range(size)]
    # One run of each rank is too noisy to pick the slowest by, so some are timed again, in turn.
    ranks = sorted({0, *sorted(costs, key=lambda rank: costs[rank].seconds)[-8:]})
    laps: dict[int, list[float]] = {rank: [] for rank in ranks}
    order = random.Random(0)
    gc.freeze()  # No real rank has all the posts to search for garbage.
    for _ in range(rounds):
        for rank in order.sample(ranks, len(ranks)):
            laps[rank].append(run(rank).seconds)
    return (
        Cost(statistics.median_high(moved), statistics.median(c.seconds for c in costs.values())),
        # The mean, since the garbage collector's pauses fall on some rounds only.
        Cost(max(moved), max(map(statistics.fmean, laps.values()))),
    )


def run(quick: bool) -> Findings:
    sizes, rounds = ((4, 16), 1) if quick else ((64, 128, 1024), 20)
    table = []
    for name in CALLS:
        for size in sizes:
            median, busiest = on_ranks(1, simulate, name, size, rounds)
            row = [f"`{name}`", f"{size:,}"]
            for cost in (median, busiest):
                row += [f"{figure(cost.bytes / 1024)} KiB", duration(cost.seconds)]
            table.append(row)
    return Findings(
        "Growth with the ranks: simulated, 100 means",
        ["Call", "Ranks", "Median rank, sent and received", "CPU time", "Busiest rank", "CPU time"],
        table,
        [],
    )
