"""How a pass's time and memory grow with the rows."""

import tracemalloc
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.core.passes import FLOOR, METRICS, PASSES
from benchmarks.core.problem import BATCH, Problem, make_problem
from benchmarks.harness.findings import OURS, Findings, Target, duration, figure, ratio
from benchmarks.harness.race import Laps, race, timed
from benchmarks.harness.ranks import from_all, on_ranks
from ray_syncval import validate


def _peak_bytes(problem: Problem) -> int:
    """The most that a pass holds in Python objects and NumPy arrays, on any rank.

    A tensor that was kept would show by its Python object. The resident size would hide a slow
    growth, because the allocator reuses what the set-up freed.
    """
    loader: DataLoader[Any] = DataLoader(problem.data, BATCH)
    tracemalloc.start()
    validate(problem.model, loader, METRICS, progress=False)
    # Tracing is left on: `tracemalloc.stop` is suspected of a crash beside gloo's threads.
    return max(from_all(tracemalloc.get_traced_memory()[1]))


def _measure(rows: int, rounds: int) -> tuple[Laps, int]:
    problem = make_problem(rows)
    contenders = {name: timed(PASSES[name](problem)) for name in (OURS, FLOOR)}
    laps = race(contenders, problem.reference(), rounds, warm_up=rounds > 3)
    return laps, _peak_bytes(problem)


def run(quick: bool) -> Findings:
    rounds = {200: 1, 2000: 1} if quick else {10_000: 41, 100_000: 5, 1_000_000: 2}
    table, per_row, peaks = [], [], []
    for rows, count in rounds.items():
        laps, peak = on_ranks(2, _measure, rows, count)
        seconds = laps.medians()[OURS]
        per_row.append(seconds / rows)
        peaks.append(peak)
        table.append(
            [
                f"{rows:,}",
                duration(seconds),
                f"{figure(per_row[-1] * 1e6)} µs",
                ratio(laps.ratio(OURS, FLOOR)),
                f"{peak / 1024:.0f} KiB",
            ]
        )
    return Findings(
        "Growth with the rows, on 2 ranks",
        ["Rows", "Pass", "For each row", "Against the floor", "Peak Python memory"],
        table,
        [
            Target("Time for each row, most rows against fewest", per_row[-1] / per_row[0], 1.2),
            Target("Peak memory, most rows against fewest", peaks[-1] / peaks[0], 1.2),
        ],
    )
