"""Trials of two workers that share a real GPU, with NCCL."""

import os

import pytest

pytest.importorskip("ray")

import ray
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.train import ScalingConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.gpu.conftest import share_one_gpu
from tests.support.scripted import assert_nothing_left, note_process, sweep

pytestmark = pytest.mark.gpu
GIB = 2**30


@pytest.fixture(scope="module")
def one_gpu(no_cluster):
    ray.init(address="local", num_cpus=3, num_gpus=1, include_dashboard=False)
    yield
    ray.shutdown()


def loop(config):
    note_process(config)
    share_one_gpu(dist.get_rank())
    held_at_start = torch.cuda.memory_reserved()
    net = nn.Linear(1, 1)
    nn.init.constant_(net.weight, config["weight"])
    nn.init.zeros_(net.bias)
    model = ray.train.torch.prepare_model(net)
    model.ballast = torch.ones(GIB, dtype=torch.uint8, device="cuda")
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    while True:
        ray.train.report({"total": total, "held": held_at_start, "backend": dist.get_backend()})


def make_loader(config):
    rows = TensorDataset(torch.arange(5.0).unsqueeze(1), torch.zeros(5, 1))
    return ray.train.torch.prepare_data_loader(DataLoader(rows, batch_size=2))


@pytest.mark.usefixtures("one_gpu")
@pytest.mark.parametrize("reuse", [False, True], ids=["fresh", "warm"])
def test_each_trial_finds_the_gpu_free(tmp_path, pids, reuse):
    results = sweep(
        tmp_path,
        loop,
        {"weight": tune.grid_search([1, 2, 3]), "pids": pids},
        trainer={
            "scaling_config": ScalingConfig(
                num_workers=2, use_gpu=True, resources_per_worker={"GPU": 0.5}
            ),
            "val_data": make_loader,
            "val_metrics": {"score": nn.L1Loss()},
        },
        tuning={"reuse_actors": reuse},
        run={"stop": {"training_iteration": 2}},
    ).fit()
    assert not results.errors
    assert [result.metrics["score"] for result in results] == [2, 4, 6]
    for result in results:
        assert (result.metrics["total"], result.metrics["backend"]) == (2, "nccl")
        assert result.metrics["held"] < GIB / 4
    assert len(os.listdir(pids)) == (2 if reuse else 6)
    assert_nothing_left(pids)
