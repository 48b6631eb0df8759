"""A pass with a model so small that any overhead shows."""

from benchmarks.core.passes import FLOOR, PASSES
from benchmarks.core.problem import make_problem
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, race, timed
from benchmarks.harness.ranks import on_ranks


def _measure(rows: int, rounds: int) -> Laps:
    problem = make_problem(rows)
    contenders = {name: timed(make(problem)) for name, make in PASSES.items()}
    return race(contenders, problem.reference(), rounds)


def run(quick: bool) -> Findings:
    rows, rounds = (200, 1) if quick else (10_000, 41)
    laps = on_ranks(2, _measure, rows, rounds)
    seconds = laps.medians()
    return Findings(
        f"A pass: a 64-32-10 MLP, {rows:,} rows, 2 ranks",
        ["", "Time", "Against the floor"],
        [[name, duration(seconds[name]), ratio(laps.ratio(name, FLOOR))] for name in PASSES],
        [Target("Small pass, against the bare loop", laps.ratio(OURS, FLOOR), 1.15)],
    )
