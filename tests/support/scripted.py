"""A loop whose scores are given in advance, and whose checkpoints name their own report."""

import json
import os
import socket
import tempfile
import time
from pathlib import Path

import psutil
import ray
import ray.train
from ray import tune
from ray.train import Checkpoint, ScalingConfig

from ray_syncval import SyncValTrainer

ONE_AT_A_TIME = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1, "slot": 1})
TWO_AT_A_TIME = ScalingConfig(num_workers=2)


def rank():
    return ray.train.get_context().get_world_rank()


def report(state, *, save=True, **options):
    """Report `state`, whose score is the mean of the ranks' scores and neither rank's own."""
    own = {**state, "score": state["score"] + (8, -8)[rank()]}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"shard{rank()}.json").write_text(json.dumps(state))
        checkpoint = Checkpoint.from_directory(directory) if save else None
        ray.train.report(own, checkpoint=checkpoint, **options)


def load(checkpoint):
    """The state in a checkpoint, which must be whole and from a single report."""
    with checkpoint.as_directory() as directory:
        assert sorted(os.listdir(directory)) == ["shard0.json", "shard1.json"]
        first, second = (json.loads(path.read_text()) for path in Path(directory).iterdir())
    assert first == second
    return first


def next_step():
    checkpoint = ray.train.get_checkpoint()
    return load(checkpoint)["step"] + 1 if checkpoint else 0


def scripted_loop(config):
    note_process(config)
    for step in range(next_step(), len(config["scores"])):
        save = step not in config.get("unsaved", ())
        report({"score": config["scores"][step], "step": step}, save=save)


def note_process(config):
    if "pids" in config:
        Path(config["pids"], str(os.getpid())).touch()


def sweep(storage, loop, space, *, trainer=None, tuning=None, run=None):
    """A Tuner that maximises "score" on warm workers, unless the arguments say otherwise."""
    return tune.Tuner(
        SyncValTrainer(loop, **{"scaling_config": ONE_AT_A_TIME, **(trainer or {})}),
        param_space=space,
        tune_config=tune.TuneConfig(
            **{"metric": "score", "mode": "max", "reuse_actors": True, **(tuning or {})}
        ),
        run_config=tune.RunConfig(
            **{"storage_path": str(storage), "name": "sweep", "verbose": 0, **(run or {})}
        ),
    )


def on_disk(result):
    return {str(path) for path in Path(result.path).glob("checkpoint_*") if path.is_dir()}


def assert_tune_knows_every_checkpoint(results):
    known = {result.checkpoint.path for result in results if result.checkpoint}
    for result in results:
        for checkpoint, metrics in result.best_checkpoints:
            assert load(checkpoint)["score"] == metrics["score"]
            known.add(checkpoint.path)
    assert set().union(*map(on_disk, results)) == known


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_nothing_left(pids):
    """No worker that noted itself in the directory `pids`, no actor of ours, no placement group."""
    started = [int(path.name) for path in Path(pids).iterdir()]
    assert started
    eventually(lambda: not any(map(is_running, started)))
    groups = ray.util.placement_group_table
    eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))
    eventually(lambda: not any(map(_is_our_actor, psutil.Process().children(recursive=True))))


def _is_our_actor(process):
    try:
        return "".join(process.cmdline()).startswith(("ray::SyncValWorker", "ray::ImplicitFunc"))
    except psutil.NoSuchProcess:
        return False


def error_of(call):
    """The message of the error that `call` raises, for a loop to report. None if it raises none."""
    try:
        call()
    except Exception as error:
        return str(error)
    return None


class Recorder(tune.Callback):
    def __init__(self):
        self.reports = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        name = result["checkpoint_dir_name"]
        self.reports.append({**result, "saved": name and Path(trial.path, name)})
