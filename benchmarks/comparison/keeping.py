"""What keeping rows adds to the small pass, to a report, and to a pass outside a trainer."""

import cProfile
import statistics
import tempfile
import time
from collections.abc import Callable

import torch.distributed as dist
from pyarrow.fs import LocalFileSystem
from torch.utils.data import DataLoader

from benchmarks.core.passes import METRICS
from benchmarks.core.problem import BATCH, make_problem
from benchmarks.harness.answers import Answer, check
from benchmarks.harness.findings import Findings, Target, duration, ratio
from benchmarks.harness.race import Laps, Stopwatch, race, timed
from benchmarks.harness.ranks import on_ranks
from ray_syncval import validate
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.scores import Scored
from ray_syncval._results.row_files import RowWriter, read_rows
from ray_syncval._validation import row_sums
from ray_syncval._validation.run import PassOptions, run_validation

_WITH, _WITHOUT = "A pass that keeps rows", "A pass that keeps none"
_OUTSIDE = "`validate` outside a trainer"


def _calls_to_keep_rows(work: Callable[[], object]) -> int:
    """A count, since no timing can show that a cost is nothing."""
    with cProfile.Profile() as profile:
        work()
    return sum(
        entry.callcount
        for entry in profile.getstats()
        if getattr(entry.code, "co_filename", None) == row_sums.__file__
    )


def _measure(rows: int, rounds: int) -> tuple[Laps, float, float, int]:
    problem, context, fs = make_problem(rows), current_context(), LocalFileSystem()
    loader, expected = DataLoader(problem.data, BATCH), problem.reference()
    with tempfile.TemporaryDirectory() as directory:
        kept = Scored(fs, directory, ["loss"])

        def score(keep: bool) -> Answer:
            exchange = context.exchange("validate")
            observers = kept.observers(problem.model) if keep else ()
            return run_validation(
                exchange, context.sources, problem.model, loader, METRICS, PassOptions(), observers
            )

        passes = {
            _WITH: lambda: score(True),
            _WITHOUT: lambda: score(False),
            _OUTSIDE: lambda: validate(problem.model, loader, METRICS),
        }

        def reported(watch: Stopwatch) -> Answer:
            scores = timed(passes[_WITH])(watch)
            dist.barrier()  # The report's own exchange comes first, and has done the waiting.
            start = time.perf_counter()
            kept.report(scores, scores, None)
            seconds.append(time.perf_counter() - start)
            return scores

        seconds: list[float] = []
        contenders = {name: timed(work) for name, work in passes.items()}
        laps = race({**contenders, _WITH: reported}, expected, rounds)
        assert _calls_to_keep_rows(passes[_WITH])
        calls = _calls_to_keep_rows(passes[_OUTSIDE])
        kept.close()
        writing = 0.0
        if dist.get_rank() == 0:
            stored = [read_rows(fs, directory, name).scores[-1] for name in METRICS]
            writer, start = RowWriter(fs, f"{directory}/again"), time.perf_counter()
            for _ in range(rounds):
                writer.write([stored])
            writing = (time.perf_counter() - start) / rounds
            sums = read_rows(fs, directory, "loss").scores[rounds - 1].sums
            loss = sums.totals.sum() / sums.weights.sum()
            check("The stored rows", {"loss": loss}, {"loss": expected["loss"]})
    return laps, statistics.median(seconds), writing, calls


def run(quick: bool) -> Findings:
    rows, rounds = (200, 1) if quick else (10_000, 41)
    laps, report, writing, calls = on_ranks(2, _measure, rows, rounds)
    lines = [[n, duration(s), ratio(laps.ratio(n, _WITHOUT))] for n, s in laps.medians().items()]
    return Findings(
        f"Keeping rows: a 64-32-10 MLP, {rows:,} rows, 2 ranks",
        ["", "Time", "Against keeping none"],
        [
            *lines,
            ["Added to a report", duration(report), ""],
            ["Writing that report, on another thread", duration(writing), ""],
        ],
        [
            Target("Small pass that keeps rows", laps.ratio(_WITH, _WITHOUT), 1.1),
            Target("Kept rows in a report", report * 1e3, 5, " ms"),
            Target("Keeping rows outside a trainer", calls, 0, " calls"),
        ],
    )
