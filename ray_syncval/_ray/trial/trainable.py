"""A trainer as a Tune trainable. Each step of the trial is one report of its workers."""

from __future__ import annotations

import gc
import posixpath
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray
import ray.air
import ray.data
import ray.train
import ray.tune
from ray import cloudpickle
from ray.data import DataContext
from ray.train import BackendConfig, DataConfig
from ray.train._internal.session import _TrainingResult
from ray.tune.result import RESULT_DUPLICATE, SHOULD_CHECKPOINT
from ray.tune.trainable import FunctionTrainable

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError, describe
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.messages import Reported, TrainerSummary, TrialFacts, label_of
from ray_syncval._ray.scaling import placement_of, trial_scaling
from ray_syncval._ray.trial.controller import TrialController
from ray_syncval._ray.trial.workers import WarmWorkers, start_workers
from ray_syncval._ray.worker.actor import preload
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME

if TYPE_CHECKING:
    from ray.train._internal.storage import StorageContext

# In a trial's directory. Tune passes on nothing of the step in which a trainable ends.
RETURN_VALUE_FILE = "syncval/return_value.pkl"
_TRAINER_OBJECTS = (ray.train.RunConfig, ray.air.RunConfig, BackendConfig, DataConfig)


def loop_config(base: Mapping[str, Any] | None, sample: Mapping[str, Any]) -> dict[str, Any]:
    nested = sample.get("train_loop_config", {})
    if not isinstance(nested, Mapping):
        raise SetupError(f"`train_loop_config` in `param_space` must be a dict, not {nested!r}.")
    flat = {k: v for k, v in sample.items() if k not in ("train_loop_config", "scaling_config")}
    if twice := sorted(flat.keys() & nested.keys()):
        raise SetupError(
            f"{twice[0]!r} is both at the top of `param_space` and in its `train_loop_config`. "
            "Keep one, and give a scheduler's mutations the same nesting."
        )
    for key, value in flat.items():
        has_datasets = (
            key == "datasets"
            and isinstance(value, Mapping)
            and any(isinstance(each, ray.data.Dataset) for each in value.values())
        )
        if has_datasets or isinstance(value, _TRAINER_OBJECTS):
            raise SetupError(
                f"{key!r} cannot be tuned: of the trainer's arguments, `param_space` takes "
                "`train_loop_config` and `scaling_config`. Set it on the trainer. To choose among "
                "datasets, pass them all and tune the name that the loop asks for."
            )
    return merge_configs(merge_configs(base or {}, nested), flat)


def merge_configs(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_configs(merged[key], value) if both else value
    return merged


class TrialActor(FunctionTrainable):
    """Here a worker leaves a report only during `step`, once Tune has decided on it."""

    summary: TrainerSummary

    def setup(self, config: dict[str, Any]) -> None:
        # Tune has this actor put all that it starts, and that those start, into the trial's
        # placement group. The workers fill that, so a loop's or a callback's task would never run.
        type(ray.get_runtime_context().worker).should_capture_child_tasks_in_placement_group = False
        self._warm = WarmWorkers()
        self._run: TrialController | None = None
        self._resume_from: ray.train.Checkpoint | None = None
        self._reported: list[Reported] = []

    def note_reported(self, reported: list[Reported]) -> None:
        """The sweep's monitor calls this before a resumed trial's first step."""
        self._reported = reported

    def step(self) -> dict[str, Any]:
        self._run = self._run or self._start_run()
        report = self._run.next_report()
        if report is None:
            self._store_return_value(getattr(self._run.get_result(), "return_value", None))
            return {RESULT_DUPLICATE: True, SHOULD_CHECKPOINT: False}
        metrics, stored = report
        metrics = {**metrics, CHECKPOINT_DIR_NAME: None}
        metrics.pop(SHOULD_CHECKPOINT, None)
        checkpoint = None
        if stored is not None:
            checkpoint = ray.tune.Checkpoint(stored.path, stored.filesystem)
            metrics[CHECKPOINT_DIR_NAME] = posixpath.relpath(
                stored.path, self._trial_storage.trial_fs_path
            )
            metrics[SHOULD_CHECKPOINT] = True
        self._last_training_result = _TrainingResult(checkpoint, metrics)
        return metrics

    def load_checkpoint(self, checkpoint_result: _TrainingResult) -> None:  # type: ignore[override]
        self._resume_from = checkpoint_result.checkpoint

    def reset(self, *args: Any, **kwargs: Any) -> bool:
        """The last trial ends while the storage and the log files are still its own."""
        try:
            self._end_run()
        except Exception as error:  # Tune would charge it to the next trial.
            Warnings().warn(f"{self.trial_name} did not end cleanly: {describe(error)}")
        gc.collect()  # Its controller holds a copy of the trainer, and Ray Data's actors.
        return super().reset(*args, **kwargs)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._last_result = self._last_training_result = None
        if not label_of(self._storage).get("warm"):
            self._warm.clear()
        return True

    def cleanup(self) -> None:
        self._end_run()
        self._warm.clear()

    @property
    def _trial_storage(self) -> StorageContext:
        assert self._storage is not None
        return self._storage

    def _store_return_value(self, value: object) -> None:
        if value is None:
            return
        where = self._trial_storage
        try:
            path = posixpath.join(where.trial_fs_path, RETURN_VALUE_FILE)
            storage.write(where.storage_filesystem, path, cloudpickle.dumps(value))
        except Exception as error:
            Warnings().warn(f"What the loop returned could not be stored: {describe(error)}")

    def _end_run(self) -> None:
        run, self._run, self._resume_from, self._reported = self._run, None, None, []
        if run is not None:
            run.close()
        self._trial_storage.persist_artifacts(force=True)

    def _start_run(self) -> TrialController:
        scaling = trial_scaling(self.summary.scaling, self.config)
        placement = self.trial_resources
        assert placement is not None
        if placement.bundles != placement_of(scaling).bundles:
            raise SetupError(
                f"This trial was given {placement.bundles}, but its config now asks for "
                f"{placement_of(scaling).bundles}. A scheduler cannot resize a trial: use one "
                "`scaling_config` for the whole population."
            )
        if self._warm.is_empty():  # They import torch while this process does.
            self._warm.keep(start_workers(scaling, self.summary.worker_runtime_env), used=False)
        if not all(map(sys.modules.__contains__, self.summary.modules)):
            preload(self.summary.modules)
        trainer, data_context = ray.get(self.summary.trainer)
        DataContext._set_current(data_context)
        where = self._trial_storage
        facts = TrialFacts(
            self.trial_name,
            self.trial_id,
            where.experiment_dir_name,
            where.trial_working_directory,
            placement,
        )
        trainer._become_trial(self.config, scaling, facts, where, self.summary.marker)
        return TrialController(trainer, self._warm, self._resume_from, self._reported)
