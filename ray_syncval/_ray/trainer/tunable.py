"""A trainer under Tune, which takes any callable of one argument and reads its `__mixins__`."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import posixpath
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import ray
import ray.tune
from ray.data import DataContext
from ray.train import CheckpointConfig, RunConfig

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._ray.labels import label_of
from ray_syncval._ray.messages import TrainerSummary, TrialFacts
from ray_syncval._ray.stack import callers
from ray_syncval._ray.trainer.base import ReducingTrainer
from ray_syncval._ray.trainer.trainable import SyncValTrial
from ray_syncval._ray.trial.params import loop_config
from ray_syncval._ray.v2_types import ScalingConfig

if TYPE_CHECKING:
    from ray.train._internal.storage import StorageContext


class TunableTrainer(ReducingTrainer):
    def __call__(self, config: object, **_: object) -> NoReturn:
        raise SetupError(
            "Pass the trainer itself to Tuner or tune.run, not wrapped in a function or in "
            "tune.with_parameters. Large objects can go in its `train_loop_config`."
        )

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def __mixins__(self) -> tuple[type]:
        _refuse_parameters()
        if "_resources" in vars(self):
            raise SetupError(
                "Set a trial's resources in `scaling_config`, not tune.with_resources."
            )
        if self.validation_config is not None:
            raise SetupError(
                "`validation_config` scores a checkpoint after its report, when Tune has already "
                "ranked the trial. Under a Tuner, use `val_data` and `val_metrics` instead."
            )
        summary = TrainerSummary(
            _InObjectStore((self, DataContext.get_current())),
            self.scaling_config,
            storage.new_marker_name(),
            self._misplaced_settings(),
            bool(self.datasets),
            self._reads_config(),
            self.run_config.worker_runtime_env,
            tuple(
                base.__module__
                for base in type(self).__mro__
                if base.__module__.startswith("ray_syncval.")
            ),
        )
        return (type(self._name, (SyncValTrial,), {"summary": summary}),)

    def _reads_config(self) -> bool:
        validation = self._settings.validation
        return (
            _takes_config(self.train_loop_per_worker)
            or self._settings.data_parallel is not None
            or bool(validation and any(map(callable, validation.sets)))
        )

    def _misplaced_settings(self) -> str | None:
        config = self.run_config
        given = {
            "name": not str(config.name).startswith("ray_train_run-"),
            "storage_path": config.storage_path != RunConfig().storage_path,
            "storage_filesystem": config.storage_filesystem is not None,
            "checkpoint_config": config.checkpoint_config != CheckpointConfig(),
        }
        if not (names := [name for name, is_set in given.items() if is_set]):
            return None
        return (
            f"The trainer's RunConfig sets {', '.join(names)}, which Tune ignores. Under a Tuner, "
            "storage and retention belong in Tuner(run_config=ray.tune.RunConfig(...))."
        )

    def _become_trial(
        self,
        sample: Mapping[str, Any],
        scaling: ScalingConfig,
        facts: TrialFacts,
        where: StorageContext,
        marker: str,
    ) -> None:
        """Take on a trial's config and storage. Each trial has a copy of the trainer to itself."""
        self.train_loop_config = loop_config(self.train_loop_config, sample)
        self.scaling_config = scaling
        self.run_config = dataclasses.replace(
            self.run_config,
            name=where.trial_dir_name,
            storage_path=where.experiment_fs_path,
            storage_filesystem=where.storage_filesystem,
            checkpoint_config=None,
        )
        marker = posixpath.join(where.experiment_fs_path, marker)
        self._settings = dataclasses.replace(
            self._settings,
            trial=facts,
            storage_marker=marker,
            tuned_metrics=label_of(where).get("ranked_by", ()),
        )
        self._refresh_context()

    def _workers_can_stay_warm(self) -> bool:
        # The threads of health probes never end.
        return getattr(self.run_config, "health_config", None) is None


def _refuse_parameters() -> None:
    """`tune.with_parameters` copies our `__mixins__`, so its own function would never be called."""
    for frame in callers():
        if frame.f_code is ray.tune.with_parameters.__code__ and frame.f_locals["kwargs"]:
            raise SetupError(
                f"tune.with_parameters cannot pass {sorted(frame.f_locals['kwargs'])} to a "
                "trainer's loop. Put them in its `train_loop_config`, which goes through the "
                "object store too, and pass the trainer itself to the Tuner."
            )


def _takes_config(loop: Callable[..., object]) -> bool:
    """Ray passes a config only to a function with a required positional argument."""
    return any(
        each.default is each.empty and each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
        for each in inspect.signature(loop).parameters.values()
    )


class _InObjectStore:
    """A value that goes to the object store when it is pickled, and arrives as an ObjectRef."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ([ray.put(self._value)], 0)
