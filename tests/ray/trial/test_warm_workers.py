"""With `reuse_actors=True` the next trial gets the same processes, and nothing else of the last."""

import os
import weakref

import psutil
import pytest
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.air import session
from ray.train import ScalingConfig
from ray.train.torch import prepare_model
from torch import nn

from tests.support.scripted import rank, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
earlier = []  # In a worker: weak references to what its earlier trials held.
groups = weakref.WeakSet()


def seeded_loop(config):
    survivors = sum(reference() is not None for reference in earlier)
    torch.manual_seed(config["seed"] + rank())
    model = prepare_model(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)))
    model.ballast = [model, torch.ones(10 * 2**20)]  # 40 MiB, in a reference cycle.
    earlier.append(weakref.ref(model))
    assert dist.group.WORLD not in groups
    groups.add(dist.group.WORLD)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if config["seed"] == config.get("fails"):
        raise ValueError("on purpose")
    while True:
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        own = {"pid": os.getpid(), "memory": psutil.Process().memory_info().rss}
        facts = {"survivors": survivors, "trial": session.get_trial_id()}
        ray.train.report(
            {"score": loss, "fresh": not ray.train.get_checkpoint(), **facts, f"rank{rank()}": own}
        )


def run(storage, seeds, **space):
    space["seed"] = tune.grid_search(seeds)
    options = space.pop("trainer", None)
    stop = {"stop": {"training_iteration": 3}}
    results = sweep(storage, seeded_loop, space, trainer=options, run=stop).fit()
    return list(results)


def test_twenty_trials_on_the_same_workers(tmp_path):
    warm = [result.metrics for result in run(tmp_path / "warm", list(range(20)))]
    assert len({metrics[f"rank{worker}"]["pid"] for metrics in warm for worker in (0, 1)}) == 2
    assert all(m["survivors"] == 0 and m["fresh"] and m["trial"] == m["trial_id"] for m in warm)
    memory = [metrics["rank0"]["memory"] for metrics in sorted(warm, key=lambda m: m["timestamp"])]
    assert max(memory[3:]) - memory[2] < 30 * 2**20

    last = max(warm, key=lambda metrics: metrics["timestamp"])
    (cold,) = run(tmp_path / "cold", [last["config"]["seed"]])
    assert cold.metrics["score"] == last["score"]


def test_a_failed_trials_workers_are_not_reused_even_alone_in_their_group(tmp_path):
    scaling = ScalingConfig(num_workers=1, resources_per_worker={"slot": 2})
    results = run(tmp_path, [0, 1, 2, 3], fails=2, trainer={"scaling_config": scaling})
    assert ["on purpose" in str(result.error) for result in results] == [False, False, True, False]
    first, second, _, last = (result.metrics.get("rank0", {}).get("pid") for result in results)
    assert first == second != last
