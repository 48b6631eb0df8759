import pytest

from tests.pool import Pool


@pytest.fixture(scope="session")
def gpu_ranks():
    pool = Pool("spawn", patience=180)  # CUDA does not survive a fork.
    yield pool
    pool.close()
