"""`log` in a worker: a thread carries the values to rank 0, which reduces and stores each step."""

import math
import pickle
import sqlite3
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import groupby
from numbers import Integral, Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import LimitError, SetupError, describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import process_warnings, warn
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._distributed.network import Mailbox
from ray_syncval._distributed.rules import Merge, Rule, WeightedBy
from ray_syncval._results.log_files import LogFiles, Point
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.batches import map_tensors, plain, rough_bytes


class Snapshot:
    """Values as they are now, to be read later, without waiting for their device."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._copies: list[torch.cuda.Event] = []
        self._values = {key: self._copy(value) for key, value in values.items()}
        self.keys = self._values.keys()

    def read(self, key: str) -> Any:
        """As Python numbers and lists. This waits for the copies."""
        while self._copies:
            event = self._copies.pop()
            with torch.cuda.device(event.device):  # This thread's would be device 0.
                event.synchronize()
        return plain(self._values[key])

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and all(length == 1 for length in value.shape):
            value = value.reshape(())
        copied = map_tensors(value, self._copy_tensor)
        return plain(value) if copied is value else copied

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            raise SetupError("A DTensor has no value on one rank. Pass its `full_tensor()`.")
        if not tensor.is_cuda:
            return tensor.detach().clone()
        host = tensor.detach().to("cpu", non_blocking=True)
        self._copies.append(torch.cuda.current_stream(tensor.device).record_event())
        return host


class Entry(NamedTuple):
    """One value that a rank has logged."""

    key: str
    value: Any
    weight: Any
    time: float


def loggable(key: str, value: Any) -> Any:
    """`value` in a form that any rank can reduce and store, as a later fault would lose others."""
    if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
        raise SetupError(f"`log` takes dense tensors, and {key!r} is sparse or nested.")
    if value is None or isinstance(value, Tensor | bool):
        return value
    if isinstance(value, list | tuple):
        return [loggable(key, item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # Of a subclass too, such as an enum.
    if isinstance(value, Real):
        try:
            number = float(value)
        except OverflowError:
            raise SetupError(f"`log` takes numbers that fit a float. {key!r} does not.") from None
        return int(value) if isinstance(value, Integral) else number
    # Such as NumPy's and TensorFlow's.
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufU":
        return array
    raise SetupError(
        f"`log` takes numbers, text, tensors and lists of them, but {key!r} holds a "
        f"{type(value).__name__}. Log a number from it, such as a metric's compute(), or its str()."
    )


def rule_for(key: str, rules: Mapping[str, Rule]) -> tuple[str, Rule] | None:
    """A flat key's own rule, or that of the nearest dict around it, with the rule's path."""
    while key and key not in rules:
        key = key.rpartition("/")[0]
    return (key, rules[key]) if key else None


def weight_key(key: str, rule: WeightedBy, keys: Mapping[str, object]) -> str:
    """Where a flat key's weight is: beside it, or in a dict around it."""
    outer = key.split("/")[:-1]
    for depth in range(len(outer), -1, -1):
        if (found := "/".join([*outer[:depth], rule.key])) in keys:
            return found
    raise SetupError(f"{key!r} is weighted by {rule.key!r}, so log both in one call.")


class StepTable:
    """Holds the values since the last report in a temporary database, which spills to disk.

    Until a report, nobody knows whether a rank that lacks a step is late or will never log it. So a
    step that has waited long enough is given out as it is, and again if another value comes.
    """

    def __init__(
        self,
        ranks: int,
        rules: Mapping[str, Rule],
        steps: Mapping[str, int],
        layout: RunLayout | None = None,
    ) -> None:
        self._layout = layout or RunLayout()
        self._ranks = ranks
        self._rules = rules
        self._first = Counter(steps)  # Each key's first step after the last report.
        self._counts: dict[str, Counter[int]] = defaultdict(Counter)
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript("""
            CREATE TABLE logged (key, step, rank, entry, PRIMARY KEY (key, step, rank));
            CREATE TABLE waiting (key, step, since, ranks, PRIMARY KEY (key, step));
        """)

    def add(self, rank: int, entries: Iterable[Entry], now: float) -> None:
        rows = []
        for entry in entries:
            counts = self._counts[entry.key]
            rows.append((entry.key, self._first[entry.key] + counts[rank], pickle.dumps(entry[1:])))
            counts[rank] += 1
        self._db.executemany(f"INSERT INTO logged VALUES (?, ?, {rank:d}, ?)", rows)
        self._db.executemany(
            "INSERT INTO waiting VALUES (?, ?, ?, 1) "
            "ON CONFLICT (key, step) DO UPDATE SET ranks = ranks + 1",
            [(key, step, now) for key, step, _ in rows],
        )

    def take(self, since: float) -> Iterator[Point]:
        """The steps that every rank has logged, and those that have waited since that time."""
        due, values = "(ranks = ? OR since <= ?)", (self._ranks, since)
        found = self._db.execute(
            f"SELECT key, step, entry, rank FROM waiting JOIN logged USING (key, step) WHERE {due} "
            "ORDER BY key, step, rank",
            values,
        )
        for (key, step), rows in groupby(found, itemgetter(0, 1)):
            entries = self._once({row[3]: Entry(key, *pickle.loads(row[2])) for row in rows})
            with _costing(f"a value of {key!r}"):
                yield Point(key, step, self._reduced(entries), entries[0].time)
        self._db.execute(f"DELETE FROM waiting WHERE {due}", values)

    def take_all(self) -> Iterator[Point]:
        """Everything, for a point that all ranks have reached. After it they count alike again."""
        yield from self.take(math.inf)
        self._first = Counter(self.next_steps())
        self._counts.clear()
        self._db.execute("DELETE FROM logged")

    def next_steps(self) -> dict[str, int]:
        """The first step of each key that no rank has logged yet."""
        logged = {key: max(counts.values()) for key, counts in self._counts.items()}
        return dict(self._first + Counter(logged))

    def close(self) -> None:
        self._db.close()

    def _once(self, by_rank: Mapping[int, Entry]) -> list[Entry]:
        """Of ranks that share a batch, only the first to have logged counts towards a sum."""
        entries = list(by_rank.values())
        if (found := rule_for(entries[0].key, self._rules)) is None or found[1] != "sum":
            return entries
        if (layout := self._layout.declared or self._layout.last) is None:
            self._layout.summed_blindly = True
        if not (layout and layout.shared):
            return entries
        by_dp_rank: dict[int, Entry] = {}
        for rank, entry in by_rank.items():
            by_dp_rank.setdefault(layout.dp_rank_of[rank], entry)
        return list(by_dp_rank.values())

    def _reduced(self, entries: list[Entry]) -> Any:
        key = entries[0].key
        rules: dict[str, Rule] = {"weight": "rank0"}
        if found := rule_for(key, self._rules):
            rules["value"] = WeightedBy("weight") if isinstance(found[1], WeightedBy) else found[1]
        try:
            return Merge(rules)([{"value": e.value, "weight": e.weight} for e in entries])["value"]
        except SetupError:
            warn(
                f"The rule in `reduce` does not fit what was logged as {key!r}, so the "
                "lowest rank's value is kept."
            )
            return entries[0].value


