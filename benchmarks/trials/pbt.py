"""Two PBT trials take turns on one set of workers. How long does a change of turn take?"""

import statistics
from itertools import pairwise

from benchmarks.harness.answers import require
from benchmarks.harness.findings import OURS, Findings, Target, duration
from benchmarks.trials.experiment import Experiment, conduct


def run(quick: bool) -> Findings:
    outcome = conduct(Experiment(OURS, 2, 5 if quick else 11, reuse_actors=True, pbt_interval=2))
    cold = outcome.noted("ready")[0]["at"] - outcome.start
    # From the call of the report at which one loop is paused, to the next loop's loaded model.
    marks = [each for each in outcome.events if each["event"] != "reported"]
    turns = [
        after["at"] - before["at"]
        for before, after in pairwise(marks)
        if after["event"] == "ready" and after["step"] > 0
    ]
    require(bool(turns), "PBT resumed no trial from a checkpoint.")
    turn = statistics.median(turns)
    return Findings(
        "A PBT pause and resume with reuse_actors",
        ["", "Time"],
        [
            ["Cold start", duration(cold)],
            [f"Pause and resume, median of {len(turns)}", duration(turn)],
            ["Pause and resume, slowest", duration(max(turns))],
        ],
        [Target("PBT pause and resume, of a cold start", 100 * turn / cold, 25, "%")],
    )
