"""The record of what was scored since the last report, against which the next is judged.

It tells which rows are behind each reported score, for `compare`, whether the checkpoint has the
weights that were scored, and which scores a warning does not concern.
"""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pyarrow.fs import FileSystem, LocalFileSystem
from ray.train import Checkpoint

from ray_syncval._base.errors import describe
from ray_syncval._base.warn import Caveat, process_warnings, warn
from ray_syncval._checkpoints.scored import Fingerprint, fingerprint, mismatch
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._ray.context import current_context
from ray_syncval._results.caveats import CaveatFile
from ray_syncval._results.intervals import RowSums
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import finite, flatten
from ray_syncval._validation.jackknife import drop_oldest
from ray_syncval._validation.loop import PassObserver
from ray_syncval._validation.row_sums import KeptPass, PassScore, RowSumsObserver, gather_scores

# The most passes that wait for a report, and reports that wait for storage.
_MOST_PASSES = 64
_MOST_WAITING = 256
_MOST_NUMBERS = 32  # Of one report, besides the tuned ones.
_CLOSE_PATIENCE_S = 10.0
_CHANGED = (
    "the reported value is not the score of a pass since the report before, so the loop changed "
    "it, carried it forward or worked it out itself"
)
_AMBIGUOUS = "several passes gave that very value, and it could be from any of them"
_UNSCORED = "unscored-checkpoint"
# The doubt about the loop's own validation, which says nothing of a score from a pass.
_INEXACT = "inexact-validation"


class _Pass(NamedTuple):
    scores: set[str] | None  # None if the loop or a framework has worked them out.
    weights: Fingerprint | None


class _AtFinish(NamedTuple):
    """An observer of a pass that wants only its scores."""

    note: Callable[[dict[str, Any]], None]

    def start(self, *args: object) -> None:
        pass

    def batch(self, *args: object) -> None:
        pass

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        self.note(scores)


