"""What was scored since the last report."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pyarrow.fs import FileSystem, LocalFileSystem
from ray.train import Checkpoint

from ray_syncval._base.errors import describe
from ray_syncval._base.warn import Caveat, process_warnings, warn_once
from ray_syncval._checkpoints.scored import Fingerprint, fingerprint, mismatch
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.reads import Read, split_faults
from ray_syncval._results.caveats import CaveatFile
from ray_syncval._results.intervals import RowSums
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import finite, flatten
from ray_syncval._validation.loop import PassObserver
from ray_syncval._validation.row_sums import (
    FIRST_FEW,
    KeptPass,
    PassScore,
    RowSumsObserver,
    gather_scores,
)


class AfterPass:
    def __init__(self, note: Callable[[dict[str, Any]], None]) -> None:
        self._note = note

    def start(self, *args: object) -> None:
        pass

    def batch(self, *args: object) -> None:
        pass

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        self._note(scores)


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


# A loop may validate many times between two reports. Only the last ones are remembered.
_PASSES = 64


class Doubts(NamedTuple):
    """What one rank brings to a report."""

    given: list[Caveat]  # Those that it has logged since the last report.
    frameworks: list[Caveat]
    reads: list[Read]


class _Pass(NamedTuple):
    scores: set[str]
    weights: Fingerprint | None


class ScoreChecks:
    """Rank 0's."""

    def __init__(self, file: CaveatFile, dataset_rows: Mapping[str, int]) -> None:
        self._file = file
        self._dataset_rows = dataset_rows
        self._lasting: dict[Caveat, None] = {}
        # Doubts about the loop's own validation. A loader may yet turn out to be for training.
        self._own: list[Caveat] = []
        # For each reported number, whether it has always come from `validate`.
        self._exact: dict[str, bool] = {}
        self._passes: list[_Pass] = []
        self._has_checked_weights = False

    def note_pass(self, model: Any, scores: Mapping[str, Any]) -> None:
        weights = None if self._has_checked_weights else fingerprint(model)
        self._passes.append(_Pass(set(_numbers(scores).values()), weights))
        del self._passes[:-_PASSES]

    def report(
        self, metrics: Mapping[str, Any], doubts: Sequence[Doubts], checkpoint: Checkpoint | None
    ) -> None:
        numbers, passes, self._passes = _numbers(metrics), self._passes, []
        for key, value in numbers.items():
            is_exact = any(value in each.scores for each in passes)
            self._exact[key] = is_exact and self._exact.get(key, True)
        reported = [each for each in passes if not each.scores.isdisjoint(numbers.values())]
        if checkpoint and reported and not self._has_checked_weights:
            self._check_weights(reported, checkpoint)
        self._lasting.update((caveat, None) for each in doubts for caveat in each.given)
        self._own = [*dict.fromkeys(caveat for each in doubts for caveat in each.frameworks)]
        self._own += split_faults([each.reads for each in doubts], self._dataset_rows)
        self.store()

    def add_once(self, caveat: Caveat) -> None:
        if all(each.name != caveat.name for each in self._lasting):
            self._lasting[caveat] = None

    def store(self) -> None:
        self._lasting.update(dict.fromkeys(process_warnings.take_caveats()))
        exact = tuple(key for key, is_exact in self._exact.items() if is_exact)
        caveats = [*(each._replace(spares=exact) for each in self._own), *self._lasting]
        self._file.store([each for each in caveats if each.name not in process_warnings.ignored])

    def _check_weights(self, passes: Sequence[_Pass], checkpoint: Checkpoint) -> None:
        """If several models were scored for this report, one of them in the checkpoint will do."""
        self._has_checked_weights = True
        if isinstance(checkpoint.filesystem, LocalFileSystem):
            found = [each.weights and mismatch(each.weights, checkpoint.path) for each in passes]
            if all(found):
                self.add_once(Caveat("unscored-checkpoint", str(found[-1])))


def _numbers(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The floats, as text so that NaN equals NaN. A count may equal a score by chance."""
    return {key: value.hex() for key, value in flatten(metrics).items() if isinstance(value, float)}
