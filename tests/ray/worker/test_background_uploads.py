"""Under a Tuner, an ASYNC upload goes on while the loop does. No test here relies on a clock."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import ray.train
import ray.train.collective
from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import tune
from ray.train import Checkpoint, CheckpointUploadMode
from ray.tune.schedulers import PopulationBasedTraining
from torch import nn

from ray_syncval import SyncValCallback, best_result, load_checkpoint, save_checkpoint
from tests.support import scripted
from tests.support.scripted import (
    Recorder,
    assert_tune_knows_every_checkpoint,
    eventually,
    load,
    rank,
    sweep,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
ASYNC = {"checkpoint_upload_mode": CheckpointUploadMode.ASYNC}


class HeldStorage(LocalFileSystem):
    """Stores a checkpoint's shard only once the loop has left a sign for that checkpoint."""

    def _open(self, path, mode="rb", **options):
        if "w" in mode and Path(path).name.startswith("shard"):
            index = int(Path(path).parent.name.split("_")[1])
            sign = Path(path).parents[1] / f"sign{index}"
            said = eventually(lambda: sign.exists() and sign.read_text())
            if said == "break" and path.endswith("shard1.json"):
                raise OSError("The storage is down")
        return super()._open(path, mode, **options)


def held_sweep(tmp_path, loop, space, trainer=None, **run):
    run = {"storage_filesystem": PyFileSystem(FSSpecHandler(HeldStorage())), **run}
    return sweep(tmp_path, loop, space, trainer=trainer, run=run).fit()


def let_upload(step, sign="go"):
    if rank() == 0:
        trial = ray.train.get_context().get_storage().experiment_fs_path
        Path(trial, f"sign{step}").write_text(sign)


def staged():
    node = ray.get_runtime_context().get_node_id()
    return list(Path(tempfile.gettempdir()).glob(f"syncval-upload-{node[:16]}*"))


def write(directory, state, ranks):
    directory.mkdir(parents=True, exist_ok=True)
    for each in ranks:
        (directory / f"shard{each}.json").write_text(json.dumps(state))
    return Checkpoint.from_directory(directory)


def overwriting_loop(config):
    """No upload can end before the loop is past its report and has spoilt the directory."""
    scratch = Path(
        config["scratch"], config["way"], "" if config["way"] == "shared" else f"{rank()}"
    )
    keep = {"delete_local_checkpoint_after_upload": config["way"] == "deleted"}
    for step, score in enumerate((2, 3, 1)):
        state = {"score": score, "step": step}
        if config["way"] != "rank 0":
            ray.train.report(state, write(scratch, state, [rank()]), **ASYNC, **keep)
        elif rank() == 0:
            ray.train.report(state, write(scratch, state, [0, 1]), **ASYNC, **keep)
        else:
            ray.train.report(state)
        write(scratch, "spoilt", [0, 1] if config["way"] == "rank 0" else [rank()])
        ray.train.collective.barrier()
        let_upload(step)
        if step == 1:
            assert load(ray.train.get_checkpoint()) == state
    shutil.rmtree(scratch, ignore_errors=True)


def test_the_loop_goes_on_and_tune_gets_whole_checkpoints_in_order(tmp_path):
    ways = tune.grid_search(["deleted", "kept", "shared", "rank 0"])
    seen = []

    class Reader(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            there = Checkpoint.from_directory(Path(trial.path, result["checkpoint_dir_name"]))
            seen.append((result["step"], load(there)["step"]))

    space = {"way": ways, "scratch": str(tmp_path / "scratch")}
    results = held_sweep(tmp_path, overwriting_loop, space, callbacks=[Reader()])
    assert not results.errors
    assert seen == [(0, 0), (1, 1), (2, 2)] * 4
    assert_tune_knows_every_checkpoint(results)
    assert not staged()


def ending_loop(config):
    began = Path(config["notes"], f"{config['end']}{rank()}")
    try:
        for step in range(100):
            began.write_text(f"{step}")
            scripted.report({"score": step, "step": step, "end": config["end"]}, **ASYNC)
            let_upload(step, "break" if (config["end"], step) == ("upload", 1) else "go")
            if (config["end"], step, rank()) == ("loop", 1, 1):
                raise KeyError("the user's own")
    finally:
        if config["end"] == "stop":
            began.write_text(f"unwound in step {began.read_text()}")


def test_a_stop_or_a_failure_leaves_only_whole_checkpoints_that_tune_knows(tmp_path):
    space = {"end": tune.grid_search(["stop", "loop", "upload"]), "notes": str(tmp_path)}
    results = held_sweep(
        tmp_path,
        ending_loop,
        space,
        stop=lambda _, result: (result["end"], result["step"]) == ("stop", 1),
    )
    stopped, raised, broken = results
    assert stopped.error is None and load(stopped.checkpoint)["step"] == 1
    assert {(tmp_path / f"stop{each}").read_text() for each in (0, 1)} == {"unwound in step 2"}
    # A report that the loop made before it failed is not lost.
    assert "the user's own" in str(raised.error) and load(raised.checkpoint)["step"] == 1
    assert "The storage is down" in str(broken.error)
    assert broken.metrics["step"] == load(broken.checkpoint)["step"] == 0
    assert_tune_knows_every_checkpoint(results)


def killed_loop(config):
    """Rank 1 dies once, while both ranks upload step 1."""
    killed = Path(config["killed"])
    first = not killed.exists()
    for step in range(scripted.next_step(), 3):
        scripted.report({"score": step, "step": step}, **ASYNC)
        if step == 0:
            let_upload(0)
        elif not first:
            let_upload(step)
            let_upload(step + 1)  # The killed upload may have used up an index.
        elif rank() == 1:
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_in_an_upload_leaves_no_score_and_no_files(tmp_path):
    retry = ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=1))
    recorder, space = Recorder(), {"killed": str(tmp_path / "killed")}
    results = held_sweep(tmp_path, killed_loop, space, {"run_config": retry}, callbacks=[recorder])
    assert not results.errors
    assert [report["step"] for report in recorder.reports] == [0, 1, 2]
    assert_tune_knows_every_checkpoint(results)
    assert not staged()


def population_loop(config):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    for step in range(load_checkpoint(model=model).get("step", 0), 4):
        model.weight.data += config["rate"]
        checkpoint = save_checkpoint(model=model, step=step + 1)
        mode = ASYNC if step % 3 else {}
        ray.train.report({"score": model.weight.item(), "step": step}, checkpoint, **mode)
        assert not Path(checkpoint.path).exists()


def test_pbt_pauses_and_copies_trials_that_upload_in_the_background(tmp_path):
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"rate": [1.0, 2.0, 4.0]},
        synch=True,
    )
    recorder = Recorder()
    results = sweep(
        tmp_path,
        population_loop,
        {"rate": tune.grid_search([1.0, 4.0])},
        tuning={"scheduler": pbt},
        run={"callbacks": [recorder, SyncValCallback("score", "max")]},
    ).fit()
    assert not results.errors
    assert sorted(report["step"] for report in recorder.reports) == [0, 0, 1, 1, 2, 2, 3, 3]
    for result in [*results, best_result(results)]:
        load_checkpoint(result.checkpoint, model=(model := nn.Linear(1, 1, bias=False)))
        assert model.weight.item() == result.metrics["score"] > 8
