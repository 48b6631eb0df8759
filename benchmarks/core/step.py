"""The cross-rank step for 100 metrics, on 2 ranks."""

import torch
import torch.distributed as dist

from benchmarks.core.syncs import FLOOR, SYNCS, reference, values_of
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Contender, Laps, Stopwatch, race
from benchmarks.harness.ranks import on_ranks


class _Counter(Stopwatch):
    """Counts the collectives in the part that a stopwatch would time."""

    def start(self) -> None:
        self._profile = torch.autograd.profiler.profile()
        self._profile.__enter__()

    def stop(self, repeats: int = 1) -> None:
        self._profile.__exit__(None, None, None)
        events = self._profile.function_events
        self.collectives = sum(event.name.startswith("gloo:") for event in events) // repeats


def _collectives(contender: Contender) -> int:
    counter = _Counter()
    contender(counter)
    return counter.collectives


def _measure(rounds: int, repeats: int) -> tuple[Laps, dict[str, int]]:
    contenders = {name: make(values_of(dist.get_rank()), repeats) for name, make in SYNCS.items()}
    laps = race(contenders, reference(dist.get_world_size()), rounds)
    return laps, {name: _collectives(contender) for name, contender in contenders.items()}


def run(quick: bool) -> Findings:
    laps, collectives = on_ranks(2, _measure, *((1, 2) if quick else (11, 100)))
    seconds = laps.medians()
    return Findings(
        "The cross-rank step: 100 metrics on 2 ranks",
        ["", "Collectives", "Time", "Against the floor"],
        [[n, collectives[n], duration(seconds[n]), ratio(laps.ratio(n, FLOOR))] for n in SYNCS],
        [
            Target("Step, collectives", collectives[OURS], 1, ""),
            Target("Step, against one `all_reduce`", laps.ratio(OURS, FLOOR), 2),
            Target(
                "Step, faster than torchmetrics",
                laps.ratio("torchmetrics", OURS),
                100,
                at_least=True,
            ),
        ],
    )
