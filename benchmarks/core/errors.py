"""How far each library's scores are from the truth, when the rows do not divide evenly."""

import statistics
from functools import partial

import torch
from torch.nn.functional import cross_entropy

from benchmarks.core.passes import FLOOR, PASSES, Pass, padded_shard, unpadded_shard
from benchmarks.core.problem import Problem, make_problem
from benchmarks.harness.answers import Answer, check
from benchmarks.harness.findings import OURS, Findings
from benchmarks.harness.ranks import on_ranks

_CASES = ((101, 2), (101, 8), (10_001, 2))


def _unreduced(problem: Problem) -> Pass:
    """What Ray Train reports from the usual loop: rank 0's mean of batch means."""

    @torch.no_grad()
    def run() -> Answer:
        pairs = [(problem.model(inputs), target) for inputs, target in padded_shard(problem)]
        return {
            "loss": statistics.fmean(cross_entropy(o, t).item() for o, t in pairs),
            "accuracy": statistics.fmean((o.argmax(1) == t).double().mean() for o, t in pairs),
        }

    return run


def _measure(rows: int) -> dict[str, list[float]]:
    problem = make_problem(rows)
    truth = problem.reference()
    unpadded = {
        f"{name}, unpadded shards": partial(PASSES[name], shard=unpadded_shard)
        for name in ("torchmetrics", "torcheval")
    }
    passes = {**PASSES, **unpadded, "Rank 0's shard alone": _unreduced}
    found = {name: make(problem)() for name, make in passes.items()}
    for name in (OURS, FLOOR):
        check(name, found[name], truth, 1e-6)
    return {
        name: [abs(scores[key] / truth[key] - 1) for key in ("loss", "accuracy")]
        for name, scores in found.items()
    }


def run(quick: bool) -> Findings:
    cases = _CASES[:1] if quick else _CASES
    found = [on_ranks(size, _measure, rows) for rows, size in cases]
    return Findings(
        "Relative error of the loss / of the accuracy",
        ["", *(f"{rows:,} rows, {size} ranks" for rows, size in cases)],
        [
            [name, *(" / ".join(f"{e:.0e}" if e else "0" for e in each[name]) for each in found)]
            for name in found[0]
        ],
    )
