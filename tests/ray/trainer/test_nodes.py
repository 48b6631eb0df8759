"""Several nodes, in a cluster of this module's own."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import ray.train
from ray import tune
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig

from ray_syncval import SyncValCallback, SyncValTrainer, best_result
from tests.support.scripted import eventually, load, next_step, rank, report, sweep

SPREAD = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
CLONE_NEWNS = 0x20000
SMALL = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module")
def nodes(no_cluster):
    cluster = Cluster(
        initialize_head=True,
        shutdown_at_exit=False,
        head_node_args={**SMALL, "include_dashboard": False},
    )
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def loop(config):
    start = next_step()
    for step in range(start, 4):
        if step == 2 and start == 0:
            Path(config["signals"], f"node{rank()}").write_text(
                ray.get_runtime_context().get_node_id()
            )
            eventually(lambda: False, 200)
        report({"score": (1, 9, 2, 3)[step], "step": step, "start": start})


class ReplaceNode(tune.Callback):
    """Kills the second node once both ranks wait, and adds another."""

    cluster = node = None

    def __init__(self, signals):
        self.signals = signals

    def on_step_end(self, iteration, trials, **info):
        if ReplaceNode.node and all((self.signals / f"node{each}").exists() for each in (0, 1)):
            self.cluster.remove_node(ReplaceNode.node, allow_graceful=False)
            ReplaceNode.node = None
            self.cluster.add_node(**SMALL)


@pytest.mark.slow
def test_a_trial_on_two_nodes_survives_the_loss_of_one(nodes, tmp_path):
    ReplaceNode.cluster, ReplaceNode.node = nodes, nodes.add_node(**SMALL)
    results = sweep(
        tmp_path,
        loop,
        {"signals": str(tmp_path)},
        trainer={"scaling_config": SPREAD},
        run={
            "failure_config": tune.FailureConfig(max_failures=2),
            "callbacks": [SyncValCallback("score", "max"), ReplaceNode(tmp_path)],
        },
    ).fit()
    assert not results.errors
    assert (tmp_path / "node0").read_text() != (tmp_path / "node1").read_text()
    assert load(results[0].checkpoint) == {"score": 3, "step": 3, "start": 2}
    assert load(best_result(results).checkpoint)["score"] == 9
    for node in list(nodes.worker_nodes):
        nodes.remove_node(node)


@pytest.fixture
def unshared(nodes, tmp_path):
    """A path at which a second node, in a mount namespace, sees a disk of its own."""

    def add_node():
        # The namespace is this thread's alone, and the node's processes inherit it.
        if sys.platform != "linux" or ctypes.CDLL(None).unshare(CLONE_NEWNS):
            pytest.skip("A mount namespace needs root on Linux.")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], check=True)
        return nodes.add_node(**SMALL)

    with ThreadPoolExecutor(1) as thread:
        node = thread.submit(add_node).result()
        yield tmp_path
        nodes.remove_node(node)


def must_not_start():
    raise AssertionError("training began")


@pytest.mark.slow
def test_storage_that_a_node_does_not_share_is_refused_before_training(unshared):
    results = sweep(unshared, must_not_start, {}, trainer={"scaling_config": SPREAD}).fit()
    run_config = ray.train.RunConfig(storage_path=str(unshared))
    with pytest.raises(ray.train.TrainingFailedError) as lone:
        SyncValTrainer(must_not_start, scaling_config=SPREAD, run_config=run_config).fit()
    for message in (str(results[0].error), str(lone.value)):
        assert "does not share the storage path" in message
        assert "RunConfig(storage_path=" in message and "training began" not in message
