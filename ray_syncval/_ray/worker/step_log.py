"""Carries what `log` is given to rank 0, in a thread beside the loop."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import cloudpickle

from ray_syncval._base.errors import LimitError, SetupError, describe
from ray_syncval._base.log import logger, process_warnings
from ray_syncval._exchange.layout import RunLayout
from ray_syncval._exchange.mailbox import Mailbox
from ray_syncval._ray.worker.log_collector import LogCollector, Logged
from ray_syncval._reduction.rules import Rule, WeightedBy
from ray_syncval._reduction.steps import Entry, loggable, rule_for, weight_key
from ray_syncval._results.log_files import LogFiles
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.snapshot import Snapshot
from ray_syncval._tensors.values import rough_bytes

MAX_CALL_BYTES = 8192
_TICK_S = 1.0
# A loop that outruns the thread by this many calls sends the older half itself.
_MOST_CALLS = 2048
_CALLS_IN_A_MESSAGE = 64


class _Call(NamedTuple):
    values: Snapshot
    weights: dict[str, str]  # The key of the weight, for each value that has one.
    time: float

    def entries(self) -> Iterator[Entry]:
        values = self.values.plain()
        for key, value in values.items():
            weight = values[self.weights[key]] if key in self.weights else None
            yield Entry(key, value, weight, self.time)


class StepLog:
    def __init__(
        self,
        rank: int,
        size: int,
        rules: Mapping[str, Rule],
        open_files: Callable[[], LogFiles],
        layout: RunLayout,
    ) -> None:
        self._rank = rank
        self._size = size
        self._rules = rules
        self._mailbox = Mailbox("log") if size > 1 else None
        self._collector = (
            None if rank else LogCollector(self._mailbox, size, rules, open_files, layout)
        )
        self._calls: deque[_Call] = deque()
        self._reports = 0
        self.has_sent = self._saw_failure = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.used_rules: set[str] = set()
        threading.Thread(target=self._run, name="ray_syncval log", daemon=True).start()

    def log(self, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise SetupError(
                f"`log` takes a dict, as in log({{'loss': loss}}), not a {type(values).__name__}."
            )
        flat = {key: loggable(key, v) for key, v in flatten(values).items() if v is not None}
        if (size := rough_bytes(flat)) > MAX_CALL_BYTES:
            raise LimitError(
                f"`log` takes up to {MAX_CALL_BYTES:,} bytes in a call, and got {size:,}. "
                "It is for numbers: log a tensor's mean, not the tensor."
            )
        weights = {}
        for key in flat if self._rules else ():
            if found := rule_for(key, self._rules):
                self.used_rules.add(found[0])
                if isinstance(found[1], WeightedBy):
                    weights[key] = weight_key(key, found[1], flat)
        self._calls.append(_Call(Snapshot(flat), weights, time.time()))
        if len(self._calls) >= _MOST_CALLS:
            with self._guarded():
                self._send(len(self._calls) - _MOST_CALLS // 2)

    def before_report(self) -> None:
        with self._guarded():
            self._send(len(self._calls))

    def after_report(self, *, any_sent: bool) -> None:
        """Every rank has come to the report, and so has sent all its values."""
        with self._guarded():
            self._reports += 1
            if self._collector and (any_sent or self._mailbox is None):
                self._collector.write(self._reports - 1, everything=True)

    def close(self, timeout: float, *, failed: bool) -> None:
        """Rank 0 stays for the others' last values. A rank that has failed stays for rank 0."""
        self.before_report()
        if mailbox := self._mailbox:
            with self._guarded(lock=False):
                mailbox.count("failed" if failed else "closed", 1)
                # Ray ends every worker as soon as one has failed.
                if failed and mailbox.count("sending"):
                    _await(lambda: mailbox.count("written") > 0, 4 * _TICK_S)
                elif self._collector and not failed:
                    _await(
                        lambda: (
                            mailbox.count("closed") == self._size or mailbox.count("failed") > 0
                        ),
                        timeout,
                    )
        self._closed.set()
        if self._collector:
            with self._guarded():
                self._write_everything(self._collector)
                self._collector.close()

    def _run(self) -> None:
        while not self._closed.wait(_TICK_S):
            with self._guarded():
                if not self._closed.is_set():
                    self._tick()

    def _tick(self) -> None:
        self._send(len(self._calls))
        if self._collector is None:
            return
        if self._saw_failure:  # A tick ago, so every rank has sent what it had.
            self._write_everything(self._collector)
        else:
            self._collector.write(self._reports, everything=False)
            self._saw_failure = bool(self._mailbox and self._mailbox.count("failed"))

    def _write_everything(self, collector: LogCollector) -> None:
        collector.write(self._reports + 1, everything=True)
        if self._mailbox:
            self._mailbox.count("written", 1)

    def _send(self, count: int) -> None:
        if count and self._mailbox and not self.has_sent:
            self.has_sent = True
            self._mailbox.count("sending", 1)
        while count > 0:
            calls = [self._calls.popleft() for _ in range(min(count, _CALLS_IN_A_MESSAGE))]
            count -= len(calls)
            entries = [entry for call in calls for entry in call.entries()]
            logged = Logged(self._rank, self._reports, entries)
            if self._collector:
                self._collector.add(logged, self._reports)
            elif self._mailbox:
                self._mailbox.post(cloudpickle.dumps(logged))

    @contextmanager
    def _guarded(self, *, lock: bool = True) -> Iterator[None]:
        """One thread at a time, and no fault here ends the run."""
        try:
            with self._lock if lock else nullcontext():
                yield
        except Exception as error:
            if process_warnings.is_first(("log", type(error).__name__)):
                logger.warning("`log` could not store its values: %s", describe(error))


def _await(condition: Callable[[], bool], timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _TICK_S / 4)
