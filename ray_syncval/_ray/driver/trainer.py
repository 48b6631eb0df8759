"""One of Ray Train V2's trainers, made to reduce its reports and to pass for a Tune trainable.

Alone, `fit` runs it under our controller. Tune takes it for a function, whose `__mixins__` bring in
our own trainable, and each trial's actor then makes a copy of the trainer its own.
"""

from __future__ import annotations

import dataclasses
import inspect
import operator
import posixpath
import uuid
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, cast

import ray
import ray.tune
from ray.data import DataContext
from ray.train import CheckpointConfig, RunConfig, WorkerGroupError
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.impl.tuner_internal import TunerInternal

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.console import cause_of, print_late_lines
from ray_syncval._ray.contract import callers, calling, copy_function
from ray_syncval._ray.driver.trainable import SyncValTrial
from ray_syncval._ray.messages import (
    Result,
    ScalingConfig,
    TrainerSummary,
    TrialFacts,
    WorkerSettings,
    label_of,
)
from ray_syncval._ray.scaling import resource_warnings
from ray_syncval._ray.trial.controller import LoneController
from ray_syncval._ray.trial.datasets import LosslessSplits, NoDatasets, origins
from ray_syncval._ray.trial.trainable import loop_config
from ray_syncval._ray.worker.loop import WrappedLoop
from ray_syncval._results.caveats import warn_of_caveats

if TYPE_CHECKING:
    from ray.train._internal.storage import StorageContext
    from ray.train.v2._internal.execution.callback import RayTrainCallback


