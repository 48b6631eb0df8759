"""From a `ScalingConfig`, in any spelling, to the resources that Tune reserves."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import ray.air
from ray.tune import PlacementGroupFactory
from ray.tune.search.sample import Domain

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import warn
from ray_syncval._ray.messages import ScalingConfig


def as_scaling(given: object) -> ScalingConfig:
    """Train V2's ScalingConfig, from itself or from `ray.air`'s."""
    if given is None:
        return ScalingConfig()
    if isinstance(given, ScalingConfig):
        return given
    if not isinstance(given, ray.air.ScalingConfig):
        raise SetupError(f"`scaling_config` must be a ray.train.ScalingConfig, not {given!r}.")
    return _updated(ScalingConfig(), vars(given))


def trial_scaling(base: ScalingConfig, config: Mapping[str, Any]) -> ScalingConfig:
    """The trainer's scaling, with a trial's `scaling_config` in force."""
    given = config.get("scaling_config", {})
    scaling = _updated(base, given) if isinstance(given, Mapping) else as_scaling(given)
    if not isinstance(scaling.num_workers, int):
        raise SetupError(
            f"num_workers={scaling.num_workers} is elastic, but Tune reserves a trial's workers "
            "before it starts. Give one number, or call `trainer.fit()` without a Tuner."
        )
    if getattr(scaling, "topology", None):
        raise SetupError("Tune cannot reserve a TPU slice. Call `trainer.fit()` without a Tuner.")
    return scaling


def _updated(base: ScalingConfig, changes: Mapping[str, Any]) -> ScalingConfig:
    changes = dict(changes)
    known = [field.name for field in dataclasses.fields(base)]
    if unknown := sorted(set(changes) - set(known)):
        raise SetupError(f"`scaling_config` has no setting {unknown[0]!r}. It has {known}.")
    if any(
        isinstance(v, Domain) or (isinstance(v, dict) and "grid_search" in v)
        for v in changes.values()
    ):
        raise SetupError(
            "Tune does not look for a search space inside this ScalingConfig. Put a dict in "
            "`param_space`, as in {'scaling_config': {'num_workers': tune.grid_search([1, 2])}}."
        )
    if any((changes.pop("trainer_resources", None) or {}).values()):
        warn("`trainer_resources` is ignored: Ray Train V2 reserves resources for workers only.")
    return dataclasses.replace(base, **changes)


def worker_resources(scaling: ScalingConfig) -> dict[str, float]:
    one = copy.copy(scaling)
    one.num_workers = 1
    return {name: int(n) if n == int(n) else n for name, n in one.total_resources.items()}


def placement_of(scaling: ScalingConfig) -> PlacementGroupFactory:
    """An empty bundle for the trial's own actor, and one for each worker."""
    bundles = [worker_resources(scaling)] * scaling.max_workers
    labels = scaling.label_selector
    selectors = [labels] * len(bundles) if isinstance(labels, dict) else [*(labels or ())]
    options = {"bundle_label_selector": selectors} if selectors else {}
    return PlacementGroupFactory([{}, *bundles], str(scaling.placement_strategy), **options)


def resource_warnings(scaling: ScalingConfig, has_datasets: bool) -> Iterator[str]:
    """What the user should know about these workers on the present cluster."""
    each = worker_resources(scaling)
    if (gpus := each.get("GPU", 0)) > 1:
        yield (
            f"Each worker holds {gpus:g} GPUs, and uses one of them unless the loop places the "
            "model on several. For data-parallel training on all of them, use "
            f"ScalingConfig(num_workers={int(gpus) * scaling.max_workers}, use_gpu=True)."
        )
    cpus, total = scaling.total_resources.get("CPU", 0), ray.cluster_resources().get("CPU", 0)
    if has_datasets and cpus and total and total - cpus < 1:
        yield (
            "The workers can hold every CPU of the cluster. Ray Data's tasks would then never "
            "start, and reading `datasets` would stall unless nodes are added. Ask for fewer "
            "workers, or fewer CPUs a worker."
        )
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = [fits(each, node) for node in nodes]
    seats = {
        "STRICT_PACK": max(room, default=0),
        "STRICT_SPREAD": sum(map(bool, room)),
    }.get(str(scaling.placement_strategy), sum(room))
    if seats < scaling.min_workers:
        have = {name: sum(node.get(name, 0) for node in nodes) for name in each}
        yield (
            f"{scaling.min_workers} workers with {each} each can never fit on this cluster as it "
            f"is: its {len(nodes)} node(s) have {have} in all, and room for {seats}. The run waits "
            "until nodes are added. If none will be, stop it and make the ScalingConfig smaller."
        )


def fits(need: Mapping[str, float], have: Mapping[str, float]) -> int:
    """How many times `need` fits into `have`."""
    counts = [int(have.get(name, 0) / amount + 1e-9) for name, amount in need.items() if amount]
    return min(counts, default=2**31)
