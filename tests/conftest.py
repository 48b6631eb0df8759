"""Set-up for every layer of tests. It must not import Ray: the GPU tests run without it."""

import gc

import pytest
import torch

from ray_syncval._base.warn import process_warnings
from tests.pool import Pool, warm_up

pytest_plugins = ["tests.support.cluster"]
pytest.register_assert_rewrite("tests.helpers", "tests.support.scripted")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import stays for good, so no garbage collection need walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if "_workers" in getattr(item, "fixturenames", ()):
        item.add_marker("cluster")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _warn_afresh():
    process_warnings.reset()


def pytest_collection_finish(session):
    if any("ranks" in getattr(item, "fixturenames", ()) for item in session.items):
        # The ranks inherit the fork server's stderr, which should be the one that pytest captures.
        capture = session.config.pluginmanager.getplugin("capturemanager")
        capture.resume_global_capture()
        warm_up()
        capture.suspend_global_capture()


@pytest.fixture(scope="session")
def ranks():
    warm_up()
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def doomed():
    """Ranks for one test, which may kill them or leave their group broken."""
    warm_up()
    pool = Pool()
    yield pool
    pool.close()
