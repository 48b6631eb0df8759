"""Two PBT trials take turns on one set of workers. How long does a change of turn take?"""

import statistics
from itertools import pairwise

from benchmarks.harness.answers import require
from benchmarks.harness.findings import OURS, Findings, Target, duration
from benchmarks.trials.experiment import Experiment, Outcome, in_rounds


def run(quick: bool) -> Findings:
    experiment = Experiment(OURS, 2, 5 if quick else 11, reuse_actors=True, pbt_interval=2)
    outcomes = in_rounds({OURS: experiment}, quick)[OURS]
    cold = statistics.median(each.noted("ready")[0]["at"] - each.start for each in outcomes)
    turns = [turn for each in outcomes for turn in _turns(each)]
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


def _turns(outcome: Outcome) -> list[float]:
    # From the call of the report at which one loop is paused, to the next loop's loaded model.
    marks = [each for each in outcome.events if each["event"] != "reported"]
    return [
        after["at"] - before["at"]
        for before, after in pairwise(marks)
        if after["event"] == "ready" and after["step"] > 0
    ]
