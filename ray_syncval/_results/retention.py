"""Deletes checkpoints in Tune's place, and only those that nothing needs any more.

Tune's own manager deletes inline: the best of all, the one that PBT is about to copy, and ones that
the experiment's snapshot on storage still names, on which a restore then fails.
"""

import posixpath
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.warn import Warnings
from ray_syncval._results import checkpoint_files as files
from ray_syncval._results.record import Record, Records
from ray_syncval._results.selection import Goal

# A trial's evicted checkpoints wait for the next snapshot. At this many, one is forced.
MAX_WAITING = 3
Trial = TypeVar("Trial", bound=Hashable, contravariant=True)


class CheckpointIndex(Protocol[Trial]):
    """The checkpoints that Tune knows, by path, and the snapshot in which it stores that."""

    def directory(self, trial: Trial) -> str: ...

    def paths(self, trial: Trial) -> list[str]:
        """A trial's checkpoints, worst first by the user's CheckpointConfig."""

    def forget(self, trial: Trial, paths: Collection[str]) -> None: ...

    def in_use(self) -> set[str]:
        """Those from which a trial would resume, and those that a scheduler may copy."""

    def take_snapshot(self) -> None: ...

    def snapshot_time(self) -> float | None:
        """When the last snapshot was taken, by `time.monotonic`. None while it is uploading."""

    def snapshot_is_stored(self) -> bool: ...


class CheckpointRetention(Generic[Trial]):
    def __init__(self, index: CheckpointIndex[Trial], fs: FileSystem, limit: int | None) -> None:
        self._index = index
        self._fs = fs
        self._limit = limit
        self._pinned: dict[Hashable, str] = {}
        self._over: set[Trial] = set()  # Trials that may hold more than the limit.
        self._evicted: dict[str, tuple[Trial, float]] = {}
        self._checked_snapshot: float | None = None
        self._warnings = Warnings()

    def pin(self, holder: Hashable, path: str) -> None:
        """Keep a checkpoint whatever the limit, in place of the holder's last one."""
        self._pinned[holder] = path

    def track(self, trial: Trial) -> None:
        """Look at this trial in the next `evict`, as it may have gained a checkpoint."""
        self._over.add(trial)

    def evict(self) -> None:
        """Have Tune forget the checkpoints beyond the limit, unless they are needed."""
        if self._limit is None:
            return
        needed, now = self._needed(), time.monotonic()
        for trial in list(self._over):
            paths = self._index.paths(trial)
            if spare := [path for path in paths[: -self._limit] if path not in needed]:
                self._index.forget(trial, spare)
                self._evicted.update(dict.fromkeys(spare, (trial, now)))
            if len(paths) - len(spare) <= self._limit:
                self._over.discard(trial)
        waiting = Counter(trial for trial, _ in self._evicted.values())
        if max(waiting.values(), default=0) >= MAX_WAITING:
            self._index.take_snapshot()

    def delete_evicted(self) -> None:
        """Delete what was evicted before the snapshot that is now on storage."""
        taken = self._index.snapshot_time() if self._evicted else None
        if taken is None or taken == self._checked_snapshot:
            return
        self._checked_snapshot = taken
        due = [path for path, (_, when) in self._evicted.items() if when < taken]
        if due and self._index.snapshot_is_stored():
            needed = self._needed()  # A loop may have reported one of these paths again.
            for path in due:
                trial, _ = self._evicted.pop(path)
                if path not in needed and path not in self._index.paths(trial):
                    self._delete(path)

    def delete_orphans(self, trials: Iterable[Trial]) -> None:
        """Delete what resting trials uploaded and Tune never took: partial or dropped reports."""
        needed = self._needed() | self._evicted.keys()
        for trial in trials:
            root = self._index.directory(trial)
            # A loop that uploads by itself may have reported a path inside a directory of ours.
            kept = {
                posixpath.relpath(path, root).partition("/")[0]
                for path in needed.union(self._index.paths(trial))
                if path.startswith(f"{root}/")
            }
            try:
                names = storage.names_in(self._fs, root)
            except Exception as error:
                if self._warnings.is_first("listing"):
                    self._warnings.warn(
                        f"Could not look for partial checkpoints in {root}: {error}"
                    )
                continue
            for name in names:
                if files.index_of(name) is not None and name not in kept:
                    self._delete(posixpath.join(root, name))

    def _needed(self) -> set[str]:
        return self._index.in_use().union(self._pinned.values())

    def _delete(self, path: str) -> None:
        if (error := storage.discard(self._fs, path)) and self._warnings.is_first("deleting"):
            self._warnings.warn(
                f"The checkpoint {path} is not needed, but could not be deleted: {error}. "
                "The sweep goes on, and leaves any that it cannot delete on storage."
            )


@dataclass(eq=False)
class BestCheckpoint:
    """Pins a sweep's best checkpoint by one goal, and records it at once, for a killed driver."""

    goal: Goal
    by_callback: bool
    records: Records
    retention: CheckpointRetention[Any]
    warnings: Warnings
    best: Record | None = None

    def resume(self) -> Record | None:
        """Take up the record of a restored sweep."""
        record = self.records.read(self.goal)
        if record and storage.exists(self.records.fs, self.records.path_of(record)):
            self._keep(record, "best", "recorded")
        return self.best

    def offer(self, trial: str, path: str, metrics: dict[str, Any]) -> None:
        goal, best = self.goal, self.best
        relative = posixpath.relpath(path, self.records.experiment)
        is_better = goal.beats(goal.score(metrics), goal.score(best.metrics) if best else None)
        # A loop that uploads by itself may write new weights over the best ones.
        if not (is_better or (best and best.checkpoint == relative)):
            return
        record = Record(goal, trial, relative, dict(metrics), self.by_callback)
        self._keep(record, "best")
        try:
            self.records.write(record)
        except Exception as error:  # The storage's own, or a config that does not pickle.
            cause = getattr(error, "strerror", None) or error
            self.warnings.warn(f"The record of the best report could not be written: {cause}")
        else:  # Until now, the record on storage named the earlier best.
            self._keep(record, "recorded")

    def _keep(self, record: Record, *roles: str) -> None:
        self.best = record
        for role in roles:
            self.retention.pin((self, role), self.records.path_of(record))
