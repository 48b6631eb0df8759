"""The limit on an upload that stands still. None of these tests starts a cluster."""

import queue
import time

from ray_syncval import RankTimeoutError
from ray_syncval._ray.worker.uploads import upload_limit


def test_an_upload_may_outlast_the_timeout_until_it_stands_still():
    errors = queue.Queue()
    with upload_limit(3, 1.0, errors.put) as progress:
        for _ in range(30):
            time.sleep(0.05)
            progress()
        assert errors.empty()
        error = errors.get(timeout=30)
    assert isinstance(error, RankTimeoutError) and error.ranks == (3,)


def test_a_finished_upload_fails_nothing_later():
    errors = []
    with upload_limit(0, 0.5, errors.append):
        pass
    time.sleep(0.7)
    assert errors == []
