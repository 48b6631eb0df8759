"""How long `report` and `log` hold the loop, and the CPU that a trial uses while it sleeps."""

import statistics

from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.trials.experiment import FLOOR, RECIPE, STEP_S, V1, Experiment, in_rounds, laps_of


def run(quick: bool) -> Findings:
    idle_s = 1 if quick else 10  # CPU time is counted in ticks of 10 ms.
    experiments = {
        name: Experiment(
            name,
            1,
            3 if quick else 6 if name == RECIPE else 100,
            checkpoints=False,
            idle_s=idle_s,
            logs=(5 if quick else 100) * (name == OURS),
        )
        for name in (OURS, RECIPE, V1, FLOOR)
    }
    outcomes = in_rounds(experiments, quick)
    reports = laps_of(outcomes, lambda outcome: outcome.median_seconds("reported"))
    idle = laps_of(outcomes, lambda outcome: 100 * outcome.noted("idled")[0]["cores"]).medians()
    logged = statistics.median(outcome.median_seconds("logged") for outcome in outcomes[OURS])
    rows = [
        [
            name,
            duration(seconds),
            ratio(reports.ratio(name, V1)),
            f"{idle[name]:.1f}%",
            outcomes[name][0].noted("idled")[0]["actors"],
        ]
        for name, seconds in reports.medians().items()
    ]
    return Findings(
        "One report in a trial",
        ["", "Report", "Against Train V1", "Idle CPU, of one core", "Actors"],
        [*rows, [f"{OURS}, `log`", duration(logged), "", "", ""]],
        [
            Target("One report, against Train V1", reports.ratio(OURS, V1), 2),
            Target("`log`, of a 50 ms step", 100 * logged / STEP_S, 1, "%"),
            Target("An idle trial's share of a core", idle[OURS], 3, "%"),
        ],
    )
