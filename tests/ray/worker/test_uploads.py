"""Ways to hand over a checkpoint other than a directory for each rank."""

import ctypes
import json
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import ray.train
from ray import tune
from ray.train import Checkpoint, CheckpointUploadMode

from ray_syncval import SyncValCallback, SyncValTrainer, best_result
from tests.support import scripted
from tests.support.scripted import load, rank, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
CLONE_NEWNS = 0x20000


def write_shard(directory, state):
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, f"shard{rank()}.json").write_text(json.dumps(state))
    return Checkpoint.from_directory(directory)


def late_shard(state, scratch, root):
    time.sleep(0.3 * rank())
    checkpoint = write_shard(scratch, state)
    ray.train.report(state, None if rank() else checkpoint)


def late_directory(state, scratch, root):
    if rank() == 0:
        time.sleep(0.3)
        write_shard(scratch, state)
        Path(scratch, "shard1.json").write_text(json.dumps(state))
    ray.train.report(state, Checkpoint.from_directory(scratch))


def shared_and_deleted(state, scratch, root):
    mode = CheckpointUploadMode.ASYNC
    ray.train.report(state, write_shard(scratch, state), checkpoint_upload_mode=mode)
    assert not scratch.exists()


def shared_by_two_hosts(state, scratch, root):
    with mock.patch("socket.gethostname", return_value=f"host{rank()}"):
        checkpoint = write_shard(scratch, state)
        ray.train.report(state, checkpoint, delete_local_checkpoint_after_upload=True)
    assert not scratch.exists()


def own_upload(state, scratch, root):
    def upload(_, name):
        return write_shard(root / name / "inner", state)

    ray.train.report(state, write_shard(scratch, state), checkpoint_upload_fn=upload)


def no_upload(state, scratch, root):
    checkpoint = write_shard(root / scratch.name, state)
    mode = CheckpointUploadMode.NO_UPLOAD
    ray.train.report(state, None if rank() else checkpoint, checkpoint_upload_mode=mode)


def loop(config):
    root = Path(ray.train.get_context().get_storage().experiment_fs_path)
    for score in (2, 3, 1):
        scratch = Path(config["scratch"], f"{config['way'].__name__}{score}")
        config["way"]({"score": score}, scratch, root)
        assert load(ray.train.get_checkpoint()) == {"score": score}


def test_every_way_stores_whole_checkpoints(tmp_path, capsys):
    ways = [late_shard, late_directory, shared_and_deleted, shared_by_two_hosts]
    ways += [own_upload, no_upload]
    keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
    results = sweep(
        tmp_path,
        loop,
        {"way": tune.grid_search(ways), "scratch": str(tmp_path / "scratch")},
        run={"checkpoint_config": keep, "callbacks": [SyncValCallback("score", "max")]},
    ).fit()
    assert not results.errors
    for result in results:
        assert load(result.checkpoint) == {"score": 1}
        assert load(best_result(result, "score", "max").checkpoint) == {"score": 3}
    assert "Ray's best, 1, compares only each trial's last report." in capsys.readouterr().out


def private_disk_loop(config):
    """As in containers on the host's network, the ranks have one host name and their own disks."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0  # For this thread alone.
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", config["disk"]], check=True)
    scratch = Path(config["disk"], "checkpoint")
    checkpoint = write_shard(scratch, {"score": 1})
    ray.train.report({"score": 1}, checkpoint, delete_local_checkpoint_after_upload=True)
    assert not scratch.exists()


def test_one_path_on_private_disks_loses_no_shard(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("A mount namespace needs root on Linux.")
    (tmp_path / "disk").mkdir()
    results = sweep(tmp_path, private_disk_loop, {"disk": str(tmp_path / "disk")}).fit()
    assert not results.errors
    assert load(results[0].checkpoint) == {"score": 1}


def test_a_second_fit_does_not_lend_its_config_to_the_firsts_checkpoint(tmp_path):
    for score in (9, 1):
        result = SyncValTrainer(
            lambda config: scripted.report(config),
            train_loop_config={"score": score},
            scaling_config=scripted.TWO_AT_A_TIME,
            run_config=ray.train.RunConfig(name="same", storage_path=str(tmp_path)),
        ).fit()
    first, second = (best_result(result, "score", mode) for mode in ("max", "min"))
    assert (load(first.checkpoint), first.config) == ({"score": 9}, None)
    assert load(second.checkpoint) == second.config == {"score": 1}
