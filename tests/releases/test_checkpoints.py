"""Checkpoints that 86dcdda wrote, in version 1 of the format, load and resume."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ray_syncval import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow
INPUTS = torch.arange(8.0).reshape(4, 2)


def build(seed, lr=0.1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    average = AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}


def train(run):
    for _ in range(2):
        run["optimizer"].zero_grad()
        run["model"](INPUTS).pow(3).mean().backward()
        run["optimizer"].step()
        run["scheduler"].step()
    return run["model"](INPUTS)


def write(directory):
    """It runs on the release's package."""
    from torch.distributed.tensor import distribute_module, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(run := build(0))
    run["average"].update_parameters(run["model"])
    sharded = distribute_module(build(0)["model"], init_device_mesh("cpu", (1,)))
    checkpoint = save_checkpoint(**run, sharded=sharded, epoch=2)
    shutil.copytree(checkpoint.path, directory)


@pytest.mark.parametrize("release", ["86dcdda"], indirect=True)
def test_version_1_loads_and_resumes(release, tmp_path):
    path, env = tmp_path / "checkpoint", {**os.environ, "PYTHONPATH": str(release)}
    subprocess.run([sys.executable, __file__, path], env=env, check=True, timeout=120)
    manifest = json.loads((path / "syncval.json").read_text())
    assert manifest["version"] == 1 and manifest["entries"]["sharded"]["sharded"]

    train(unbroken := build(0))
    resumed, mutated, whole = build(1), build(1, lr=0.01), build(1)["model"]
    assert load_checkpoint(path, **resumed, sharded=whole) == {"epoch": 2}
    torch.testing.assert_close(resumed["average"].module[0].weight, unbroken["model"][0].weight)
    torch.testing.assert_close(whole.state_dict(), build(0)["model"].state_dict())
    torch.testing.assert_close(train(resumed), train(unbroken))
    assert resumed["average"].n_averaged == 1
    load_checkpoint(path, **mutated)
    assert mutated["optimizer"].param_groups[0]["lr"] == pytest.approx(0.0025)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
