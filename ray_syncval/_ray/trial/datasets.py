"""Splits of Ray Datasets that lose no rows."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.data import DataIterator, Dataset
from ray.train import DataConfig
from ray.train.v2._internal.callbacks import DatasetsCallback

from ray_syncval._data.share import Origin
from ray_syncval._ray.context import DATASET_MARK


class LosslessSplits(DataConfig):
    """Stands in front of the user's DataConfig, which still splits what the loop trains on.

    A shard gets a reference to its dataset, so that a read for validation can have all the rows.
    """

    def __init__(self, config: DataConfig, shards: Mapping[str, Origin]) -> None:
        super().__init__()
        vars(self).update(vars(config))  # Ray reads its settings here.
        self._config = copy.copy(config)
        vars(self._config).update({**vars(DataConfig()), **vars(config)})  # It may skip __init__.
        self._shards = shards

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[ActorHandle[Any]] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        splits = {name: self._shards[name].split for name in datasets}
        usual = {name: each for name, each in datasets.items() if splits[name] != "exact"}
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
        if usual:
            arguments = world_size, worker_handles, worker_node_ids
            shards = self._config.configure(usual, *arguments, **kwargs)
        for name in (name for name in datasets if splits[name] in ("equal", "exact")):
            whole = self._with_options(name, datasets[name])
            reference = ray.put(whole)
            if splits[name] == "exact":
                hints = worker_node_ids if self._enable_shard_locality else None
                parts = whole.streaming_split(world_size, equal=False, locality_hints=hints)
                for shard, part in zip(shards, parts, strict=True):
                    shard[name] = part
            for shard in shards:
                setattr(shard[name], DATASET_MARK, reference)
        return shards

    def _with_options(self, name: str, dataset: Dataset) -> Any:
        """Ray's own code applies the execution options, if it is asked not to split."""
        unsplit = copy.copy(self._config)
        unsplit._datasets_to_split = []
        whole: Any = DataConfig.configure(unsplit, {name: dataset}, 1, None, None)[0][name]
        return whole._base_dataset


def origins(
    config: DataConfig, names: Collection[str], exact: Collection[str]
) -> dict[str, Origin]:
    """How each dataset will reach the workers under the user's `config`."""
    to_split = vars(config).get("_datasets_to_split", "all")  # A subclass may skip __init__.
    custom = type(config).configure is not DataConfig.configure

    def origin(name: str) -> Origin:
        if to_split != "all" and name not in to_split:
            return Origin(name, "unknown" if custom else "whole")
        if name in exact:
            return Origin(name, "exact")
        return Origin(name, "unknown" if custom else "equal")

    return {name: origin(name) for name in names}


class NoDatasets(DatasetsCallback):
    """Passes on the DataContext, without the actor that Ray starts even for no datasets."""

    def before_init_train_context(self, workers: object) -> dict[str, Any]:
        return {}
