"""`compare` on a stored sweep of many trials, in a process of its own with one BLAS thread."""

import importlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pyarrow.fs import LocalFileSystem

from benchmarks.harness.answers import check
from benchmarks.harness.findings import Findings, Target, duration
from ray_syncval import compare
from ray_syncval._results.intervals import sums_of
from ray_syncval._results.row_files import RowWriter, StoredScore

_ROWS = 10_000


def _store(directory: str, trials: int, reports: int) -> float:
    """Write the files that Tune and our workers would leave, and return the best loss."""
    from ray.train._internal.storage import StorageContext
    from ray.tune import PlacementGroupFactory
    from ray.tune.experiment import Trial

    random, best, states = np.random.default_rng(0), np.inf, []
    where = StorageContext(directory, "sweep")
    for number in range(trials):
        config = {"lr": random.random()}
        trial = Trial("made", config=config, trial_id=f"t{number}", storage=where, stub=True)
        trial.storage.trial_dir_name = trial.relative_logdir = trial.trial_id
        trial.placement_group_factory = PlacementGroupFactory([{"CPU": 1}])
        stored, lines = [], []
        for step in range(1, reports + 1):
            losses = random.exponential(1, _ROWS) + 1 / step + config["lr"] / 10
            rows = {"loss": losses, "accuracy": (losses < 1).astype(float)}
            scores = {name: each.mean() for name, each in rows.items()}
            stored.append([StoredScore(None, n, scores[n], sums_of(rows[n])) for n in rows])
            added = {"training_iteration": step, "checkpoint_dir_name": None, "config": config}
            lines.append(json.dumps({**scores, **added}))
            best = min(best, scores["loss"])
        RowWriter(LocalFileSystem(), trial.path).write(stored)
        Path(trial.path, "result.json").write_text("\n".join(lines) + "\n")
        states.append(trial.get_json_state())
    snapshot = Path(directory, "sweep", "experiment_state-0.json")
    snapshot.write_text(json.dumps({"trial_data": states}))
    return best


def _peak_mib() -> float:
    if sys.platform == "linux":  # There `ru_maxrss` starts at the parent's.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _measure(path: str) -> None:
    importlib.import_module("ray_syncval._api.best")  # Importing Ray is not timed.

    start, cpu = time.perf_counter(), time.process_time()
    result = compare(path, "loss", "min")
    found = {
        "wall": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
        "best": result.table["score"][0].as_py(),
        "intervals": len(result.table["gap_low"].drop_null()),
        "MiB": _peak_mib(),
    }
    print(json.dumps(found))


def _time(trials: int, reports: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        best = _store(directory, trials, reports)
        output = subprocess.check_output(
            [sys.executable, "-m", __name__, f"{directory}/sweep"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
    found = json.loads(output.splitlines()[-1])
    check("compare", found, {"best": best, "intervals": trials})
    return found


def run(quick: bool) -> Findings:
    sizes, reports = ((5,), 2) if quick else ((250, 500, 1000), 20)
    found = {trials: _time(trials, reports) for trials in sizes}
    first, middle, last = (found[sizes[at]] for at in (0, len(sizes) // 2, -1))
    return Findings(
        f"`compare` on trials of {reports} reports, {_ROWS:,} rows",
        ["Trials", "Time", "CPU time", "Peak memory, with Ray imported"],
        [
            [f"{trials:,}", duration(each["wall"]), duration(each["cpu"]), f"{each['MiB']:.0f} MiB"]
            for trials, each in found.items()
        ],
        [
            Target("`compare` on 500 trials", middle["wall"], 10, " s"),
            Target("Its peak memory", middle["MiB"], 1024, " MiB"),
            Target("Its time for four times the trials", last["wall"] / first["wall"], 4, "x"),
        ],
    )


if __name__ == "__main__":
    _measure(sys.argv[1])
