"""Ray Datasets: splits that lose no rows, and tasks that find a CPU in a full cluster."""

import copy
import warnings
from collections.abc import Collection
from typing import Any

import ray
from ray.train import DataConfig
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_syncval._ray.inputs import Origin
from ray_syncval._ray.scaling import fits


class _Splits(DataConfig):
    """Goes in front of the user's DataConfig class, and leaves all other datasets to it."""

    exact: frozenset[str] = frozenset()
    task_group: Any = None  # The placement group in which the datasets' tasks must run.

    def configure(
        self,
        datasets: dict[str, Any],
        world_size: int,
        worker_handles: Any,
        worker_node_ids: Any,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        if self.task_group is not None:
            datasets = {name: _confined(each, self.task_group) for name, each in datasets.items()}
        others = {name: each for name, each in datasets.items() if name not in self.exact}
        shards: list[dict[str, Any]] = [{} for _ in range(world_size)]
        if others:
            shards = super().configure(
                others, world_size, worker_handles, worker_node_ids, **kwargs
            )
        for name in datasets.keys() - others.keys():
            # Ray's own code applies the execution options, if it is asked not to split.
            unsplit = copy.copy(self)
            unsplit._datasets_to_split = []
            whole: Any = DataConfig.configure(unsplit, {name: datasets[name]}, 1, None, None)[0][
                name
            ]
            hints = worker_node_ids if self._enable_shard_locality else None
            parts = whole._base_dataset.streaming_split(
                world_size, equal=False, locality_hints=hints
            )
            for shard, part in zip(shards, parts, strict=True):
                shard[name] = part
        return shards


def _confined(dataset: Any, group: Any) -> Any:
    dataset = dataset.copy(dataset)
    strategy = PlacementGroupSchedulingStrategy(group)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        dataset.context.scheduling_strategy = strategy
        dataset.context.scheduling_strategy_large_args = strategy
    return dataset


def origins(
    config: DataConfig, names: Collection[str], exact: Collection[str]
) -> dict[str, Origin]:
    """How each dataset will reach the workers under the user's `config`."""
    to_split = getattr(config, "_datasets_to_split", "all")
    custom = type(config).configure is not DataConfig.configure

    def origin(name: str) -> Origin:
        if to_split != "all" and name not in to_split:
            return Origin(name, "unknown" if custom else "whole")
        if name in exact:
            return Origin(name, "exact")
        return Origin(name, "unknown" if custom else "equal")

    return {name: origin(name) for name in names}


def with_splits(config: DataConfig, **settings: Any) -> DataConfig:
    """A copy of `config` with some of the settings of `_Splits`."""
    result = copy.copy(config)
    if not isinstance(result, _Splits):
        bases = (_Splits,) if type(config) is DataConfig else (_Splits, type(config))
        result.__class__ = type(type(config).__name__, bases, {})
        vars(result).update({**vars(DataConfig()), **vars(config)})  # A subclass may skip __init__.
    vars(result).update(settings)
    return result


def data_would_starve(placement: Any) -> bool:
    """Whether trials of this shape can take every CPU, so that Ray Data's tasks get none."""
    need, cluster = placement.required_resources, ray.cluster_resources()
    cpus = need.get("CPU", 0)
    return bool(cpus >= 1 and cluster.get("CPU", 0) - fits(need, cluster) * cpus < 1)


class NoDatasets(DatasetsCallback):
    """Passes on the DataContext, without the actor that Ray starts even for no datasets."""

    def before_init_train_context(self, workers: Any) -> dict[str, Any]:
        return {}
