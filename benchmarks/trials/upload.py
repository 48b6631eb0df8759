"""How long `report` holds the loop while a large checkpoint goes to slow storage."""

from benchmarks.harness.findings import OURS, Findings, Target, duration
from benchmarks.harness.race import Laps
from benchmarks.trials.experiment import ROUNDS, Experiment, conduct
from benchmarks.trials.loops import UPLOADS


def run(quick: bool) -> Findings:
    size, rounds = (2**20, 1) if quick else (2**30, ROUNDS)
    outcome = conduct(Experiment(OURS, 1, rounds * len(UPLOADS), upload_bytes=size))
    held = [each["seconds"] for each in outcome.noted("reported")]
    laps = Laps({name: held[index :: len(UPLOADS)] for index, name in enumerate(UPLOADS)})
    waiting, moved, copied = UPLOADS
    share = {name: 100 * laps.ratio(name, waiting) for name in UPLOADS}
    return Findings(
        f"A checkpoint of {size // 2**20:,} MiB, on storage that takes 10 s for 1 GiB",
        ["", "`report` holds the loop", "Of the upload"],
        [[name, duration(time), f"{share[name]:.1f}%"] for name, time in laps.medians().items()],
        [
            Target("An ASYNC report, of the upload", share[moved], 10, "%"),
            Target("The same, keeping the directory", share[copied], 10, "%"),
        ],
    )
