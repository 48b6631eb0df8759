"""Ray Train's worker group, without the extra process that Ray starts for its barriers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from ray.train.v2._internal.execution.worker_group import worker_group as ray_module
from ray.train.v2._internal.execution.worker_group.state import WorkerGroupState, _shutdown_workers
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

from ray_syncval._base.patching import replaced
from ray_syncval._ray.worker.actor import SyncValWorker
from ray_syncval._ray.worker.barriers import Barriers

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group.state import WorkerGroupStateBuilder
    from ray.train.v2._internal.execution.worker_group.worker import Worker


@dataclasses.dataclass(frozen=True)
class _State(WorkerGroupState):
    dismiss: Callable[[list[Worker]], None]

    def shutdown(self) -> None:
        self.dismiss(self.workers)
        self.placement_group_handle.shutdown()


class Workers(WorkerGroup):
    _worker_cls = SyncValWorker

    def _start_impl(self, worker_group_state_builder: WorkerGroupStateBuilder) -> None:
        # This process is a trial's or a controller's own actor, so nobody else sees the swap.
        with replaced(ray_module, SynchronizationActor=Barriers()):
            super()._start_impl(worker_group_state_builder)
        self._worker_group_state = _State(**vars(self._worker_group_state), dismiss=self._dismiss)

    def _dismiss(self, workers: list[Worker]) -> None:
        _shutdown_workers(workers)
