"""Row files of version 1 compare with the very intervals that their release gave."""

import os
import pickle
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import LocalFileSystem

from ray_syncval._api.compare import Comparison
from ray_syncval._results.configs import rank_sweep
from ray_syncval._results.selection import Goal
from ray_syncval._results.sweep import Results, TrialResults, ranked_trials

# Four trials of three reports each, on fewer rows than there are buckets and on more.
STORE = """
import pickle, sys
import numpy as np, pandas as pd
from pyarrow.fs import LocalFileSystem
from ray_syncval._api.compare import Comparison
from ray_syncval._results.buckets import sums_of
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import Goal
from ray_syncval._results.stored import Results, TrialResults
from ray_syncval._results.sweep_standings import scored_trials, standings_of_sweep

fs, random, sweeps = LocalFileSystem(), np.random.default_rng(0), []
for rows, mode in ((200, "min"), (3000, "max")):
    trials, listed = [], []
    for number, level in enumerate([0, 0.01, 0.5, 0.51]):
        path, losses = f"{sys.argv[1]}/{rows}/{number}", random.normal(level, 1, (3, rows))
        scores = [float(each.mean()) for each in losses]
        RowWriter(fs, path).write(
            [[StoredScore(None, "loss", float(each.mean()), sums_of(each))] for each in losses]
        )
        history = {"loss": scores, "training_iteration": [1, 2, 3]}
        listed.append((path, history, f"t{number}", {"level": level}))
        trials.append(TrialResults(path, fs, [], pd.DataFrame(history), *listed[-1][2:]))
    goal = Goal("loss", mode)
    found = Comparison(standings_of_sweep(scored_trials(Results(trials), goal), goal, 0.95))
    sweeps.append((listed, mode, found.table.to_pylist(), found.expected))
sys.stdout.buffer.write(pickle.dumps(sweeps))
"""


@pytest.mark.parametrize("release", ["86dcdda"], indirect=True)
def test_stored_rows_give_the_intervals_that_they_gave(release, tmp_path):
    command = [sys.executable, "-c", STORE, tmp_path / "sweeps"]
    env = {**os.environ, "PYTHONPATH": str(release)}
    sweeps = pickle.loads(subprocess.check_output(command, cwd=release, env=env, timeout=200))
    files = (tmp_path / "sweeps").rglob("*.parquet")
    assert [pq.read_schema(file).metadata[b"version"] for file in files] == [b"1"] * 8

    for listed, mode, table, expected in sweeps:
        trials = [
            TrialResults(path, LocalFileSystem(), [], pd.DataFrame(history), name, config)
            for path, history, name, config in listed
        ]
        goal = Goal("loss", mode)
        found = Comparison(rank_sweep(ranked_trials(Results(trials), goal), goal, 0.95))
        assert [line["tied"] for line in table] == [True, True, False, False]
        assert (found.table.to_pylist(), found.expected) == (table, expected)
