"""Splits of Ray Datasets that lose no rows."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ray.actor import ActorHandle
from ray.data import DataIterator, Dataset
from ray.train import DataConfig
from ray.train.v2._internal.callbacks import DatasetsCallback

from ray_syncval._data.share import Origin


def known_rows(datasets: Mapping[str, object]) -> dict[str, int]:
    """Only for those whose count Ray knows without reading them."""
    found = {}
    for name, dataset in datasets.items():
        with suppress(Exception):  # The figure only sharpens a warning.
            if isinstance(dataset, Dataset) and (rows := dataset._meta_count()) is not None:
                found[name] = rows
    return found


class _Splits(DataConfig):
    """Goes in front of the user's DataConfig class, and leaves all other datasets to it."""

    exact: frozenset[str] = frozenset()

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[ActorHandle[Any]] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        others = {name: each for name, each in datasets.items() if name not in self.exact}
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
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


def with_exact_splits(config: DataConfig, exact: frozenset[str]) -> DataConfig:
    """A copy of `config` that splits the datasets named in `exact` without loss."""
    result = copy.copy(config)
    bases = (_Splits,) if type(config) is DataConfig else (_Splits, type(config))
    result.__class__ = type(type(config).__name__, bases, {"exact": exact})
    vars(result).update({**vars(DataConfig()), **vars(config)})  # A subclass may skip __init__.
    return result


class NoDatasets(DatasetsCallback):
    """Passes on the DataContext, without the actor that Ray starts even for no datasets."""

    def before_init_train_context(self, workers: object) -> dict[str, Any]:
        return {}
