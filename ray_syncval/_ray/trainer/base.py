"""Turns one of Ray Train V2's trainers into one whose workers reduce their reports."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ray.train.v2._internal.callbacks import DatasetsCallback, WorkingDirectorySetupCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.controller.datasets import NoDatasets, origins, with_exact_splits
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.loop import WrappedLoop

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.callback import RayTrainCallback


class ReducingTrainer(DataParallelTrainer):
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

    def _get_train_func(self) -> WrappedLoop:
        return WrappedLoop(super()._get_train_func(), self._settings, self.train_loop_config or {})

    def _create_default_callbacks(self) -> list["RayTrainCallback"]:
        # Tune owns a trial's placement group and working directory.
        tunes = (PlacementGroupCleanerCallback, WorkingDirectorySetupCallback)
        return [
            NoDatasets(self.train_run_context, {})
            if isinstance(callback, DatasetsCallback) and not self.datasets
            else callback
            for callback in super()._create_default_callbacks()
            if not (self._settings.trial and isinstance(callback, tunes))
        ]
