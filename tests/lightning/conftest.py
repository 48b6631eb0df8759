import pytest

from tests.pool import Pool, warm_up


@pytest.fixture(scope="package")
def ranks():
    """A pool of their own, as Lightning changes a process's environment."""
    warm_up()
    pool = Pool(patience=120)
    yield pool
    pool.close()
