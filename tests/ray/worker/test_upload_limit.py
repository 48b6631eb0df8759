"""The limit on an upload that stands still. None of these tests starts a cluster."""

import queue
import time

from ray_syncval import RankTimeoutError
from ray_syncval._ray.worker.uploads import upload_limit


def test_an_upload_may_outlast_the_timeout_until_it_stands_still():
    errors, times = queue.Queue(), [time.monotonic()]
    with upload_limit(3, 1.0, errors.put) as progress:
        for _ in range(30):
            time.sleep(0.05)
            progress()
            times.append(time.monotonic())
        # From before one call to after the next: a busy machine may have held this process up.
        longest = max(after - before for before, after in zip(times, times[2:], strict=False))
        assert errors.empty() or longest >= 1.0
        error = errors.get(timeout=30)
    assert isinstance(error, RankTimeoutError) and error.ranks == (3,)


def test_a_finished_upload_fails_nothing_later():
    errors, start = [], time.monotonic()
    with upload_limit(0, 0.5, errors.append):
        pass
    took = time.monotonic() - start
    time.sleep(0.7)
    assert errors == [] or took >= 0.5
