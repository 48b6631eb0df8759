"""A user's sweep. Every release runs this file, so it keeps to the first one's public API."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import ray
import ray.train
from ray import tune

import ray_syncval

FINISHED, FAILED, INTERRUPTED, NOT_STARTED = range(4)
SCORES = {FINISHED: [1, 5, 2], FAILED: [0], INTERRUPTED: [9, 3, 4], NOT_STARTED: [6, 8, 7]}


def loop(config):
    rank, start = ray.train.get_context().get_world_rank(), 0
    if checkpoint := ray.train.get_checkpoint():
        start = load(checkpoint)["step"] + 1
    for step in range(start, 3):
        if (config["trial"], step, start) == (INTERRUPTED, 2, 0):
            Path(config["stalled"]).touch()
            time.sleep(300)
        if (config["trial"], step) == (FAILED, 1):
            ray_syncval.reduce_metrics({"score": 0}, reduce={"score": "no such rule"})
        state = {"score": SCORES[config["trial"]][step], "step": step}
        own = {"score": state["score"] + (8, -8)[rank], "package": ray_syncval.__path__[0]}
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, f"{rank}.json").write_text(json.dumps(state))
            ray.train.report({**state, **own}, ray.train.Checkpoint.from_directory(directory))


def load(checkpoint):
    with checkpoint.as_directory() as directory:
        first, second = (json.loads(Path(directory, f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def trainer():
    one_at_a_time = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"slot": 1})
    return ray_syncval.SyncValTrainer(loop, scaling_config=one_at_a_time)


class KillDriver(tune.Callback):
    """Kills the process that made it, once Tune has stored a snapshot with the stalled trial."""

    def __init__(self, stalled, experiment):
        self.stalled, self.experiment, self.pid = stalled, experiment, os.getpid()
        self.seen = set()

    def on_step_end(self, iteration, trials, **info):
        if os.getpid() == self.pid and self.stalled.exists():
            stored = [path.stat().st_mtime for path in self.experiment.glob("experiment_state*")]
            self.seen.add(max(stored, default=0))
            # Snapshots are taken and copied one at a time. So of three new ones, the second was
            # taken after the stall, and the third shows that all of the second's files are stored.
            if len(self.seen) > 3:
                os.kill(self.pid, signal.SIGKILL)


def store(address, experiment):
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "0.5"
    ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
    stalled = experiment.with_name("stalled")
    tune.Tuner(
        trainer(),
        param_space={"trial": tune.grid_search([*SCORES]), "stalled": str(stalled)},
        run_config=tune.RunConfig(
            storage_path=str(experiment.parent),
            name=experiment.name,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            callbacks=[
                ray_syncval.SyncValCallback("score", "max"),
                KillDriver(stalled, experiment),
            ],
            verbose=0,
        ),
    ).fit()


if __name__ == "__main__":
    store(sys.argv[1], Path(sys.argv[2]))
