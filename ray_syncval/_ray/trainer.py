"""Turns one of Ray Train V2's trainers into one that reduces its reports and that Tune accepts."""

import dataclasses
import operator
import posixpath
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import ray
from ray.data import DataContext
from ray.train._internal.utils import count_required_parameters
from ray.train.constants import DEFAULT_STORAGE_PATH
from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2.api.config import CheckpointConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._log import logger
from ray_syncval._ray.contract import require_train_v2
from ray_syncval._ray.controller import LoneController, warn_if_mispaired
from ray_syncval._ray.data import NoDatasets, origins, with_exact_splits
from ray_syncval._ray.job import Handover, Job, TrialFacts
from ray_syncval._ray.params import loop_config
from ray_syncval._ray.scaling import resource_warnings
from ray_syncval._ray.session import WrappedLoop
from ray_syncval._ray.trainable import SyncValTrial

__all__ = ["SyncValMixin", "TorchTrainer", "require_train_v2"]


class SyncValMixin(DataParallelTrainer):
    """Goes before the framework's trainer among the bases. Call `_adopt` after its `__init__`."""

    # Ray annotates these with Train V1's classes, and fills them with V2's.
    run_config: Any
    scaling_config: Any

    def _adopt(
        self, job: Job, exact_datasets: Collection[str], val_dataset: str | None = None
    ) -> None:
        exact_datasets = [exact_datasets] if isinstance(exact_datasets, str) else [*exact_datasets]
        exact_datasets += [val_dataset] if val_dataset is not None else []
        if unknown := sorted(set(exact_datasets) - set(self.datasets)):
            raise SyncValError(
                f"The trainer has no dataset {unknown[0]!r}, which `exact_datasets` or `val_data` "
                f"names. Its `datasets` are {sorted(self.datasets)}."
            )
        if getattr(self.run_config.failure_config, "relax_collectives_on_preemption", False):
            raise SyncValError(
                "relax_collectives_on_preemption would report without some ranks, and so give "
                "scores for a part of the data. Leave it off."
            )
        if getattr(self.backend_config.backend_cls, "has_replica_groups", False):
            raise SyncValError(
                "TorchFT replaces workers during a run, but reducing a report needs one fixed "
                "process group. Use TorchConfig, with a FailureConfig for restarts."
            )
        shards = origins(self.data_config, self.datasets, exact_datasets)
        self._job = dataclasses.replace(job, shards=shards)
        if exact := frozenset(name for name, origin in shards.items() if origin.split == "exact"):
            self.data_config = with_exact_splits(self.data_config, exact)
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

    def _get_train_func(self) -> Callable[[], Any]:
        return WrappedLoop(super()._get_train_func(), self._job, self.train_loop_config or {})

    def _create_default_callbacks(self) -> list[Any]:
        # Tune owns a trial's placement group and working directory.
        tunes = (PlacementGroupCleanerCallback, WorkingDirectorySetupCallback)
        return [
            NoDatasets(self.train_run_context, {})
            if isinstance(callback, DatasetsCallback) and not self.datasets
            else callback
            for callback in super()._create_default_callbacks()
            if not (self._job.trial and isinstance(callback, tunes))
        ]

    # A lone run.

    def fit(self) -> Any:
        """Train without Tune. The result's `metrics` are the last report, reduced."""
        storage = self.run_config.storage_context
        marker = posixpath.join(storage.experiment_fs_path, _storage.new_marker_name())
        self._job = dataclasses.replace(self._job, storage_marker=marker)
        _storage.write_marker(storage.storage_filesystem, marker)
        try:
            result = super().fit()
        finally:
            _storage.delete(storage.storage_filesystem, marker)
        if result.metrics_dataframe is not None:  # Train's Result has no place for a config.
            result.metrics_dataframe.attrs["config"] = _Uncopied(self.train_loop_config or {})
        warn_if_mispaired(result)
        return result

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        for warning in resource_warnings(self.scaling_config, bool(self.datasets)):
            logger.warning(warning)
        here = ray.get_runtime_context().get_node_id()
        remote: Any = ray.remote
        actor_class = remote(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
            runtime_env={
                "env_vars": {
                    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
                    **get_env_vars_to_propagate(),
                }
            },
        )(LoneController)
        controller = actor_class.remote(**options)
        if threading.current_thread() is threading.main_thread():
            self._register_sigint_handler(controller)
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())

    # Under Tune, which takes any callable of one argument, and reads its `_name` and `__mixins__`.

    def __call__(self, config: Mapping[str, Any]) -> NoReturn:
        raise SyncValError(
            "Pass the trainer itself to Tuner or tune.run, not wrapped in a function or in "
            "tune.with_parameters. Large objects can go in its `train_loop_config`."
        )

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def __mixins__(self) -> tuple[type]:
        if "_resources" in vars(self):
            raise SyncValError(
                "Set a trial's resources in `scaling_config`, not tune.with_resources."
            )
        if self.validation_config is not None:
            raise SyncValError(
                "`validation_config` scores a checkpoint after its report, when Tune has already "
                "ranked the trial. Under a Tuner, use `val_data` and `val_metrics` instead."
            )
        handover = Handover(
            _Parked((self, DataContext.get_current())),
            self.scaling_config,
            _storage.new_marker_name(),
            self._misplaced_settings(),
            bool(self.datasets),
            count_required_parameters(self.train_loop_per_worker) > 0
            or bool(self._job.validation and callable(self._job.validation.data)),
        )
        return (type(self._name, (SyncValTrial,), {"handover": handover}),)

    def _misplaced_settings(self) -> str | None:
        config = self.run_config
        given = {
            "name": not str(config.name).startswith("ray_train_run-"),
            "storage_path": config.storage_path != DEFAULT_STORAGE_PATH,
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
        scaling: Any,
        facts: TrialFacts,
        storage: Any,
        marker: str,
    ) -> None:
        """Take on a trial's config and storage. Each trial has a copy of the trainer to itself."""
        self.train_loop_config = loop_config(self.train_loop_config, sample)
        self.scaling_config = scaling
        self.run_config = dataclasses.replace(
            self.run_config,
            name=storage.trial_dir_name,
            storage_path=storage.experiment_fs_path,
            storage_filesystem=storage.storage_filesystem,
            checkpoint_config=None,
        )
        marker = posixpath.join(storage.experiment_fs_path, marker)
        self._job = dataclasses.replace(self._job, trial=facts, storage_marker=marker)
        self._refresh_context()

    def _workers_can_stay_warm(self) -> bool:
        # The threads of health probes never end.
        return getattr(self.run_config, "health_config", None) is None


class _Parked:
    """A value that goes to the object store when it is pickled, and arrives as an ObjectRef."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([ray.put(self._value)], 0)


class _Uncopied(dict[str, Any]):
    """pandas deep-copies a frame's `attrs` in every operation, and a config may be large."""

    def __deepcopy__(self, memo: Any) -> "_Uncopied":
        return self
