import pytest

from tests.pool import Pool, warm_up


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
