"""Makes `ray.air.session`, `ray.tune.report` and `ray.tune.get_context` true in a worker."""

import os
from contextlib import AbstractContextManager
from typing import Any

import ray.train
from ray.train import Checkpoint
from ray.train._internal import session
from ray.train.v2._internal.execution.context import get_train_context
from ray.tune import PlacementGroupFactory

from ray_syncval._base.libraries import replaced
from ray_syncval._ray.messages import TrialFacts


class _Session:
    """What those functions read from Train V1's session, answered by Train V2."""

    def __init__(self, trial: TrialFacts | None) -> None:
        context, run = ray.train.get_context(), get_train_context().train_run_context
        self.world_rank = context.get_world_rank()
        self.world_size = context.get_world_size()
        self.local_rank = context.get_local_rank()
        self.local_world_size = context.get_local_world_size()
        self.node_rank = context.get_node_rank()
        self.storage = context.get_storage()
        self.run_id = run.run_id
        self.metadata: dict[str, Any] = {}
        self.accelerator = None
        run_name = context.get_experiment_name()
        self.experiment_name = trial.experiment if trial else run_name
        self.trial_name = trial.name if trial else run_name
        self.trial_id = trial.id if trial else self.run_id
        self.trial_dir = trial.directory if trial else os.getcwd()
        self._trial = trial
        self._scaling = run.scaling_config

    @property
    def trial_resources(self) -> PlacementGroupFactory:
        return self._trial.resources if self._trial else self._scaling.as_placement_group_factory()

    @property
    def loaded_checkpoint(self) -> object:
        return ray.train.get_checkpoint()

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None = None) -> None:
        ray.train.report(metrics, checkpoint=checkpoint)

    def get_dataset_shard(self, dataset_name: str | None = None) -> object:
        return ray.train.get_dataset_shard(dataset_name)


def legacy_session(trial: TrialFacts | None) -> AbstractContextManager[None]:
    return replaced(session, _session=_Session(trial))