_WRITE_EVERY_S = 5.0
# How long a step waits for ranks that may never log it.
_PATIENCE_S = 20.0


class Logged(NamedTuple):
    rank: int
    reports: int  # How many that rank had made.
    entries: list[Entry]


class LogCollector:
    """It touches storage only once something is logged."""

    def __init__(
        self,
        mailbox: Mailbox | None,
        size: int,
        rules: Mapping[str, Rule],
        open_files: Callable[[], LogFiles],
        layout: RunLayout,
    ) -> None:
        self._layout = layout
        self._mailbox = mailbox
        self._size = size
        self._rules = rules
        self._open_files = open_files
        self._open: tuple[LogFiles, StepTable] | None = None
        self._inbox: list[Logged] = []
        self._written = -_WRITE_EVERY_S

    def add(self, logged: Logged, reports: int) -> None:
        """Values from after a report that rank 0 has yet to finish must wait for it."""
        self._inbox.append(logged)
        self._sort_in(reports)

    def write(self, reports: int, *, everything: bool) -> None:
        self._sort_in(reports)
        for data in self._mailbox.collect() if self._mailbox else ():
            self.add(pickle.loads(data), reports)
        now = time.monotonic()
        # A sum needs to know which ranks share a batch.
        held = self._layout.is_awaited and "sum" in self._rules.values()
        if self._open and (everything or (now - self._written >= _WRITE_EVERY_S and not held)):
            self._written, table = now, self._open[1]
            self._store(
                table.take_all() if everything else table.take(now - _PATIENCE_S), *self._open
            )

    def close(self) -> None:
        if self._open:
            self._open[1].close()

    def _sort_in(self, reports: int) -> None:
        if not self._inbox:
            return
        if self._open is None:
            files = self._open_files()
            self._open = files, StepTable(self._size, self._rules, files.next_steps(), self._layout)
        due = [each for each in self._inbox if each.reports <= reports]
        self._inbox = [each for each in self._inbox if each.reports > reports]
        for each in due:
            self._open[1].add(each.rank, each.entries, time.monotonic())

    def _store(self, points: Iterable[Point], files: LogFiles, table: StepTable) -> None:
        if files.is_full:  # The last write failed. Until one works, the values wait on the disk.
            files.write(table.next_steps())
        can_write = True
        for point in points:
            with _costing(f"a value of {point.key!r}"):
                files.add(point)
            if files.is_full and can_write:
                try:
                    files.write(table.next_steps())
                except OSError:
                    can_write = False
        files.write(table.next_steps())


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
        for key in self.values.keys:
            with _costing(f"a value of {key!r}"):
                weight = self.values.read(self.weights[key]) if key in self.weights else None
                yield Entry(key, self.values.read(key), weight, self.time)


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
        if bad := [key for key in flat if key.encode(errors="replace").decode() != key]:
            raise SetupError(f"`log` stores its keys as UTF-8, in which {bad[0]!r} has no form.")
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
                self._mailbox.post(pickle.dumps(logged))

    @contextmanager
    def _guarded(self, *, lock: bool = True) -> Iterator[None]:
        """One thread at a time, and no fault here ends the run."""
        with _costing("its values"), self._lock if lock else nullcontext():
            yield


@contextmanager
def _costing(what: str) -> Iterator[None]:
    """A fault in this block costs `what`, and nothing else."""
    try:
        yield
    except Exception as error:
        if process_warnings.is_first(("log", what, type(error).__name__)):
            warn(f"`log` could not store {what}: {describe(error)}")


def _await(condition: Callable[[], bool], timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _TICK_S / 4)
