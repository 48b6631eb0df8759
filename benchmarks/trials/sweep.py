"""A whole sweep of short trials, on fresh processes and with `reuse_actors=True`."""

import statistics

from benchmarks.harness.findings import OURS, Findings, Target, duration, ratio
from benchmarks.trials.experiment import FLOOR, RECIPE, V1, Experiment, conduct

_REUSE = ", reuse_actors"


def run(quick: bool) -> Findings:
    trials, reports = (2, 2) if quick else (3, 10)
    seconds, latency = {}, {}
    for reuse, names in ((False, (OURS, RECIPE, V1, FLOOR)), (True, (OURS, RECIPE))):
        for name in names:
            outcome = conduct(Experiment(name, trials, reports, reuse_actors=reuse))
            label = name + _REUSE * reuse
            seconds[label] = outcome.end - outcome.start
            latency[label] = statistics.median(e["seconds"] for e in outcome.noted("reported"))
    faster = {
        label: seconds[RECIPE + _REUSE * label.endswith(_REUSE)] / time
        for label, time in seconds.items()
    }
    return Findings(
        f"A sweep: {trials} trials in turn, {reports} checkpointed reports each",
        ["", "Sweep", "Faster than the recipe", "Checkpointed report"],
        [[n, duration(seconds[n]), ratio(faster[n]), duration(latency[n])] for n in seconds],
        [
            Target("One checkpointed report", latency[OURS] * 1e3, 50, " ms"),
            Target("Sweep, faster than the recipe", faster[OURS], 4, at_least=True),
            Target("The same with `reuse_actors`", faster[OURS + _REUSE], 6, at_least=True),
        ],
        seconds,
    )
