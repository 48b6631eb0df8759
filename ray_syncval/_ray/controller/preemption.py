"""Watches for preempted nodes without an actor of its own."""

from typing import TYPE_CHECKING

from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.preemption import PreemptionWatcher


class PreemptionThread(WorkerGroupCallback):
    """Runs Ray's preemption watcher as a thread here, which saves a process start."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._watcher: PreemptionWatcher | None = None

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        from ray.train.v2._internal.execution.preemption import PreemptionWatcher

        self._stop()
        workers = worker_group.get_workers()
        ranks: dict[str, list[int]] = {}
        for rank, worker in enumerate(workers):
            ranks.setdefault(worker.metadata.node_id, []).append(rank)
        actors = {rank: worker.actor for rank, worker in enumerate(workers)}
        self._watcher = PreemptionWatcher(ranks, self._interval, actors)

    def before_worker_group_shutdown(self, worker_group: WorkerGroup) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._watcher is not None:
            self._watcher._stop_event.set()
