"""How long one `report` holds the loop, and how much CPU a trial uses while its loop sleeps."""

import statistics

from benchmarks.harness.findings import OURS, Findings, Target, duration
from benchmarks.trials.experiment import FLOOR, RECIPE, V1, Experiment, conduct


def run(quick: bool) -> Findings:
    rows, seconds, percent = [], {}, {}
    idle_s = 1 if quick else 20  # CPU time is counted in ticks of 10 ms.
    for name in (OURS, RECIPE, V1, FLOOR):
        reports = 3 if quick else 6 if name == RECIPE else 50
        outcome = conduct(Experiment(name, 1, reports, checkpoints=False, idle_s=idle_s))
        seconds[name] = statistics.median(each["seconds"] for each in outcome.noted("reported"))
        (idle,) = outcome.noted("idled")
        percent[name] = 100 * idle["cores"]
        rows.append([name, duration(seconds[name]), f"{percent[name]:.1f}%", idle["actors"]])
    return Findings(
        "One report in a trial",
        ["", "Report", "Idle CPU, of one core", "Actors"],
        rows,
        [
            Target("One report", seconds[OURS] * 1e3, 50, " ms"),
            Target("An idle trial's share of a core", percent[OURS], 3, "%"),
        ],
    )
