"""Today's code opens and resumes a sweep that an earlier release was killed in."""

import os
import signal
import subprocess
import sys

import pytest
import ray
from ray import tune

import ray_syncval
from ray_syncval import SyncValError, best_result, compare
from tests.releases import sweep
from tests.releases.sweep import FAILED, FINISHED, INTERRUPTED, NOT_STARTED

pytestmark = pytest.mark.slow


def assert_the_winner(best, release):
    """The interrupted trial's first report, whose checkpoint only the callback keeps."""
    assert best.config["trial"] == INTERRUPTED
    assert (best.metrics["score"], best.metrics["package"]) == (9, str(release / "ray_syncval"))
    assert sweep.load(best.checkpoint) == {"score": 9, "step": 0}


def assert_a_leaderboard_without_intervals(experiment, scores):
    result = compare(experiment)
    lines = result.table.to_pylist()
    assert [line["score"] for line in lines[: len(scores)]] == scores
    assert result.winner == best_result(experiment).metrics["trial_id"]
    assert (result.tied, result.expected) == (None, None)
    assert all(line["gap_low"] is None for line in lines)
    assert "cannot be traced to rows" in result.reason


@pytest.mark.usefixtures("cluster")
def test_an_interrupted_sweep_is_opened_resumed_and_won(release, tmp_path):
    experiment = tmp_path / "sweep"
    driver = subprocess.run(
        [sys.executable, sweep.__file__, ray.get_runtime_context().gcs_address, experiment],
        cwd=release,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(release), os.environ["PYTHONPATH"]])},
        timeout=120,
    )
    assert driver.returncode == -signal.SIGKILL
    stored = tune.ExperimentAnalysis(str(experiment)).trials
    assert {t.config["trial"]: (t.status, t.last_result.get("step")) for t in stored} == {
        FINISHED: ("TERMINATED", 2),
        FAILED: ("ERROR", 0),
        INTERRUPTED: ("PENDING", 1),  # This is how Tune stores a running trial.
        NOT_STARTED: ("PENDING", None),
    }
    assert_the_winner(best_result(experiment), release)
    assert_a_leaderboard_without_intervals(experiment, [9, 5, 0])

    results = tune.Tuner.restore(str(experiment), sweep.trainer()).fit()
    old, new = str(release / "ray_syncval"), ray_syncval.__path__[0]
    trials = {result.config["trial"]: result for result in results}
    histories = {trial: result.metrics_dataframe for trial, result in trials.items()}
    assert {trial: list(rows["score"]) for trial, rows in histories.items()} == sweep.SCORES
    assert {trial: list(rows["package"]) for trial, rows in histories.items()} == {
        FINISHED: [old] * 3,
        FAILED: [old],
        INTERRUPTED: [old, old, new],
        NOT_STARTED: [new] * 3,
    }
    assert [trial for trial, result in trials.items() if result.error] == [FAILED]
    failures = trials[FAILED].error.worker_failures.values()
    assert failures and all(isinstance(error, SyncValError) for error in failures)
    assert_the_winner(best_result(results), release)
    assert_the_winner(best_result(experiment), release)
    assert_a_leaderboard_without_intervals(experiment, [9, 8, 5, 0])
