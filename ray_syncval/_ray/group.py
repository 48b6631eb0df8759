"""Ray Train's worker group, without the extra process that Ray starts for its barriers."""

import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

import ray
from ray.train.v2._internal.execution.worker_group import worker_group as ray_module
from ray.train.v2._internal.execution.worker_group.state import WorkerGroupState, _shutdown_workers
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

from ray_syncval._exchange.exchange import Exchange
from ray_syncval._limits import default_limits
from ray_syncval._ray.worker import SyncValWorker


class _Broadcast:
    def remote(self, *, data: Any, caller_method_name: str, **_: Any) -> Any:
        if caller_method_name != "ray.train.report":  # That has had its exchange.
            data = Exchange(caller_method_name, default_limits()).from_root(lambda: data)
        return ray.put(data)


class _Barriers:
    """Takes the place of Ray's synchronization actor, as class and as handle.

    That actor costs a process start in every trial, and waits for ever for an absent rank.
    """

    broadcast_from_rank_zero = _Broadcast()

    def options(self, **_: Any) -> "_Barriers":
        return self

    def remote(self, **_: Any) -> "_Barriers":
        return self

    def __bool__(self) -> bool:  # So that Ray finds no actor to kill after a failed start.
        return False


@dataclasses.dataclass(frozen=True)
class _State(WorkerGroupState):
    dismiss: Callable[[list[Any]], None]

    def shutdown(self) -> None:
        self.dismiss(self.workers)
        self.placement_group_handle.shutdown()


class Workers(WorkerGroup):
    _worker_cls = SyncValWorker

    def _start_impl(self, worker_group_state_builder: Any) -> None:
        # This process is a trial's or a controller's own actor, so nobody else sees the swap.
        with mock.patch.object(ray_module, "SynchronizationActor", _Barriers()):
            super()._start_impl(worker_group_state_builder)
        self._worker_group_state = _State(**vars(self._worker_group_state), dismiss=self._dismiss)

    def _dismiss(self, workers: list[Any]) -> None:
        _shutdown_workers(workers)
