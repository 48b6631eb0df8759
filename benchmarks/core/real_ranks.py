"""How the step and the pass grow with the number of real processes."""

from dataclasses import replace

import torch.distributed as dist

from benchmarks.core import passes, syncs
from benchmarks.core.problem import make_problem
from benchmarks.harness.answers import Answer, require
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, race, timed
from benchmarks.harness.ranks import on_ranks

_LISTED = ", over a list"


def _measure(rows: int, rounds: int, repeats: int) -> tuple[Laps, Laps, Answer]:
    values = syncs.values_of(dist.get_rank())
    steps = {name: syncs.SYNCS[name](values, repeats) for name in (OURS, syncs.FLOOR)}
    problem = make_problem(rows)
    # Any other dataset is read row by row, as the bare loop reads this one.
    listed = replace(problem, data=list(problem.data))
    whole = {
        name + kind: timed(passes.PASSES[name](each))
        for name in (OURS, passes.FLOOR)
        for kind, each in (("", problem), (_LISTED, listed))
    }
    return (
        race(steps, syncs.reference(dist.get_world_size()), rounds),
        race(whole, problem.reference(), rounds),
        passes.with_ours(problem)(),
    )


def run(quick: bool) -> Findings:
    sizes, work = ((1, 4), (200, 1, 2)) if quick else ((1, 2, 4, 8), (10_000, 11, 30))
    table, answers, overheads = [], [], []
    for size in sizes:
        step, whole, answer = on_ranks(size, _measure, *work)
        answers.append(answer)
        overheads.append(whole.ratio(OURS, passes.FLOOR))
        table.append(
            [
                size,
                duration(step.medians()[OURS]),
                ratio(step.ratio(OURS, syncs.FLOOR)),
                duration(whole.medians()[OURS]),
                ratio(overheads[-1]),
                ratio(whole.ratio(OURS + _LISTED, passes.FLOOR + _LISTED)),
            ]
        )
    require(answers.count(answers[0]) == len(answers), f"The world size changed bits: {answers}.")
    return Findings(
        "Growth with the ranks: real processes",
        [
            "Ranks",
            "Step",
            "Against one `all_reduce`",
            "Pass",
            "Against the bare loop",
            "Over a list",
        ],
        table,
        [Target("Small pass, against the bare loop, at its worst size", max(overheads), 1.15)],
    )
