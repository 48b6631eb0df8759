"""What waiting costs the store, whom a failure is blamed on, and whose timeout ends a wait."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from ray_syncval import SyncValError, reduce_metrics
from ray_syncval._base.libraries import replaced
from ray_syncval._distributed import channel, roster
from ray_syncval._ray.context import current_context
from tests.helpers import logged
from tests.pool import despite_stalls, until

pytestmark = pytest.mark.slow


class Clock:
    """Time for some threads, which passes only while none of them is at work."""

    def __init__(self, threads):
        self._now, self._working, self._wakings = 0.0, threads, []
        self._changed = threading.Condition()

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        with self._changed:
            self._wakings.append(waking := self._now + seconds)
            self.stop_work()
            self._changed.wait_for(lambda: self._now >= waking)

    def stop_work(self):
        with self._changed:
            self._working -= 1
            if not self._working and self._wakings:
                self._now = min(self._wakings)
                self._working = self._wakings.count(self._now)
                self._wakings = [each for each in self._wakings if each > self._now]
                self._changed.notify_all()


class Counted:
    """A client of a real store, which notes when it sends each request."""

    def __init__(self, port):
        self._store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30))
        self.times = []

    def __getattr__(self, name):
        self.times.append(roster.time.monotonic())
        assert len(self.times) < 1000, "It asks without a pause, so the clock stands still."
        return getattr(self._store, name)


def on_threads(size, present, job):
    """The errors of `job(roster)` on the ranks that are present, and their requests' times."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [Counted(server.port) for _ in range(present)]
    clock = Clock(present)

    def run(rank):
        try:
            with pytest.raises(SyncValError) as caught:
                job(roster.Roster(clients[rank], rank, size))
            return caught.value
        finally:
            clock.stop_work()

    with replaced(roster, time=clock), ThreadPoolExecutor(present) as threads:
        return list(threads.map(run, range(present))), [client.times for client in clients]


def test_waiting_warning_and_timing_out_cost_a_rank_few_requests_in_any_world(monkeypatch):
    monkeypatch.setattr(roster, "WARN_EVERY_S", 1.5)

    def job(each):
        each.join("validate", 4.0, None)

    with logged() as messages:
        errors, times = on_threads(128, 127, job)
    assert {error.ranks for error in errors} == {(127,)}
    assert 1 <= len(messages) <= 3 and all("for rank 127." in line for line in messages)
    # One request for each rank would alone make 128, and a look every POLL_S would make 120.
    assert max(map(len, times)) < 80


def test_a_roll_call_costs_a_rank_few_requests_and_names_those_who_do_not_answer():
    def job(each):
        if each._rank % 2:  # In the middle of a batch.
            roster.time.sleep(2)
        raise each.roll_call("validate", 1)

    errors, times = on_threads(128, 120, job)
    assert {error.ranks for error in errors} == {tuple(range(120, 128))}
    assert max(map(len, times)) < 80


def test_a_long_wait_in_a_large_world_asks_under_2000_times_a_second_in_all():
    def job(each):
        each.join("validate", 7.0, None)

    _, (times,) = on_threads(1024, 1, job)
    between = [at for at in times if 1 < at - times[0] < 6]
    assert 0 < 1024 * len(between) / 5 < 2000


@pytest.mark.parametrize("state", ["busy", "stopped"])
def test_a_dead_rank_is_named_while_another_does_not_answer(doomed, state):
    def job(rank):
        pids = [None] * 4
        dist.all_gather_object(pids, os.getpid())
        reduce_metrics({})
        dist.barrier()
        if rank == 1:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 3:
            return time.sleep(7) if state == "busy" else os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.6)
        try:
            with despite_stalls(2):
                return reduce_metrics({})
        finally:
            if rank == 0 and state == "stopped":
                until(lambda: psutil.Process(pids[3]).status() == psutil.STATUS_STOPPED)
                os.kill(pids[3], signal.SIGCONT)

    outcomes = doomed.outcomes(4, job)
    for outcome in outcomes[::2]:
        assert outcome.ranks == (1, 3) and "may only be busy" in outcome.message


def test_a_rank_that_is_often_slow_gets_no_warning(doomed):
    def job(rank):
        with logged() as messages:
            for _ in range(4):
                reduce_metrics({})
                time.sleep(0.6 * rank)
        return messages

    assert doomed.run(2, job) == [[], []]


def test_a_rank_that_is_killed_while_it_waits_is_named(doomed):
    def kill_in_the_wait():
        until(lambda: current_context().connection.channel().waiting)
        time.sleep(0.7)
        os.kill(os.getpid(), signal.SIGKILL)

    def job(rank):
        pids = [None] * 3
        dist.all_gather_object(pids, os.getpid())
        reduce_metrics({})
        if rank == 1:
            threading.Thread(target=kill_in_the_wait).start()
        else:
            until(lambda: not psutil.pid_exists(pids[1]))
        with despite_stalls(1):
            return reduce_metrics({}), reduce_metrics({})

    for outcome in doomed.outcomes(3, job)[::2]:
        assert outcome.ranks == (1,) and "exited or was killed" in outcome.message


def test_a_late_rank_is_waited_for_where_gloo_ignores_an_operation_s_timeout(doomed):
    def job(rank):
        reduce_metrics({}, timeout=5)  # The group is made in a call that is in a hurry.
        send = channel.Channel._run

        def without_timeout(self, start, options, *rest):
            def unset():  # As torch 2.6 to 2.8 treat it.
                options.timeout = type(options)().timeout
                return start()

            return send(self, unset, options, *rest)

        channel.Channel._run = without_timeout
        time.sleep(11 * rank)
        return reduce_metrics({"loss": float(rank)}, timeout=30)

    assert doomed.agreed(2, job) == {"loss": 0.5}


def test_a_rank_with_no_such_interface_fails_all_at_once(doomed):
    def job(rank):
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        return reduce_metrics({})

    message = doomed.refusal(3, job)
    assert message.startswith("Rank 1, on ") and "missing0" in message


ANSWERED_AT_EXIT = """
import datetime, sys, time
import torch.distributed as dist
from ray_syncval._distributed.network import Background

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(1)

sys.modules["slow_to_end"] = SlowToEnd()
store = dist.HashStore()
Background(lambda: store.wait(["never"], datetime.timedelta(seconds=0.7))).ends_within(0.1)
"""


def test_a_request_that_ends_while_python_shuts_down_does_not_abort_the_process():
    assert subprocess.run([sys.executable, "-c", ANSWERED_AT_EXIT], timeout=120).returncode == 0
