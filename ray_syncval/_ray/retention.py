"""Deletes checkpoints in Tune's place, and only those that nothing needs any more.

Tune's own manager deletes inline: the best of all, the one that PBT is about to copy, and ones that
the experiment's snapshot on storage still names, on which a restore then fails.
"""

import copy
import posixpath
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train._internal.session import _FutureTrainingResult, _TrainingResult
from ray.tune.experiment import Trial

from ray_syncval import _checkpoint_files as files
from ray_syncval import _storage
from ray_syncval._log import logger
from ray_syncval._ray.snapshots import is_uploading
from ray_syncval._selection import count_nans

# A trial's evicted checkpoints wait for the next snapshot. At this many, one is forced.
MAX_WAITING = 3


def books(trial: Trial) -> Any:
    return trial.run_metadata.checkpoint_manager


class Keeper:
    def __init__(self, controller: Any) -> None:
        self._controller = controller
        self._limit = controller._trial_checkpoint_config.num_to_keep
        self.pinned: dict[Hashable, str] = {}  # Paths that callbacks want kept.
        self._over: set[Trial] = set()  # Trials that hold more than the limit.
        self._latest: dict[Trial, str | None] = {}
        self._evicted: dict[str, tuple[Trial, float]] = {}
        self._checked_snapshot: float | None = None

    @property
    def _fs(self) -> Any:
        return self._controller._storage.storage_filesystem

    def take_over(self, trial: Trial) -> None:
        """Stop Tune from deleting this trial's checkpoints, or hiding those beyond the limit."""
        self._controller._checkpoint_manager._sync_every_n_trial_checkpoints = None
        manager = books(trial)
        if manager._checkpoint_config.num_to_keep is not None:
            manager._checkpoint_config = copy.copy(manager._checkpoint_config)
            manager._checkpoint_config.num_to_keep = None
        self._over.add(trial)

    def saved(self, trial: Trial) -> None:
        """Keep one entry for the newest path. PBT has Tune save a leader's report twice."""
        manager = books(trial)
        latest = manager.latest_checkpoint_result
        if latest is not None and latest in manager._checkpoint_results:
            manager._checkpoint_results = [
                entry
                for entry in manager._checkpoint_results
                if entry is latest or entry.checkpoint.path != latest.checkpoint.path
            ]

    def adopt(self, trial: Trial, checkpoint: Any, metrics: dict[str, Any]) -> None:
        """Tell Tune of a checkpoint that is newer than the snapshot from which it was restored."""
        self.take_over(trial)
        manager = books(trial)
        entries = manager._checkpoint_results
        if all(entry.checkpoint.path != checkpoint.path for entry in entries):
            entries.insert(0, _TrainingResult(checkpoint, metrics))
            if manager.checkpoint_config.checkpoint_score_attribute is not None:
                entries.sort(key=manager._get_checkpoint_score)
            self._changed(trial)

    def evict(self) -> None:
        """Take checkpoints beyond the limit off Tune's books, unless they are needed."""
        if self._limit is None:
            return
        needed, now = self._needed(), time.monotonic()
        for trial in list(self._over):
            manager = books(trial)
            entries = manager._checkpoint_results  # Worst first, by the user's CheckpointConfig.
            spare = [e for e in entries[: -self._limit] if e.checkpoint.path not in needed]
            if spare:
                manager._checkpoint_results = [entry for entry in entries if entry not in spare]
                self._evicted.update({entry.checkpoint.path: (trial, now) for entry in spare})
                self._changed(trial)
            if len(manager._checkpoint_results) <= self._limit:
                self._over.discard(trial)
        waiting = Counter(trial for trial, _ in self._evicted.values())
        if max(waiting.values(), default=0) >= MAX_WAITING:
            self._controller.checkpoint(force=True, wait=True)

    def delete_evicted(self) -> None:
        """Delete what was evicted before the snapshot that is now on storage."""
        controller = self._controller
        taken = controller._checkpoint_manager._last_sync_time
        if not self._evicted or taken == self._checked_snapshot:
            return
        if is_uploading(controller._checkpoint_manager):
            return
        self._checked_snapshot = taken
        due = [path for path, (_, when) in self._evicted.items() if when < taken]
        if due and self._snapshot_is_stored():
            needed = self._needed()  # A loop may have reported one of these paths again.
            for path in due:
                trial, _ = self._evicted.pop(path)
                if path not in needed and path not in self._known(trial):
                    self._delete(path)

    def sweep(self, trials: Iterable[Trial]) -> None:
        """Delete what resting trials uploaded and Tune never took: partial or dropped reports."""
        needed = self._needed() | self._evicted.keys()
        for trial in trials:
            root = str(trial.path)
            # A loop that uploads by itself may have reported a path inside a directory of ours.
            kept = {
                posixpath.relpath(path, root).partition("/")[0]
                for path in needed | self._known(trial)
                if path.startswith(f"{root}/")
            }
            try:
                names = _storage.names_in(self._fs, root)
            except OSError as error:
                logger.warning("Could not look for partial checkpoints in %s: %s", root, error)
                continue
            for name in names:
                if files.index_of(name) is not None and name not in kept:
                    self._delete(posixpath.join(root, name))

    def _known(self, trial: Trial) -> set[str]:
        return {entry.checkpoint.path for entry in books(trial)._checkpoint_results}

    def _needed(self) -> set[str]:
        needed = set(self.pinned.values())
        for trial in self._controller.get_trials():
            path = trial.checkpoint.path if trial.checkpoint else None
            if path:
                needed.add(path)
            if self._latest.get(trial) != path:  # PBT changes it without telling the snapshot.
                self._latest[trial] = path
                self._changed(trial)
        for trial, state in getattr(self._controller.scheduler_alg, "_trial_state", {}).items():
            offered = getattr(state, "last_checkpoint", None)
            if offered is not None and not trial.is_finished() and (path := _path_of(offered)):
                needed.add(path)
        return needed

    def _changed(self, trial: Trial) -> None:
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)

    def _snapshot_is_stored(self) -> bool:
        """Tune only logs a failed upload, so look."""
        controller = self._controller
        stored = posixpath.join(controller.experiment_path, controller.experiment_state_file_name)
        try:
            return (
                _storage.read(self._fs, stored)
                == Path(controller.experiment_state_path).read_bytes()
            )
        except OSError:
            return False

    def _delete(self, path: str) -> None:
        try:
            _storage.delete(self._fs, path)
        except OSError as error:
            logger.warning(
                "The checkpoint %s is not needed, but could not be deleted: %s", path, error
            )


def put_nans_last(trial: Trial) -> None:
    """Ray's `Result.get_best_checkpoint` is a bare min or max, in which a leading NaN wins."""
    books(trial)._checkpoint_results.sort(key=lambda entry: count_nans(entry.metrics))


def _path_of(offered: Any) -> str | None:
    """The path of the checkpoint that a PBT leader offers, which may still be on its way."""
    if isinstance(offered, _FutureTrainingResult):
        try:
            offered = ray.get(offered.future, timeout=10).checkpoint
        except RayError:
            return None
    return offered.path if offered else None
