import os

import pytest

from tests.pool import Pool, warm_up
from tests.transformers.trainers import warned


@pytest.fixture(scope="package")
def on_ranks():
    """Ranks of their own, since Accelerate keeps its state in the process."""

    def run(size, job, alike=True):
        def launched(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
            os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
            return job(), warned()

        (first, warnings), *others = pool.run(size, launched)
        assert not alike or [repr(found) for found, _ in others] == [repr(first)] * (size - 1)
        return first, warnings

    warm_up()
    pool = Pool(patience=150)
    yield run
    pool.close()
