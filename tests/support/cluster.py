"""A real local Ray cluster. It is shared, and started again only after a test needed its own.

Each fixture imports Ray for itself, so that the other tests run without it.
"""

import logging
import os
from pathlib import Path

import pytest

from tests.support.fork_server import forked_workers, preload

ROOT = Path(__file__).parents[2]
# Workers import the test modules.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def _workers():
    import ray

    with forked_workers():
        yield
        ray.shutdown()


@pytest.fixture(scope="module")
def _preloaded(_workers, request):
    """A worker imports the module that defines its loop."""
    preload(request.module.__name__)


@pytest.fixture(scope="module")
def cluster(_preloaded):
    """4 CPUs and 4 logical GPUs. Trials that take a `slot` run one at a time."""
    import ray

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
def no_cluster(_preloaded):
    """For modules that start their own."""
    import ray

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


@pytest.fixture(scope="module")
def sweep(cluster, tmp_path_factory):
    """Runs a trainer under Tune. Returns the results, and each report with its `saved` path."""
    from ray import tune

    from tests.support.scripted import Recorder

    def run(trainer, param_space=None, callbacks=(), **tune_options):
        recorder = Recorder()
        results = tune.Tuner(
            trainer,
            param_space=param_space,
            tune_config=tune.TuneConfig(**tune_options),
            run_config=tune.RunConfig(
                storage_path=str(tmp_path_factory.mktemp("sweep")),
                callbacks=[recorder, *callbacks],
                verbose=0,
            ),
        ).fit()
        if results.errors:
            raise results.errors[0]
        return results, recorder.reports

    return run
