"""Storage that is not a local directory."""

import fsspec
import pyarrow.fs
import pytest
import ray.train
from fsspec.implementations.local import LocalFileSystem as Disk
from moto.server import ThreadedMotoServer
from ray import tune

from ray_syncval import SyncValCallback, SyncValTrainer, best_result
from tests.support.scripted import ONE_AT_A_TIME, load, scripted_loop, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def check_round_trip(storage, filesystem, experiment):
    results = sweep(
        storage,
        scripted_loop,
        {"scores": tune.grid_search([[1, 9, 2, 3, 4], [5, 6]])},
        run={
            "storage_filesystem": filesystem,
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=1),
            "callbacks": [SyncValCallback("score", "max")],
        },
    ).fit()
    assert not results.errors
    trainer = SyncValTrainer(scripted_loop, scaling_config=ONE_AT_A_TIME)
    restored = tune.Tuner.restore(experiment, trainer, storage_filesystem=filesystem).fit()
    assert {each.path for each in restored} == {each.path for each in results}
    for source in (results, restored, experiment):
        best = best_result(source, storage_filesystem=filesystem)
        assert load(best.checkpoint) == {"score": 9, "step": 1}
    stored = results.filesystem.get_file_info(pyarrow.fs.FileSelector(results[0].path))
    assert sum(entry.base_name.startswith("checkpoint_") for entry in stored) == 2


def test_s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        # With keys and a region in the URI, the client asks nobody else for them.
        options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http"
        options += "&region=us-east-1&allow_bucket_creation=true"
        bucket = "s3://key:secret@bucket"
        check_round_trip(f"{bucket}/runs?{options}", None, f"{bucket}/runs/sweep?{options}")
    finally:
        server.stop()


def test_a_custom_filesystem(tmp_path):
    rooted = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))
    check_round_trip(
        "runs", pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(rooted)), "runs/sweep"
    )
    assert (tmp_path / "runs" / "sweep" / "tuner.pkl").exists()


class Denied(Exception):
    """Like the errors of a cloud's own client, this is no OSError."""


class NoDelete(Disk):
    def rm(self, *args, **options):
        raise Denied("This key may not delete")

    rm_file = _rm = rmdir = rm


def test_storage_that_lets_nobody_delete_costs_no_result(tmp_path, warnings_given):
    fs = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(NoDelete()))
    run = {
        "storage_filesystem": fs,
        "checkpoint_config": tune.CheckpointConfig(num_to_keep=1),
        "callbacks": [SyncValCallback("score", "max")],
    }
    results = sweep(tmp_path, scripted_loop, {"scores": [1, 2, 9, 3, 4, 5]}, run=run).fit()
    for source in (results, results.experiment_path):
        assert load(best_result(source).checkpoint) == {"score": 9, "step": 2}
    assert warnings_given("") == warnings_given("This key may not delete")
    assert len(warnings_given("")) == 1

    alone = SyncValTrainer(
        scripted_loop,
        train_loop_config={"scores": [7]},
        scaling_config=ONE_AT_A_TIME,
        run_config=ray.train.RunConfig(storage_path=str(tmp_path), storage_filesystem=fs),
    ).fit()
    assert load(alone.checkpoint) == {"score": 7, "step": 0}
