"""Checks a trainer's trials before Tune starts them, and decides where and when they start."""

from __future__ import annotations

import math
import re
import time
import uuid
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import ray
from ray._private.state import state
from ray.tune import PlacementGroupFactory
from ray.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler, TrialScheduler

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.messages import ScalingConfig, TrainerSummary
from ray_syncval._ray.scaling import placement_of, resource_warnings

if TYPE_CHECKING:
    from ray.air import AcquiredResources, ResourceRequest
    from ray.air.execution import ResourceManager
    from ray.tune.execution.tune_controller import TuneController
    from ray.tune.experiment import Trial
    from ray.util.placement_group import PlacementGroup


class Admission:
    def __init__(self, scheduler: TrialScheduler, warnings: Warnings) -> None:
        self._resizes = (
            isinstance(scheduler, ResourceChangingScheduler)
            and scheduler._resources_allocation_function is not None
        )
        self._pbt = scheduler if isinstance(scheduler, PopulationBasedTraining) else None
        self._warnings = warnings
        self._placements: list[PlacementGroupFactory] = []

    def check_new(self, scaling: ScalingConfig, summary: TrainerSummary) -> None:
        if self._resizes:
            raise SetupError(
                "ResourceChangingScheduler cannot resize a trial of this trainer, whose resources "
                "come from `scaling_config`. Pass its `base_scheduler` to the Tuner instead. To "
                "compare sizes, put `scaling_config` in `param_space`."
            )
        if summary.misplaced:
            self._warnings.warn(summary.misplaced)
        if (placement := placement_of(scaling)) not in self._placements:
            self._placements.append(placement)
            for warning in resource_warnings(scaling, summary.has_datasets):
                self._warnings.warn(warning)
        if (pbt := self._pbt) is None:
            return
        if "scaling_config" in pbt._hyperparam_mutations or len(self._placements) > 1:
            raise SetupError(
                "PBT copies a config to another trial without resizing that trial, so it "
                "cannot search over `scaling_config`. Use one for the whole population."
            )


class Handover:
    """Has Tune pass a trial's actor on to the next trial, which saves it the imports.

    That actor runs no training loop. Its workers are new unless the user has set `reuse_actors`.
    """

    def __init__(self, controller: TuneController, *, is_asked_for: bool) -> None:
        self._controller, self._is_asked_for = controller, is_asked_for
        controller._reuse_actors = True

    @staticmethod
    def suits(scheduler: TrialScheduler, trial: Trial, trainables: int) -> bool:
        return not (
            trainables != 1  # Tune would mix up their actors.
            or any(trial.log_to_file or ())  # Log handlers would keep the first trial's files.
            or isinstance(scheduler, ResourceChangingScheduler)  # It refuses reused actors.
        )

    def end_unwanted(self, rested: Collection[Trial]) -> None:
        """After each of Tune's steps. An idle actor holds GPUs, so it waits one step for a trial.

        It does not wait if its trial was stopped between two reports, and so may keep it busy or
        hang. Nor does it while a node is being drained, as that may be one of its own.
        """
        if rested:
            is_busy = any(t.is_finished() and not t.last_result.get("done") for t in rested)
            is_unwanted = is_busy or bool(state.get_draining_nodes())
        else:
            is_unwanted = not self._is_asked_for
        if is_unwanted:
            self._controller._cleanup_cached_actors(force_all=True)


# Nothing tells a driver whether its cluster can grow. So trials are held back by the size that it
# has now, and an autoscaler, if there is one, is shown what they are waiting for. The most waiting
# trials for which an autoscaler is asked at a time.
_MOST_ASKED_FOR = 8
_LOOK_EVERY_S = 0.5
# Ray lists the CPUs of each placed group as a resource of the cluster.
_GROUP_CPUS = re.compile(r"CPU_group_([0-9a-f]+)")


class SpareCpu:
    """Stands before Tune's resource manager, and passes on the requests that leave a CPU free."""

    def __init__(self, manager: ResourceManager, warnings: Warnings) -> None:
        self._manager = manager
        self._warnings = warnings
        self._waiting: list[ResourceRequest] = []
        self._passed: list[ResourceRequest] = []
        # Each asks for a waiting trial and one CPU more, so it is pending while that trial waits.
        self._demand: list[PlacementGroup] = []
        self._own: set[str] = set()  # Ray still lists a group for a moment after its removal.
        self._looked = -math.inf

    def __getattr__(self, name: str) -> object:
        return getattr(self._manager, name)

    def request_resources(self, resource_request: ResourceRequest) -> None:
        self._waiting.append(resource_request)
        self._looked = -math.inf

    def cancel_resource_request(self, resource_request: ResourceRequest) -> None:
        if resource_request in self._waiting:
            self._waiting.remove(resource_request)
        else:
            self._manager.cancel_resource_request(resource_request)
            self._forget(resource_request)
        self._withdraw_demand()

    def acquire_resources(self, resource_request: ResourceRequest) -> AcquiredResources | None:
        acquired: Any = self._manager.acquire_resources(resource_request)
        if acquired is not None:
            self._own.add(acquired.placement_group.id.hex())
        return acquired  # type: ignore[no-any-return]

    def free_resources(self, acquired_resource: AcquiredResources) -> None:
        self._withdraw_demand()
        self._manager.free_resources(acquired_resource)
        self._forget(acquired_resource.resource_request)

    def pass_on(self) -> None:
        """Call this often: trials end, and nodes join."""
        if not self._waiting or time.monotonic() < self._looked + _LOOK_EVERY_S:
            return
        self._looked = time.monotonic()
        cluster = ray.cluster_resources()
        most, others = cluster.get("CPU", 0) - 1, self._held_by_others(cluster)
        room = most - others - sum(map(_cpus, self._passed))
        for request in list(self._waiting):
            need = _cpus(request)
            # A trial that leaves no CPU even when it is alone has had its warning.
            if not need or need <= room + 1e-6 or (need > most and not self._passed):
                self._withdraw_demand()
                self._waiting.remove(request)
                self._manager.request_resources(request)
                self._passed.append(request)
                room -= need
        if self._waiting and not self._passed:
            self._warnings.warn(
                f"Other placement groups hold {others:g} CPUs, so a trial would leave none for Ray "
                "Data to read `datasets`. The sweep waits until they end or nodes are added."
            )
        # A group of Tune's that is not yet placed is demand itself, and must be served first.
        if not self._demand and not self._manager.get_resource_futures():
            self._demand = [_demand_for(each) for each in self._waiting[:_MOST_ASKED_FOR]]
            self._own.update(group.id.hex() for group in self._demand)

    def _forget(self, request: ResourceRequest) -> None:
        if request in self._passed:  # Another trainable of the sweep may have asked before.
            self._passed.remove(request)

    def _held_by_others(self, cluster: Mapping[str, float]) -> float:
        matches = filter(None, map(_GROUP_CPUS.fullmatch, cluster))
        return sum(cluster[match[0]] for match in matches if match[1] not in self._own)

    def _withdraw_demand(self) -> None:
        while self._demand:
            ray.util.remove_placement_group(self._demand.pop())
        self._looked = -math.inf


def _cpus(request: ResourceRequest) -> float:
    return request.required_resources.get("CPU", 0)


def _demand_for(request: ResourceRequest) -> PlacementGroup:
    name = f"syncval_waiting_trial_{uuid.uuid4().hex}"
    group: PlacementGroup = ray.util.placement_group([*request.bundles, {"CPU": 1}], name=name)
    return group
