"""Tune's lists of its trials' checkpoints, as the retention and the user need them."""

from __future__ import annotations

import copy
import posixpath
import time
from collections.abc import Collection
from numbers import Real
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
from ray.tune.result import AUTO_RESULT_KEYS, SHOULD_CHECKPOINT

from ray_syncval._base import storage
from ray_syncval._ray.driver.snapshots import is_uploading
from ray_syncval._ray.messages import LAST_REPORT, Reported
from ray_syncval._results import checkpoint_files as files
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, Goal, count_nans, finite, flatten

if TYPE_CHECKING:
    from ray.train._internal.checkpoint_manager import _CheckpointManager

# What a result holds beside the loop's own report.
ADDED_KEYS = {*AUTO_RESULT_KEYS, SHOULD_CHECKPOINT, "done", "experiment_tag", "trial_id"}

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
    latest = _manager(trial)._latest_checkpoint_result
    return latest if latest in checkpoints_of(trial) else None


def _loops_own(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if key not in ADDED_KEYS}


def best_by_last_score(trials: list[Trial], goal: Goal) -> tuple[float, Trial] | None:
    """What `get_best_result` picks."""
    ends = (trial.metric_analysis.get(goal.metric, {}).get("last") for trial in trials)
    return goal.best(zip(map(finite, ends), trials, strict=True))


class TuneCheckpointIndex:
    def __init__(self, controller: TuneController, fs: FileSystem, experiment: str) -> None:
        self._controller = controller
        self._fs = fs
        self._experiment = experiment
        self._latest: dict[Trial, str | None] = {}
        self._snapshot_time: float | None = None
        # Tune forces a snapshot after every `num_to_keep` checkpoints. The retention needs fewer.
        snapshots = controller._checkpoint_manager
        self.limit: int | None = snapshots._sync_every_n_trial_checkpoints
        snapshots._sync_every_n_trial_checkpoints = None

    def take_over(self, trial: Trial) -> None:
        """Stop Tune from deleting this trial's checkpoints, or hiding those beyond the limit."""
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

    def dropped_checkpoint(self, trial: Trial) -> str | None:
        """That of the trial's last report, if it is on storage and Tune does not list it."""
        path = _reported_path(trial)
        is_dropped = path and path.startswith(f"{trial.path}/") and path not in self.paths(trial)
        return path if path and is_dropped and storage.exists(self._fs, path) else None

    def adopt(self, trial: Trial, path: str, metrics: dict[str, Any]) -> None:
        """Tell Tune of a checkpoint that it dropped, or that is newer than a restored snapshot."""
        self.take_over(trial)
        if path not in self.paths(trial):
            manager = _manager(trial)
            resumes_from = manager._latest_checkpoint_result
            trial.on_checkpoint(_TrainingResult(ray.tune.Checkpoint(path, self._fs), metrics))
            manager._latest_checkpoint_result = resumes_from
            self._changed(trial)
        # A trainable that is not ours numbers its checkpoints, and must not write over this one.
        assert trial.storage is not None
        used = map(files.rays_index_of, storage.names_in(self._fs, self.directory(trial)))
        trial.storage.current_checkpoint_index = max(
            [trial.storage.current_checkpoint_index, *(i for i in used if i is not None)]
        )

    def pair_result_with_checkpoint(self, trial: Trial) -> None:
        """Make the trial's `Result` one report, with its own config and checkpoint.

        Ray builds it from the last report and the latest checkpoint. But that report may have had
        no checkpoint, and after PBT's last exploit either may be another trial's. Nothing tells
        which weights an unsaved report is of, so it is set apart, under `LAST_REPORT`.
        """
        manager, last = _manager(trial), trial.run_metadata.last_result
        latest, own = manager._latest_checkpoint_result, checkpoints_of(trial)
        if CHECKPOINT_DIR_NAME not in last or not (latest or own):
            return
        is_cloned = latest is not None and latest not in own
        entry = next((each for each in own if _path(each) == _reported_path(trial)), None)
        if entry is None:
            if latest and is_cloned and not own:  # Its only weights are its donor's.
                own = [self._as_listed(latest)]
            entry = latest if latest and latest in own else max(own, key=_when_saved)
            paired = trial.run_metadata.last_result = {**entry.metrics, "done": last.get("done")}
            if not last[CHECKPOINT_DIR_NAME]:
                paired[LAST_REPORT] = _loops_own(last)
            # `get_best_result` picks by these, and must give the best of the results that it has.
            for name, value in flatten(entry.metrics).items():
                if name in trial.metric_analysis and isinstance(value, Real):
                    trial.metric_analysis[name]["last"] = value
        manager._latest_checkpoint_result = entry
        if is_cloned:
            trial.set_config(trial.last_result.get("config", trial.config))
        self._changed(trial)

    def reported_by(self, trial: Trial) -> list[Reported]:
        """In order, and last the one that it resumes from, which may be a donor's."""
        entries = sorted(checkpoints_of(trial), key=_when_saved)
        if latest := _manager(trial)._latest_checkpoint_result:
            entries = [each for each in entries if _path(each) != _path(latest)]
            entries.append(last_saved(trial) or self._as_listed(latest))
        return [(each.checkpoint, _loops_own(each.metrics)) for each in entries if each.checkpoint]

    def _as_listed(self, cloned: _TrainingResult) -> _TrainingResult:
        """The donor's own entry. PBT gives a clone the donor's last report, saved or not."""
        everyones = (e for t in self._controller.get_trials() for e in checkpoints_of(t))
        return next((each for each in everyones if _path(each) == _path(cloned)), cloned)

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
                paths.append(offered_path(getattr(state, "last_checkpoint", None)))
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
        local = Path(self._controller.experiment_state_path)
        stored = posixpath.join(self._experiment, local.name)
        try:
            return storage.read(self._fs, stored) == local.read_bytes()
        except Exception:  # Nothing is deleted then.
            return False

    def _changed(self, trial: Trial) -> None:
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)


def _path(entry: _TrainingResult) -> str:
    assert entry.checkpoint is not None
    return str(entry.checkpoint.path)


def _when_saved(entry: _TrainingResult) -> tuple[float, float]:
    return entry.metrics.get("timestamp", 0), entry.metrics.get("training_iteration", 0)


def _reported_path(trial: Trial) -> str | None:
    """That of the checkpoint in the trial's last report. A PBT clone starts with its donor's."""
    last = trial.run_metadata.last_result
    if not (name := last.get(CHECKPOINT_DIR_NAME)) or last.get("trial_id") != trial.trial_id:
        return None
    return posixpath.normpath(posixpath.join(str(trial.path), name))


def offered_path(offered: Checkpoint | _FutureTrainingResult | None) -> str | None:
    """The path of the checkpoint that a PBT leader offers, which may still be on its way."""
    if isinstance(offered, _FutureTrainingResult):
        try:
            offered = ray.get(offered.future, timeout=10).checkpoint
        except RayError:
            return None
    return offered.path if offered else None
