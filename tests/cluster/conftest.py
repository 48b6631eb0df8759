"""A real local Ray cluster. It is shared, and started again only after a test needed its own."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import pytest
import ray

from tests.support.fork_server import forked_workers

ROOT = Path(__file__).parents[2]
# Workers import the test modules.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@functools.cache  # Once, however many conftests import the fixtures.
def _fork_workers(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(forked_workers())


@pytest.fixture(scope="session")
def _last_shutdown(pytestconfig):
    _fork_workers(pytestconfig)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def cluster(_last_shutdown):
    """4 CPUs and 4 logical GPUs. Trials that take a `slot` run one at a time."""
    if not ray.is_initialized():
        ray.init(
            address="local",
            num_cpus=4,
            num_gpus=4,
            resources={"slot": 2},
            include_dashboard=False,
            object_store_memory=200 * 2**20,
        )


@pytest.fixture(scope="module")
def no_cluster(pytestconfig):
    """For modules that start their own."""
    _fork_workers(pytestconfig)
    ray.shutdown()


@pytest.fixture
def warnings_given(caplog):
    """A function that returns our warnings on the driver that contain some text."""
    caplog.set_level(logging.WARNING, logger="ray_syncval")
    return lambda text: [
        record.getMessage()
        for record in caplog.records
        if record.name == "ray_syncval" and text in record.getMessage()
    ]


@pytest.fixture
def pids(tmp_path):
    """A directory in which workers note their process ids."""
    (tmp_path / "pids").mkdir()
    return str(tmp_path / "pids")
