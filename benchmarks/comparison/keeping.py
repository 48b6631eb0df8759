"""What keeping rows adds to the small pass, and to a report."""

import statistics
import tempfile
import time

import torch.distributed as dist
from pyarrow.fs import LocalFileSystem
from torch.utils.data import DataLoader

from benchmarks.core.passes import METRICS
from benchmarks.core.problem import BATCH, make_problem
from benchmarks.harness.answers import Answer, check
from benchmarks.harness.findings import Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, race, timed
from benchmarks.harness.ranks import on_ranks
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.kept_rows import KeptRows
from ray_syncval._results.row_files import read_rows
from ray_syncval._validation.options import PassOptions
from ray_syncval._validation.run import run_validation

_WITH, _WITHOUT = "A pass that keeps rows", "A pass that keeps none"


def _measure(rows: int, rounds: int) -> tuple[Laps, float]:
    problem, context, fs = make_problem(rows), current_context(), LocalFileSystem()
    loader, expected = DataLoader(problem.data, BATCH), problem.reference()
    with tempfile.TemporaryDirectory() as directory:
        kept = KeptRows(fs, directory, ["loss"])

        def score(keep: bool) -> Answer:
            exchange, observers = context.exchange("validate"), kept.observers() if keep else ()
            return run_validation(
                exchange, context.sources, problem.model, loader, METRICS, PassOptions(), observers
            )

        passes = {_WITH: timed(lambda: score(True)), _WITHOUT: timed(lambda: score(False))}
        laps = race(passes, expected, rounds)
        seconds = []
        for _ in range(rounds):
            scores = score(True)
            start = time.perf_counter()
            kept.report(scores, scores, None)
            seconds.append(time.perf_counter() - start)
        kept.close()
        if dist.get_rank() == 0:
            sums = read_rows(fs, directory, "loss").scores[rounds - 1].sums
            loss = sums.totals.sum() / sums.weights.sum()
            check("The stored rows", {"loss": loss}, {"loss": expected["loss"]})
    return laps, statistics.median(seconds)


def run(quick: bool) -> Findings:
    rows, rounds = (200, 1) if quick else (10_000, 41)
    laps, report = on_ranks(2, _measure, rows, rounds)
    lines = [[n, duration(s), ratio(laps.ratio(n, _WITHOUT))] for n, s in laps.medians().items()]
    return Findings(
        f"Keeping rows: a 64-32-10 MLP, {rows:,} rows, 2 ranks",
        ["", "Time", "Against keeping none"],
        [*lines, ["Added to a report", duration(report), ""]],
        [
            Target("Small pass that keeps rows", laps.ratio(_WITH, _WITHOUT), 1.1),
            Target("Kept rows in a report", report * 1e3, 5, " ms"),
        ],
    )
