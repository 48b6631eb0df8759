"""The loops that trials run. They train nothing, so that only the machinery is timed."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import ray.train
import ray.train.torch
import ray.tune
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.trials.experiment import STEP_S

WORKERS = 2
_ASYNC = "`ASYNC`"
_KEPT = "`ASYNC`, keeping the directory"
# A trial with large checkpoints reports in these ways by turns.
UPLOADS = ("Waiting for the upload, the default", _ASYNC, _KEPT)
# A cluster has these processes with or without a trial.
_NOT_ACTORS = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")


def expected_score(step: int) -> float:
    """The mean over the ranks of `step + rank`."""
    return step + (WORKERS - 1) / 2


def worker_loop(config: dict[str, Any]) -> None:
    """One rank of a trainer. Unless the trainer reduces, the loop does, as Ray's docs advise."""
    rank = ray.train.get_context().get_world_rank()
    model = nn.Linear(64, 10)
    first = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            saved = torch.load(Path(directory, "model.pt"))
        model.load_state_dict(saved["model"])
        first = saved["step"] + 1
    ray.train.torch.prepare_model(model)

    def score(step: int) -> float:
        value = torch.tensor(float(step + rank))
        if not config["trainer_reduces"]:
            dist.all_reduce(value)
            value /= WORKERS
        return value.item()

    _reports(config, ray.train, model, first, score, leads=rank == 0)


def lone_loop(config: dict[str, Any]) -> None:
    """The floor: a plain Tune function, in one process."""
    _reports(config, ray.tune, nn.Linear(64, 10), 0, expected_score, leads=True)


def _reports(
    config: dict[str, Any], api: Any, model: nn.Module, first: int, score: Any, *, leads: bool
) -> None:
    def note(event: str, **facts: Any) -> None:
        if leads:
            with open(config["log"], "a") as log:
                print(json.dumps({"event": event, "at": time.time(), **facts}), file=log)

    note("ready", step=first, pid=os.getpid())
    if config["logs"]:
        note("logged", seconds=_mean_log_seconds(config["logs"]))
    for step in range(first, config["reports"]):
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = None
            if leads and config["checkpoints"]:
                torch.save({"model": model.state_dict(), "step": step}, Path(directory, "model.pt"))
                checkpoint = api.Checkpoint.from_directory(directory)
            options = _large(config, directory, step, leads) if config["upload_bytes"] else {}
            metrics = {"score": score(step), "step": step}
            note("reporting")
            start = time.perf_counter()
            api.report(metrics, checkpoint=checkpoint, **options)
            note("reported", seconds=time.perf_counter() - start)
        if options:
            ray.train.get_checkpoint()  # Waits for the upload, as the next epoch would outlast it.
    if idle := config["idle_s"]:
        time.sleep(idle / 5)  # For the last report to be handled.
        if leads:
            note("idled", **_actors_cpu(idle))
        if dist.is_initialized():
            dist.barrier()


def _mean_log_seconds(steps: int) -> float:
    from ray_syncval import log

    loss, total = torch.tensor(0.5), 0.0
    for _ in range(steps):
        time.sleep(STEP_S)
        start = time.perf_counter()
        log({"train_loss": loss})
        total += time.perf_counter() - start
    return total / steps


def _large(config: dict[str, Any], directory: str, step: int, leads: bool) -> dict[str, Any]:
    """Fill the checkpoint up, and return the options of this step's report."""
    if leads:
        with open(Path(directory, "ballast"), "wb") as file:
            file.writelines([os.urandom(2**20)] * (config["upload_bytes"] // 2**20))
    dist.barrier()
    way = UPLOADS[step % len(UPLOADS)]
    mode = ray.train.CheckpointUploadMode["ASYNC" if way in (_ASYNC, _KEPT) else "SYNC"]
    return {"checkpoint_upload_mode": mode, "delete_local_checkpoint_after_upload": way == _ASYNC}


def _actors_cpu(seconds: float) -> dict[str, float]:
    """Sleep, and measure the share of a core that all the cluster's actors use meanwhile."""
    raylet = next(each for each in psutil.Process().parents() if each.name() == "raylet")
    actors = [each for each in raylet.children() if _is_actor(each)]
    before = [sum(each.cpu_times()[:2]) for each in actors]
    time.sleep(seconds)
    used = sum(sum(each.cpu_times()[:2]) for each in actors) - sum(before)
    return {"cores": used / seconds, "actors": len(actors)}


def _is_actor(process: psutil.Process) -> bool:
    try:
        title = "".join(process.cmdline()[:1])
    except psutil.Error:
        return False
    return title.startswith("ray::") and not title.startswith(_NOT_ACTORS)
