"""Tune's lists of its trials' checkpoints, as the retention needs them."""

from __future__ import annotations

import copy
import posixpath
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.tune
from pyarrow.fs import FileSystem
from ray.exceptions import RayError
from ray.train import Checkpoint
from ray.train._internal.session import _FutureTrainingResult, _TrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from ray_syncval._base import storage
from ray_syncval._ray.driver.snapshots import is_uploading
from ray_syncval._results import checkpoint_files as files
from ray_syncval._results.selection import count_nans

if TYPE_CHECKING:
    from ray.train._internal.checkpoint_manager import _CheckpointManager

# Tune keeps them worst first, and the retention relies on that. But `Result.get_best_checkpoint` is
# a bare min or max over the list, in which a leading NaN wins. So whatever a user may read, the
# snapshot and the final results, has the NaNs last. An entry's place in Tune's order. It is stored
# with the entry, so a restore finds it.
_PLACE = "syncval_place"
_NANS = "syncval_nans"


def put_nans_last(entries: list[_TrainingResult], tuned: Collection[str]) -> bool:
    """Returns whether any entry has moved. A NaN in a tuned metric counts before all others."""
    put_back(entries)
    ordered = sorted(entries, key=lambda entry: _nans(entry, tuned))
    if ordered == entries:
        return False
    for place, entry in enumerate(entries):
        setattr(entry, _PLACE, place)
    entries[:] = ordered
    return True


def _nans(entry: _TrainingResult, tuned: Collection[str]) -> tuple[int, int]:
    if not hasattr(entry, _NANS):  # Counted once, since every snapshot asks.
        setattr(entry, _NANS, (count_nans(entry.metrics, tuned), count_nans(entry.metrics)))
    counts: tuple[int, int] = getattr(entry, _NANS)
    return counts


def put_back(entries: list[_TrainingResult]) -> None:
    """Undo `put_nans_last`."""
    if entries and hasattr(entries[0], _PLACE):
        last = len(entries)
        entries.sort(key=lambda entry: vars(entry).pop(_PLACE, last))


def _manager(trial: Trial) -> _CheckpointManager:
    manager = trial.run_metadata.checkpoint_manager
    assert manager is not None
    return manager


def checkpoints_of(trial: Trial) -> list[_TrainingResult]:
    return _manager(trial)._checkpoint_results


def last_saved(trial: Trial) -> _TrainingResult | None:
    """The checkpoint that Tune last took from this trial itself, with its report."""
    latest = _manager(trial).latest_checkpoint_result
    return latest if latest in checkpoints_of(trial) else None


class TuneCheckpointIndex:
    def __init__(self, controller: TuneController, fs: FileSystem) -> None:
        self._controller = controller
        self._fs = fs
        self._latest: dict[Trial, str | None] = {}
        self._snapshot_time: float | None = None
        self.limit: int | None = controller._trial_checkpoint_config.num_to_keep

    def take_over(self, trial: Trial) -> None:
        """Stop Tune from deleting this trial's checkpoints, or hiding those beyond the limit."""
        self._controller._checkpoint_manager._sync_every_n_trial_checkpoints = None
        put_back(checkpoints_of(trial))
        manager = _manager(trial)
        if manager._checkpoint_config.num_to_keep is not None:
            manager._checkpoint_config = copy.copy(manager._checkpoint_config)
            manager._checkpoint_config.num_to_keep = None

    def drop_duplicates(self, trial: Trial) -> None:
        """Keep one entry for the newest path. PBT has Tune save a leader's report twice."""
        if (latest := last_saved(trial)) is not None:
            entries, path = checkpoints_of(trial), _path(latest)
            entries[:] = [entry for entry in entries if entry is latest or _path(entry) != path]

    def adopt(self, trial: Trial, path: str, metrics: dict[str, Any]) -> None:
        """Tell Tune of a checkpoint that is newer than the snapshot from which it was restored."""
        self.take_over(trial)
        manager, entries = _manager(trial), checkpoints_of(trial)
        if path not in self.paths(trial):
            entries.insert(0, _TrainingResult(ray.tune.Checkpoint(path, self._fs), metrics))
            if manager.checkpoint_config.checkpoint_score_attribute is not None:
                entries.sort(key=manager._get_checkpoint_score)
            self._changed(trial)
        # A trainable that is not ours numbers its checkpoints, and must not write over this one.
        assert trial.storage is not None
        used = map(files.rays_index_of, storage.names_in(self._fs, self.directory(trial)))
        trial.storage.current_checkpoint_index = max(
            [trial.storage.current_checkpoint_index, *(i for i in used if i is not None)]
        )

    def directory(self, trial: Trial) -> str:
        return str(trial.path)

    def paths(self, trial: Trial) -> list[str]:
        return [_path(entry) for entry in checkpoints_of(trial)]

    def forget(self, trial: Trial, paths: Collection[str]) -> None:
        entries = checkpoints_of(trial)
        entries[:] = [entry for entry in entries if _path(entry) not in paths]
        self._changed(trial)

    def in_use(self) -> set[str]:
        paths = []
        for trial in self._controller.get_trials():
            paths.append(path := trial.checkpoint.path if trial.checkpoint else None)
            if self._latest.get(trial) != path:  # PBT changes it without telling the snapshot.
                self._latest[trial] = path
                self._changed(trial)
        # PBT itself, or a scheduler of the user's that keeps its trials' states in the same way.
        for trial, state in getattr(self._controller.scheduler_alg, "_trial_state", {}).items():
            if not trial.is_finished():
                paths.append(_offered_path(getattr(state, "last_checkpoint", None)))
        return {path for path in paths if path}

    def take_snapshot(self) -> None:
        self._controller.checkpoint(force=True, wait=True)

    def note_snapshot(self) -> None:
        """Call once Tune has written a snapshot, and before it uploads that."""
        self._snapshot_time = time.monotonic()

    def snapshot_time(self) -> float | None:
        return None if is_uploading(self._controller._checkpoint_manager) else self._snapshot_time

    def snapshot_is_stored(self) -> bool:
        """Tune only logs a failed upload, so look."""
        controller = self._controller
        stored = posixpath.join(controller.experiment_path, controller.experiment_state_file_name)
        try:
            local = Path(controller.experiment_state_path).read_bytes()
            return storage.read(self._fs, stored) == local
        except Exception:  # Nothing is deleted then.
            return False

    def _changed(self, trial: Trial) -> None:
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)


def _path(entry: _TrainingResult) -> str:
    assert entry.checkpoint is not None
    return str(entry.checkpoint.path)


def _offered_path(offered: Checkpoint | _FutureTrainingResult | None) -> str | None:
    """The path of the checkpoint that a PBT leader offers, which may still be on its way."""
    if isinstance(offered, _FutureTrainingResult):
        try:
            offered = ray.get(offered.future, timeout=10).checkpoint
        except RayError:
            return None
    return offered.path if offered else None
