"""One Tune experiment, run in a process and on a cluster of its own.

Ray picks Train V1 or V2 at import, and a cluster keeps spare processes from earlier work.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.answers import check, require
from benchmarks.harness.race import Laps

RECIPE = "Ray's recipe"
V1 = "Train V1"
FLOOR = "Floor: plain Tune, 1 process"
ROUNDS = 3
STEP_S = 0.05
STORAGE_BYTES_PER_S = 2**30 / 10
_ROOT = Path(__file__).parents[2]
_PATIENCE_S = 600


@dataclass(frozen=True)
class Experiment:
    contender: str
    trials: int
    reports: int
    checkpoints: bool = True
    reuse_actors: bool = False
    idle_s: float = 0
    pbt_interval: int = 0
    logs: int = 0  # Training steps of `STEP_S` before the reports, each with a call of `log`.
    upload_bytes: int = 0  # If set, the storage is slow, and each report is of another kind.


@dataclass(frozen=True)
class Outcome:
    start: float
    end: float
    events: list[dict[str, Any]]  # What rank 0 noted, in order.

    def noted(self, event: str) -> list[dict[str, Any]]:
        return [each for each in self.events if each["event"] == event]

    def median_seconds(self, event: str) -> float:
        return statistics.median(each["seconds"] for each in self.noted(event))


def in_rounds(experiments: Mapping[str, Experiment], quick: bool) -> dict[str, list[Outcome]]:
    """Each experiment once in every round, in shuffled order."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in experiments}
    order = random.Random(0)
    for _ in range(1 if quick else ROUNDS):
        for name in order.sample(list(experiments), len(experiments)):
            outcomes[name].append(conduct(experiments[name]))
    return outcomes


def laps_of(outcomes: Mapping[str, list[Outcome]], measure: Callable[[Outcome], float]) -> Laps:
    return Laps({name: list(map(measure, each)) for name, each in outcomes.items()})


def conduct(experiment: Experiment) -> Outcome:
    """Run the experiment, and check every score that reached Tune."""
    from benchmarks.trials.loops import expected_score

    environment = {
        **os.environ,
        "RAY_TRAIN_V2_ENABLED": "0" if experiment.contender == V1 else "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
    }
    with tempfile.TemporaryDirectory() as directory:
        command = ["-m", "benchmarks.trials.driver", json.dumps(asdict(experiment)), directory]
        done = subprocess.run(
            [sys.executable, *command],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_PATIENCE_S,
        )
        if done.returncode:
            raise RuntimeError(f"{experiment} failed:\n{done.stdout[-5000:]}")
        seen = json.loads(Path(directory, "seen.json").read_text())
        events = [json.loads(line) for line in Path(directory, "log").read_text().splitlines()]

    who = experiment.contender
    require(len(seen["trials"]) == experiment.trials, f"{who} lost a trial.")
    for reports in seen["trials"].values():
        steps = [report["step"] for report in reports]
        require(steps == list(range(experiment.reports)), f"{who} gave Tune the steps {steps}.")
        for report in reports:
            check(who, report, {"score": expected_score(report["step"])})
    if experiment.checkpoints and not experiment.pbt_interval:
        wanted = experiment.trials * experiment.reports
        require(seen["saved"] == wanted, f"{who} stored {seen['saved']} of {wanted} checkpoints.")
    return Outcome(seen["start"], seen["end"], events)