class Scored:
    """One run's, on each rank. Only rank 0 stores anything, and only a lost rank makes it raise."""

    def __init__(
        self, fs: FileSystem, directory: str, tuned: Collection[str], run: str = "trial"
    ) -> None:
        self._rank = current_context().exchange("report").rank
        self._tuned = tuned
        self._passes: deque[_Pass] = deque(maxlen=_MOST_PASSES)
        self._rows: deque[KeptPass] = deque(maxlen=_MOST_PASSES)
        self._writer = RowWriter(fs, directory)
        self._waiting: queue.SimpleQueue[list[StoredScore] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._checking: threading.Thread | None = None
        self._caveat_file = CaveatFile(fs, directory, run)
        self._caveats: dict[Caveat, None] = {}
        # For each reported number, whether it has always come from a pass.
        self._exact: dict[str, bool] = {}

    def observers(self, model: Any, *, keep_rows: bool = True, **how: Any) -> list[PassObserver]:
        """For one call of `validate`. Every rank must use them, or none."""
        rows = [RowSumsObserver(self._tuned, self._keep, **how)] if keep_rows else []
        return [_AtFinish(partial(self.note, model)), *rows]

    def note(self, model: Any, scores: Mapping[str, Any] | None = None) -> None:
        """Call while `model` has the weights that were scored."""
        if self._rank == 0:
            checks = not (self._has(_UNSCORED) or _UNSCORED in process_warnings.ignored)
            values = None if scores is None else set(_numbers(scores).values())
            self._passes.append(_Pass(values, fingerprint(model) if checks else None))

    def _keep(self, kept: KeptPass) -> None:
        if self._rows:  # Only the newest holds batches, so memory is bounded.
            self._rows[-1].rows.fold()
        self._rows.append(kept)
        drop_oldest(own for each in reversed(self._rows) for own in each.rows.inputs.values())

    def report(
        self,
        given: Any,
        reduced: Mapping[str, Any],
        name: str | None = None,
        checkpoint: Checkpoint | None = None,
        caveats: Iterable[Caveat] = (),
    ) -> None:
        """`given` is what the loop reported, and `name` that under which we store `checkpoint`.

        `caveats` are those that any rank has given since the last report.
        """
        flat, scores = flatten(reduced), []
        if kept := list(self._rows):
            self._rows.clear()
            exchange = current_context().exchange("report")
            scores = gather_scores(exchange, kept, set(map(finite, flat.values())))
        if self._rank:
            return
        numbers, passes = _numbers(reduced), list(self._passes)
        self._passes.clear()
        for key, value in numbers.items():
            is_exact = any(value in (each.scores or ()) for each in passes)
            self._exact[key] = is_exact and self._exact.get(key, True)
        reported = [p for p in passes if p.scores is None or p.scores & {*numbers.values()}]
        self._store_caveats(caveats)
        if reported and checkpoint and isinstance(checkpoint.filesystem, LocalFileSystem):
            check = partial(self._check_weights, reported, checkpoint.path)
            self._checking = threading.Thread(target=check, name="syncval-weights", daemon=True)
            self._checking.start()
        if kept or self._thread is not None:  # Last, as the writer competes for the interpreter.
            try:
                self._store(self._paired(given, flat, scores, name))
            except Exception as error:
                _warn(describe(error))

    def await_check(self) -> None:
        """A checkpoint's weights are read beside its upload. Call before its files may go."""
        if self._checking is not None:
            self._checking.join()

    def add_once(self, caveat: Caveat) -> None:
        """Store a caveat for the end of the run, unless it has one of that name."""
        if not self._has(caveat.name):
            self._caveats[caveat] = None

    def close(self) -> None:
        """Store the last caveats, and wait a little for the rows that are still being written."""
        self.await_check()
        if self._rank == 0:
            self._store_caveats(())
        if (thread := self._thread) is not None:
            self._waiting.put(None)
            thread.join(_CLOSE_PATIENCE_S)
            if thread.is_alive():
                _warn("the storage is too slow")

    def _has(self, name: str) -> bool:
        return any(each.name == name for each in self._caveats)

    def _check_weights(self, passes: Sequence[_Pass], directory: str) -> None:
        """If several models were scored for this report, one of them in the checkpoint will do."""
        found = [each.weights and mismatch(each.weights, directory) for each in passes]
        if all(found):
            self.add_once(Caveat(_UNSCORED, str(found[-1])))
            self._store_caveats(())

    def _store_caveats(self, given: Iterable[Caveat]) -> None:
        self._caveats.update(dict.fromkeys([*given, *process_warnings.take_caveats()]))
        exact = tuple(key for key, is_exact in self._exact.items() if is_exact)
        self._caveat_file.store(
            [
                each._replace(spares=exact) if each.name == _INEXACT else each
                for each in self._caveats
                if each.name not in process_warnings.ignored
            ]
        )

    def _store(self, report: list[StoredScore]) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._write, name="syncval-rows", daemon=True)
            thread.start()
            self._thread = thread
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(report)
        else:
            _warn("the storage is too slow")

    def _paired(
        self,
        given: Any,
        reduced: Mapping[str, Any],
        scores: list[PassScore],
        checkpoint: str | None,
    ) -> list[StoredScore]:
        given = flatten(given) if isinstance(given, Mapping) else {}
        by_value: dict[float, list[PassScore]] = defaultdict(list)
        for score in scores:
            by_value[score.value].append(score)
        stored = [
            StoredScore(checkpoint, key, value, _sums_of(key, given.get(key), by_value[value]))
            for key, reported in reduced.items()
            if (value := finite(reported)) is not None
        ]
        stored.sort(key=lambda each: (each.metric not in self._tuned, isinstance(each.sums, str)))
        return stored[: len(self._tuned) + _MOST_NUMBERS]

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
    warn(f"Some rows were not stored for `compare`, as {cause}. No score is affected.")


def _numbers(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The floats, as text so that NaN equals NaN. A count may equal a score by chance."""
    return {key: value.hex() for key, value in flatten(metrics).items() if isinstance(value, float)}
