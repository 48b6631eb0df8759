"""A worker or a trial's actor is killed, a loop raises, or the disk fills up."""

import json
import os
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray.train
from ray import tune
from ray.train import Checkpoint
from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils

from ray_syncval import RankTimeoutError, SyncValCallback, SyncValTrainer, best_result
from tests.support import scripted
from tests.support.scripted import (
    assert_nothing_left,
    assert_tune_knows_every_checkpoint,
    eventually,
    load,
    next_step,
    note_process,
    rank,
    report,
    sweep,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
SCORES = [1, 9, 2, 3]


def die_before_uploading(config):
    """Report a better score, of which only rank 0's shard arrives."""

    def upload(checkpoint, name):
        stored = Path(ray.train.get_context().get_storage().experiment_fs_path, name)
        eventually((stored / "stray.json").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    ray.train.get_all_reported_checkpoints()  # In a lone fit, waits until Ray has the last report.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "stray.json").write_text("")
        ray.train.report(
            {"score": 99},
            checkpoint=Checkpoint.from_directory(directory),
            checkpoint_upload_fn=upload if rank() else None,
        )


def kill_trial_actor(config):
    if rank() == 0:
        os.kill(int(Path(config["pids"]).with_name("actor").read_text()), signal.SIGKILL)
    eventually(lambda: False)


def loop(config):
    note_process(config)
    start = next_step()
    if start:  # The best is among them, whatever the retention.
        listed = ray.train.get_all_reported_checkpoints()
        assert all(each.metrics == load(each.checkpoint) for each in listed)
        assert [each.metrics["score"] for each in listed][-2:] == [9, 2]
    for step in range(start, len(SCORES)):
        if step == 3 and not start:  # The first attempt alone, however far each rank got in it.
            config["fault"](config)
        report({"score": SCORES[step], "step": step, "start": start})


class Spy(ray.train.UserCallback):
    def __init__(self, directory):
        self.directory = directory

    def after_report(self, run_context, metrics, checkpoint):
        (self.directory / "actor").write_text(str(os.getpid()))

    def after_exception(self, run_context, worker_exceptions):
        (self.directory / "failed").write_text(json.dumps(sorted(worker_exceptions)))


@pytest.mark.parametrize(
    ("fault", "retried_by"),
    [
        (die_before_uploading, "trainer"),
        (die_before_uploading, "tuner"),
        (kill_trial_actor, "tuner"),
    ],
)
def test_a_killed_trial_resumes_from_its_last_whole_checkpoint(
    tmp_path, pids, monkeypatch, fault, retried_by
):
    # No snapshot, after which an evicted checkpoint would be deleted while the loop reads it.
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")
    retries = ray.train.FailureConfig(max_failures=int(retried_by == "trainer"))
    results = sweep(
        tmp_path,
        loop,
        {"fault": fault, "pids": pids},
        trainer={
            "run_config": ray.train.RunConfig(failure_config=retries, callbacks=[Spy(tmp_path)])
        },
        run={
            "failure_config": tune.FailureConfig(max_failures=int(retried_by == "tuner")),
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=1),
            "callbacks": [SyncValCallback("score", "max")],
        },
    ).fit()
    assert not results.errors
    assert load(results[0].checkpoint) == {"score": 3, "step": 3, "start": 3}
    assert results[0].metrics["training_iteration"] == 4
    assert load(best_result(results).checkpoint)["score"] == 9
    if fault is die_before_uploading:
        assert json.loads((tmp_path / "failed").read_text()) == [1]
    assert_tune_knows_every_checkpoint(results)
    assert_nothing_left(pids)


def test_a_lone_fit_resumes_from_its_last_whole_checkpoint(tmp_path, pids):
    retries = ray.train.FailureConfig(max_failures=1)
    result = SyncValTrainer(
        loop,
        train_loop_config={"fault": die_before_uploading, "pids": pids},
        scaling_config=scripted.TWO_AT_A_TIME,
        run_config=ray.train.RunConfig(storage_path=str(tmp_path), failure_config=retries),
    ).fit()
    assert result.metrics == load(result.checkpoint) == {"score": 3, "step": 3, "start": 3}
    assert load(best_result(result, "score", "max").checkpoint)["score"] == 9
    assert_nothing_left(pids)


def raising_loop(config):
    note_process(config)
    report({"score": 1})
    if rank() == 1:  # It is slow to end, so rank 0's echo of its error comes first.
        get_train_fn_utils().close = lambda failed: time.sleep(1)
        raise KeyError("the user's own")
    report({"score": 2})


def test_the_users_exception_reaches_the_result(tmp_path, pids):
    results = sweep(tmp_path, raising_loop, {"pids": pids}).fit()
    error = results[0].error
    assert "[Rank 1" in str(error) and "in raising_loop" in str(error)
    assert repr(error.worker_failures[1]) == repr(KeyError("the user's own"))
    assert load(best_result(results).checkpoint) == {"score": 1}
    assert_nothing_left(pids)


def stuck_loop(config):
    def never_returns(checkpoint, name):
        time.sleep(200)

    note_process(config)
    report({"score": 1})
    mode = ray.train.CheckpointUploadMode[config["mode"]]
    options = {"checkpoint_upload_mode": mode, "delete_local_checkpoint_after_upload": False}
    if rank() == 1:
        # This upload's clock alone runs fast. A short `timeout` would also limit the ranks' start.
        uploads = get_train_fn_utils()._uploads
        own, timeout, fail = uploads._limit.args
        uploads._limit = partial(uploads._limit.func, own, timeout / 30, fail)
        report({"score": 2}, checkpoint_upload_fn=never_returns, **options)
    else:
        report({"score": 2}, save=False)


def assert_rank_1_is_named(error):
    assert "4 s waiting for rank 1 to upload its checkpoint. It is in never_returns" in str(error)
    assert isinstance(error.worker_failures[1], RankTimeoutError)
    assert error.worker_failures[1].ranks == (1,)


def test_a_stuck_upload_fails_its_trial_and_names_the_rank(tmp_path, pids):
    space = {"pids": pids, "mode": "SYNC"}
    results = sweep(tmp_path, stuck_loop, space, trainer={"timeout": 120}).fit()
    assert_rank_1_is_named(results[0].error)
    assert load(best_result(results).checkpoint) == {"score": 1}
    assert_nothing_left(pids)


def test_a_stuck_upload_in_the_background_fails_a_lone_fit(tmp_path, pids):
    trainer = SyncValTrainer(
        stuck_loop,
        train_loop_config={"pids": pids, "mode": "ASYNC"},
        scaling_config=scripted.TWO_AT_A_TIME,
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
        timeout=120,
    )
    with pytest.raises(ray.train.WorkerGroupError) as caught:
        trainer.fit()
    assert_rank_1_is_named(caught.value)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("Mounting a small disk needs root.")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def filling_loop(config):
    report({"score": 1})
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"{rank()}.pt").write_bytes(bytes(4 * 2**20 * rank()))
        # Even a loop that swallows the error must not leave the other rank waiting.
        scripted.error_of(
            lambda: ray.train.report({"score": 2}, Checkpoint.from_directory(directory))
        )


