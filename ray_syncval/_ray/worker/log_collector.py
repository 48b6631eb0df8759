"""Rank 0's part in `log`: it takes in every rank's values, and stores the steps."""

import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ray_syncval._exchange.layout import RunLayout
from ray_syncval._exchange.mailbox import Mailbox
from ray_syncval._reduction.rules import Rule
from ray_syncval._reduction.steps import Entry, StepTable
from ray_syncval._results.log_files import LogFiles, Point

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
            files.add(point)
            if files.is_full and can_write:
                try:
                    files.write(table.next_steps())
                except OSError:
                    can_write = False
        files.write(table.next_steps())