class SyncValMixin(DataParallelTrainer):
    """Goes before the framework's trainer among the bases. Call `_adopt` after its `__init__`."""

    # Ray annotates these with Train V1's classes, and fills them with V2's.
    run_config: Any
    scaling_config: Any

    def _adopt(self, settings: WorkerSettings, exact_datasets: Collection[str]) -> None:
        exact_datasets = [exact_datasets] if isinstance(exact_datasets, str) else [*exact_datasets]
        if unknown := sorted(set(exact_datasets) - set(self.datasets)):
            raise SetupError(
                f"The trainer has no dataset {unknown[0]!r}, which `exact_datasets` or `val_data` "
                f"names. Its `datasets` are {sorted(self.datasets)}."
            )
        if getattr(self.run_config.failure_config, "relax_collectives_on_preemption", False):
            raise SetupError(
                "relax_collectives_on_preemption would report without some ranks, and so give "
                "scores for a part of the data. Leave it off."
            )
        if getattr(self.backend_config.backend_cls, "has_replica_groups", False):
            raise SetupError(
                "TorchFT replaces workers during a run, but reducing a report needs one fixed "
                "process group. Use TorchConfig, with a FailureConfig for restarts."
            )
        shards = origins(self.data_config, self.datasets, exact_datasets)
        self._settings = dataclasses.replace(settings, shards=shards)
        if any(origin.split in ("equal", "exact") for origin in shards.values()):
            self.data_config = LosslessSplits(self.data_config, shards)
            self._refresh_context()

    def _refresh_context(self) -> None:
        self.train_run_context = dataclasses.replace(
            self.train_run_context,
            run_config=self.run_config,
            train_loop_config=self.train_loop_config,
            scaling_config=self.scaling_config,
            backend_config=self.backend_config,
            dataset_config=self.data_config,
        )

    def _get_train_func(self) -> WrappedLoop:
        return WrappedLoop(super()._get_train_func(), self._settings, self.train_loop_config or {})

    def _create_default_callbacks(self) -> list[RayTrainCallback]:
        # Tune owns a trial's placement group.
        return [
            NoDatasets(self.train_run_context, {})
            if isinstance(callback, DatasetsCallback) and not self.datasets
            else callback
            for callback in super()._create_default_callbacks()
            if not (self._settings.trial and isinstance(callback, PlacementGroupCleanerCallback))
        ]

    # Without Tune.

    def fit(self) -> Result:
        """Train without Tune. The result's `metrics` are those of its checkpoint, reduced."""
        where = self.run_config.storage_context
        marker = posixpath.join(where.experiment_fs_path, storage.new_marker_name())
        self._settings = dataclasses.replace(
            self._settings, storage_marker=marker, run=uuid.uuid4().hex[:8]
        )
        storage.write_marker(where.storage_filesystem, marker)
        try:
            result = cast(Result, super().fit())
        except WorkerGroupError as error:
            # Ray's text ends with a traceback that it may have cut short.
            if error.worker_failures:
                error.args = (f"{str(error).rstrip()}\n\n{cause_of(error.worker_failures)}",)
            print_late_lines()
            raise
        finally:
            storage.discard(where.storage_filesystem, marker)
        if result.metrics_dataframe is not None:  # Train's Result has no place for a config.
            result.metrics_dataframe.attrs["config"] = _Uncopied(self.train_loop_config or {})
        warn_of_caveats([(where.storage_filesystem, where.experiment_fs_path)], self._settings.run)
        return result

    def _initialize_and_run_controller(self, **options: object) -> Result:
        for warning in resource_warnings(self.scaling_config, bool(self.datasets)):
            Warnings().warn(warning)
        rays = DataParallelTrainer._initialize_and_run_controller
        return cast(Result, copy_function(rays, TrainController=LoneController)(self, **options))

    # As Tune's trainable.

    def __bool__(self) -> bool:
        """A Tuner asks this before it makes its directory, the last moment to give it settings."""
        caller = next(islice(callers(), 1, None))
        if caller.f_code is TunerInternal.__init__.__code__:
            self._lend_run_config(caller.f_locals["self"].get_run_config())
        return True

    def _own_settings(self) -> dict[str, Any]:
        """What the user has set in the trainer's RunConfig, of the settings that are Tune's."""
        own, found = self.run_config, {}
        if not own.name.startswith("ray_train_run-"):
            found["name"] = own.name
        if own.storage_filesystem or own.storage_path != RunConfig().storage_path:
            found["storage_path"] = own.storage_path
        if (kept := own.checkpoint_config) != CheckpointConfig():
            found["checkpoint_config"] = ray.tune.CheckpointConfig(
                kept.num_to_keep, kept.checkpoint_score_attribute, kept.checkpoint_score_order
            )
        return found

    def _lend_run_config(self, tuners: ray.tune.RunConfig) -> None:
        """Fill in what a Tuner's own copy of its RunConfig leaves at the default."""
        default = ray.tune.RunConfig()
        for name, value in self._own_settings().items():
            if getattr(tuners, name) != getattr(default, name):
                continue
            if name == "storage_path":
                if tuners.storage_filesystem:
                    continue
                tuners.storage_filesystem = self.run_config.storage_filesystem
            setattr(tuners, name, value)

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
        # It copies these, so its own function would never be called.
        if any(frame.f_code is ray.tune.with_parameters.__code__ for frame in callers()):
            raise SetupError(
                "tune.with_parameters cannot pass arguments to a trainer's loop. Put them in its "
                "`train_loop_config`, which goes through the object store too, and pass the "
                "trainer itself to the Tuner."
            )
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
            self._ignored_by_tune_run(),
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

    def _ignored_by_tune_run(self) -> str | None:
        if calling(TunerInternal) or not (names := ", ".join(self._own_settings())):
            return None
        return (
            f"The trainer's RunConfig sets {names}, which tune.run ignores. Pass them to tune.run, "
            "or use a Tuner."
        )

    # In a trial's actor.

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
        parent, name = posixpath.split(where.trial_fs_path)
        self.run_config = dataclasses.replace(
            self.run_config,
            name=name,
            storage_path=parent,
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


class _Uncopied(dict[str, object]):
    """pandas deep-copies a frame's `attrs` in every operation, and a config may be large."""

    def __deepcopy__(self, memo: object) -> _Uncopied:
        return self