def test_a_full_disk_gives_a_clear_error_and_spares_earlier_checkpoints(small_disk):
    run = {"callbacks": [SyncValCallback("score", "max")]}
    results = sweep(small_disk, filling_loop, {}, run=run).fit()
    assert "Rank 1 could not store the checkpoint" in str(results[0].error)
    assert "No space left" in str(results[0].error)
    assert load(best_result(results).checkpoint) == {"score": 1}
    assert_tune_knows_every_checkpoint(results)
    assert psutil.disk_usage(str(small_disk)).percent < 50


class KillBetweenTrials(tune.Callback):
    """Kills the actor that the first trial leaves for the second."""

    def on_trial_complete(self, iteration, trials, trial, **info):
        if trial is trials[0]:
            os.kill(trial.last_result["pid"], signal.SIGKILL)


@pytest.mark.parametrize("retries", [1, 0])
def test_a_reused_actor_that_dies_between_trials_costs_one_retry(tmp_path, pids, retries):
    results = sweep(
        tmp_path,
        scripted.scripted_loop,
        {"scores": tune.grid_search([[1], [3], [2]]), "pids": pids},
        run={
            "failure_config": tune.FailureConfig(max_failures=retries),
            "callbacks": [KillBetweenTrials()],
        },
    ).fit()
    assert len(results.errors) == 1 - retries
    finished = [each for each in results if not each.error]
    assert len(finished) == 2 + retries
    assert all([load(each.checkpoint)["score"]] == each.config["scores"] for each in finished)
    assert_nothing_left(pids)
