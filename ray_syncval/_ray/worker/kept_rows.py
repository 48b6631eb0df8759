"""Pairs the row sums of a loop's passes with its reports, and stores them for `compare`."""

import queue
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyarrow.fs import FileSystem

from ray_syncval._base.errors import describe
from ray_syncval._base.log import warn_once
from ray_syncval._ray.context import current_context
from ray_syncval._results.buckets import RowSums
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import finite, flatten
from ray_syncval._validation.observers import PassObserver
from ray_syncval._validation.row_sums import (
    FIRST_FEW,
    KeptPass,
    PassScore,
    RowSumsObserver,
    gather_scores,
)

# The most passes that wait for a report, and reports that wait for storage.
_MOST_PASSES = 64
_MOST_WAITING = 256
# Of a report's numbers, besides the tuned ones: those stored with sums, and with a reason.
_MOST_SUMS = 2 * FIRST_FEW
_MOST_REASONS = 32
_CLOSE_PATIENCE_S = 10.0
_CHANGED = (
    "the reported value is not the score of a pass since the report before, so the loop changed "
    "it, carried it forward or worked it out itself"
)
_AMBIGUOUS = "several passes gave that very value, and it could be from any of them"
_TOO_MANY = f"only the tuned metric and a report's first {_MOST_SUMS} means over rows are kept"


class KeptRows:
    """One run's, on each rank. Only rank 0 stores anything, and only a lost rank makes it raise."""

    def __init__(self, fs: FileSystem, directory: str, tuned: Collection[str]) -> None:
        self._writer = RowWriter(fs, directory)
        self._tuned = tuned
        self._passes: deque[KeptPass] = deque(maxlen=_MOST_PASSES)
        self._waiting: queue.SimpleQueue[list[StoredScore] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def observers(self) -> list[PassObserver]:
        """For one call of `validate`. Every rank must use them, or none."""
        return [RowSumsObserver(self._tuned, self._keep)]

    def _keep(self, kept: KeptPass) -> None:
        if self._passes:  # Only the newest holds batches, so memory is bounded.
            self._passes[-1].rows.fold()
        self._passes.append(kept)

    def report(self, given: Any, reduced: Mapping[str, Any], checkpoint: str | None) -> None:
        """`given` is what the loop reported, and `checkpoint` the name under which we store one."""
        passes, scores = list(self._passes), []
        self._passes.clear()
        if not passes and self._thread is None:
            return
        flat = flatten(reduced)
        if passes:
            exchange = current_context().exchange("report")
            scores = gather_scores(exchange, passes, set(map(finite, flat.values())))
            if exchange.rank:
                return
        try:
            own = flatten(given) if isinstance(given, Mapping) else {}
            stored = self._paired(own, flat, scores, checkpoint)
            if self._thread is None:
                thread = threading.Thread(target=self._write, name="syncval-rows", daemon=True)
                thread.start()
                self._thread = thread
            if self._waiting.qsize() < _MOST_WAITING:
                self._waiting.put(stored)
            else:
                _warn("the storage is too slow")
        except Exception as error:
            _warn(describe(error))

    def close(self) -> None:
        """Wait a little for what is still being written."""
        if (thread := self._thread) is not None:
            self._waiting.put(None)
            thread.join(_CLOSE_PATIENCE_S)
            if thread.is_alive():
                _warn("the storage is too slow")

    def _paired(
        self,
        given: Mapping[str, Any],
        reduced: Mapping[str, Any],
        scores: Sequence[PassScore],
        checkpoint: str | None,
    ) -> list[StoredScore]:
        by_value: dict[float, list[PassScore]] = {}
        for score in scores:
            by_value.setdefault(score.value, []).append(score)
        stored = []
        with_sums = reasons = 0
        for key, reported in reduced.items():
            if (value := finite(reported)) is None:
                continue
            sums = _sums_of(key, given.get(key), by_value.get(value, []))
            if key not in self._tuned:
                with_sums += isinstance(sums, RowSums)
                if isinstance(sums, RowSums) and with_sums > _MOST_SUMS:
                    sums = _TOO_MANY
                reasons += isinstance(sums, str)
                if isinstance(sums, str) and reasons > _MOST_REASONS:
                    continue
            stored.append(StoredScore(checkpoint, key, value, sums))
        return stored

    def _write(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while not self._waiting.empty():
                taken.append(self._waiting.get())
            try:
                if reports := [report for report in taken if report is not None]:
                    self._writer.write(reports)
            except Exception as error:
                _warn(f"writing them failed with {type(error).__name__}")
            if None in taken:
                return


def _sums_of(key: str, given: Any, equal: Sequence[PassScore]) -> RowSums | str:
    """The sums behind a reported value, from the scores that equal it.

    Two accuracies are often equal by chance. The very object that `validate` returned settles it,
    and failing that the name. An int, such as an epoch, is never a mean.
    """
    if isinstance(given, int):
        equal = [each for each in equal if isinstance(each.value, int)]
    found = (
        [each for each in equal if each.value is given]
        or [each for each in equal if each.name == key]
        or equal
    )
    if not found:
        return _CHANGED
    first = found[0].sums
    return first if all(_same(first, each.sums) for each in found[1:]) else _AMBIGUOUS


def _same(one: RowSums | str, other: RowSums | str) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return isinstance(one, str) and isinstance(other, str)
    return (one.data, one.targets) == (other.data, other.targets) and bool(
        (one.totals == other.totals).all() and (one.weights == other.weights).all()
    )


def _warn(cause: str) -> None:
    warn_once(f"Some rows were not stored for `compare`, as {cause}. No score is affected.")
