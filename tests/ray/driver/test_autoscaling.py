"""Ray's own autoscaler, over its provider of local test nodes."""

import json
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
import ray.data
import ray.train
from ray import tune
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig

from tests.support.scripted import eventually, free_port, sweep

NODE = {"CPU": 2, "object_store_memory": 100 * 2**20}


@pytest.fixture
def autoscaling(no_cluster, tmp_path, monkeypatch):
    """A head of 2 CPUs that may gain one such node.

    Ray's `AutoscalingCluster` is not used, as it stops every Ray process on the machine.
    """
    port = free_port()
    provider = {
        "type": "fake_multinode",
        "gcs_address": f"{ray.util.get_node_ip_address()}:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 10,
        "upscaling_speed": 1.0,
        "provider": provider,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": NODE, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{
            f"{kind}_commands": []
            for kind in ("initialization", "setup", "head_setup", "worker_setup")
        },
        **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
    }
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
    names = ("RAY_OVERRIDE_NODE_ID_FOR_TESTING", "RAY_CLOUD_INSTANCE_ID")
    head = {
        "num_cpus": NODE["CPU"],
        "object_store_memory": NODE["object_store_memory"],
        "include_dashboard": False,
        "gcs_server_port": port,
        "autoscaling_config": str(tmp_path / "cluster.json"),
        "env_vars": dict.fromkeys(names, FAKE_HEAD_NODE_ID),
    }
    cluster = Cluster(initialize_head=True, shutdown_at_exit=False, head_node_args=head)
    ray.init(address=cluster.address)
    yield
    (monitor,) = cluster.head_node.all_processes["monitor"]
    added = psutil.Process(monitor.process.pid).children(recursive=True)
    ray.shutdown()
    cluster.shutdown()
    for process in added:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def loop(config):
    started = Path(config["started"])
    (started / str(config["trial"])).touch()
    eventually(lambda: len(list(started.iterdir())) >= 3, 120)
    rows = ray.train.get_dataset_shard("train").iter_rows()
    ray.train.report({"score": sum(row["id"] for row in rows)})


@pytest.mark.slow
def test_a_sweep_with_datasets_grows_the_cluster_and_still_reads_when_it_is_full(
    autoscaling, tmp_path, pids
):
    results = sweep(
        tmp_path,
        loop,
        {"trial": tune.grid_search([0, 1, 2, 3]), "started": pids},
        trainer={
            "scaling_config": ScalingConfig(num_workers=1),
            "datasets": {"train": ray.data.range(5).map(lambda row: {"id": 2 * row["id"]})},
        },
    ).fit()
    assert not results.errors
    assert [result.metrics["score"] for result in results] == [20] * 4
    assert ray.cluster_resources()["CPU"] == 4
