"""Several nodes, in a cluster of this module's own."""

import ctypes
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import ray.train
from ray import tune
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2
from ray.train import ScalingConfig

from ray_syncval import SyncValCallback, SyncValTrainer, best_result
from tests.support.scripted import (
    eventually,
    free_port,
    load,
    next_step,
    rank,
    report,
    scripted_loop,
    sweep,
)

SPREAD = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
CLONE_NEWNS = 0x20000
NOT_CONNECTED = 77
SMALL = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module")
def client_port():
    return free_port()


@pytest.fixture(scope="module")
def nodes(no_cluster, client_port):
    cluster = Cluster(
        initialize_head=True,
        shutdown_at_exit=False,
        head_node_args={**SMALL, "include_dashboard": False, "ray_client_server_port": client_port},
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


def preempted_loop(config):
    start = next_step()
    if start == 0:
        report({"score": 1, "step": 0})
        Path(config["signals"], f"node{rank()}").touch()
        notice = eventually(ray.train.get_preemption_info)
        report({"score": 9, "step": 1, "preempted": len(notice.preempted_ranks)})
        Path(config["signals"], f"saved{rank()}").touch()
        eventually(lambda: False, 200)
    report({"score": 3, "step": start})


def preempt(nodes, node, signals):
    eventually(lambda: len(list(signals.glob("node*"))) == 2, 120)
    reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    deadline_ms = int(1000 * (time.time() + 120))
    assert node.get_gcs_client().drain_node(node.node_id, reason, "a test", deadline_ms)[0]
    eventually(lambda: len(list(signals.glob("saved*"))) == 2, 120)
    nodes.remove_node(node, allow_graceful=False)
    return nodes.add_node(**SMALL)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ray.train, "get_preemption_info"), reason="needs a newer Ray")
def test_a_trial_saves_at_the_notice_of_a_preemption_and_resumes(nodes, tmp_path):
    run = {"failure_config": tune.FailureConfig(max_failures=2)}
    space = {"signals": str(tmp_path)}
    tuner = sweep(tmp_path, preempted_loop, space, trainer={"scaling_config": SPREAD}, run=run)
    with ThreadPoolExecutor(1) as thread:
        replaced = thread.submit(preempt, nodes, nodes.add_node(**SMALL), tmp_path)
        results = tuner.fit()
        nodes.remove_node(replaced.result())
    assert not results.errors
    assert load(results[0].checkpoint) == {"score": 3, "step": 2}
    assert load(best_result(results).checkpoint) == {"score": 9, "step": 1, "preempted": 1}


def through_ray_client(port, storage):
    try:
        ray.init(f"ray://127.0.0.1:{port}")
    except ConnectionError:
        sys.exit(NOT_CONNECTED)
    halves = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    keep = tune.CheckpointConfig(num_to_keep=1)
    results = sweep(
        storage,
        scripted_loop,
        {"scores": tune.grid_search([[1, 9, 2], [3, 4]])},
        trainer={"scaling_config": halves},
        run={"checkpoint_config": keep, "callbacks": [SyncValCallback("score", "max")]},
    ).fit()
    assert [result.metrics["score"] for result in results] == [2, 4]
    assert load(best_result(results).checkpoint) == {"score": 9, "step": 1}


@pytest.mark.slow
def test_a_sweep_through_ray_client(nodes, client_port, tmp_path):
    code = f"import sys, {__name__} as test; test.through_ray_client(*sys.argv[1:])"
    # Ray's proxy forks a server beside gRPC's threads, and now and then that dies at birth.
    for _ in range(4):
        done = subprocess.run([sys.executable, "-c", code, str(client_port), tmp_path], timeout=200)
        if done.returncode != NOT_CONNECTED:
            break
    assert done.returncode == 0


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


class DrainsAtTheFirstResult(tune.Callback):
    def __init__(self, nodes):
        self.nodes, self.drained = nodes, nodes.add_node(**SMALL)

    def __getstate__(self):
        return {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if len(self.nodes.worker_nodes) == 1:
            self.nodes.add_node(**SMALL)
            reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
            client, deadline_ms = self.drained.get_gcs_client(), int(1000 * (time.time() + 120))
            assert client.drain_node(self.drained.node_id, reason, "a test", deadline_ms)[0]
            eventually(ray._private.state.state.get_draining_nodes)


def report_node(config):
    ray.train.report({"score": 1, f"node{rank()}": ray.get_runtime_context().get_node_id()})


@pytest.mark.slow
def test_the_next_trial_does_not_start_on_a_node_that_is_being_drained(nodes, tmp_path):
    drains = DrainsAtTheFirstResult(nodes)
    results = sweep(
        tmp_path,
        report_node,
        {},
        trainer={"scaling_config": SPREAD},
        tuning={"num_samples": 2, "reuse_actors": False},
        run={"callbacks": [drains]},
    ).fit()
    used = [drains.drained.node_id in result.metrics.values() for result in results]
    for node in list(nodes.worker_nodes):
        nodes.remove_node(node)
    assert not results.errors and used == [True, False]
