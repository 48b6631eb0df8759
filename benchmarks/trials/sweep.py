"""A whole sweep of short trials, on fresh workers and with `reuse_actors=True`."""

from benchmarks.harness.answers import require
from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.trials.experiment import FLOOR, RECIPE, V1, Experiment, in_rounds, laps_of

_WARM = f"{OURS}, reuse_actors"


def run(quick: bool) -> Findings:
    trials, reports = (2, 2) if quick else (3, 10)
    experiments = {name: Experiment(name, trials, reports) for name in (OURS, V1, RECIPE, FLOOR)}
    experiments[_WARM] = Experiment(OURS, trials, reports, reuse_actors=True)
    outcomes = in_rounds(experiments, quick)
    for outcome in outcomes[OURS]:
        processes = {each["pid"] for each in outcome.noted("ready")}
        require(len(processes) == trials, "A loop ran in an earlier trial's process.")
    sweeps = laps_of(outcomes, lambda outcome: outcome.end - outcome.start)
    latency = laps_of(outcomes, lambda outcome: outcome.median_seconds("reported")).medians()
    return Findings(
        f"A sweep: {trials} trials in turn, {reports} checkpointed reports each",
        ["", "Sweep", "Faster than Train V1", "Faster than the recipe", "Checkpointed report"],
        [
            [
                name,
                duration(seconds),
                ratio(sweeps.ratio(V1, name)),
                ratio(sweeps.ratio(RECIPE, name)),
                duration(latency[name]),
            ]
            for name, seconds in sweeps.medians().items()
        ],
        [
            Target("One checkpointed report", latency[OURS] * 1e3, 50, " ms"),
            Target("Sweep, faster than Train V1", sweeps.ratio(V1, OURS), 1.4, at_least=True),
            Target("Sweep, faster than the recipe", sweeps.ratio(RECIPE, OURS), 4, at_least=True),
            Target("The same with `reuse_actors`", sweeps.ratio(RECIPE, _WARM), 6, at_least=True),
        ],
    )
