"""Times contenders in turn, so that a slow spell of the machine falls on all of them."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch.distributed as dist

from benchmarks.harness.answers import Answer, check
from benchmarks.harness.ranks import from_all


class Stopwatch:
    """A contender runs it over the part of its work that counts."""

    seconds: float

    def start(self) -> None:
        dist.barrier()
        self._start = time.perf_counter()

    def stop(self, repeats: int = 1) -> None:
        self.seconds = (time.perf_counter() - self._start) / repeats


Contender = Callable[[Stopwatch], Answer]


def timed(work: Callable[[], Answer]) -> Contender:
    """A contender all of whose work counts."""

    def contender(watch: Stopwatch) -> Answer:
        watch.start()
        answer = work()
        watch.stop()
        return answer

    return contender


@dataclass(frozen=True)
class Laps:
    """Each contender's time in each round, on the slowest rank."""

    seconds: dict[str, list[float]]

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(laps) for name, laps in self.seconds.items()}

    def ratio(self, name: str, base: str) -> float:
        """The median over the rounds of the ratio within a round."""
        pairs = zip(self.seconds[name], self.seconds[base], strict=True)
        return statistics.median(one / other for one, other in pairs)


def race(
    contenders: Mapping[str, Contender], expected: Answer, rounds: int, *, warm_up: bool = True
) -> Laps:
    """Call on every rank. Each rank's answer is checked in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for number in range(-warm_up, rounds):
        for name in order.sample(list(contenders), len(contenders)):
            watch = Stopwatch()
            check(name, contenders[name](watch), expected)
            if number >= 0:
                seconds[name].append(watch.seconds)
    ranks = from_all(seconds)
    return Laps(
        {name: list(map(max, zip(*(r[name] for r in ranks), strict=True))) for name in seconds}
    )
