"""Ray Train's worker group. In a trial it runs in Tune's placement group, and may stay warm."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.train.v2._internal.execution.worker_group import state as ray_state
from ray.train.v2._internal.execution.worker_group import worker_group as ray_module
from ray.train.v2._internal.execution.worker_group.placement_group_handle import (
    DefaultPlacementGroupHandle,
)
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.messages import ScalingConfig
from ray_syncval._ray.scaling import worker_resources
from ray_syncval._ray.worker.actor import FAILING_S, SIDE_THREAD, SyncValWorker

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus
    from ray.train.v2._internal.execution.worker_group.state import WorkerGroupStateBuilder
    from ray.train.v2._internal.execution.worker_group.worker import Worker


class _Broadcast:
    def remote(
        self, *, data: object, caller_method_name: str, **_: object
    ) -> ray.ObjectRef[object]:
        from ray_syncval._ray.context import current_context

        # As bytes, since the exchange would detach tensors and move them to the CPU.
        exchange = current_context().exchange(caller_method_name)
        return ray.put(cloudpickle.loads(exchange.from_root(lambda: cloudpickle.dumps(data))))


class Barriers:
    """Takes the place of Ray's synchronization actor, as class and as handle.

    That actor costs a process start in every trial, and waits for ever for an absent rank.
    """

    broadcast_from_rank_zero = _Broadcast()

    def options(self, **_: object) -> Barriers:
        return self

    def remote(self, **_: object) -> Barriers:
        return self


class Workers(WorkerGroup):
    _worker_cls = SyncValWorker

    def _start_impl(self, worker_group_state_builder: WorkerGroupStateBuilder) -> None:
        self._reports: Counter[int] = Counter()  # How many each rank has delivered.
        self._polls: list[Any] = []
        self._status: WorkerGroupPollStatus | None = None
        # This process is a trial's or a controller's own actor, so nobody else sees the swap.
        with replaced(ray_module, SynchronizationActor=Barriers()):
            ray_state._shutdown_sync_actor = lambda sync_actor: None
            super()._start_impl(worker_group_state_builder)

    async def await_news(self, patience: float) -> None:
        """Send the polls that `take_news` reads. Each also lets a rank go on from its report."""
        workers, last = self.get_workers(), self._status
        ranks = range(len(workers))
        running = [rank for rank in ranks if last is None or last.worker_statuses[rank].running]
        decided = min(self._reports[rank] for rank in ranks)
        fewest = min((self._reports[rank] for rank in running), default=0)
        self._polls = []
        for rank, worker in enumerate(workers):
            if (ongoing := self._world_rank_to_ongoing_poll.get(rank)) is not None:
                self._polls.append(ongoing.task)
            else:  # A rank that is ahead must not hold up the report that the others owe.
                call: Any = worker.actor.await_status.options(concurrency_group=SIDE_THREAD)
                self._polls.append(call.remote(decided, patience * (self._reports[rank] == fewest)))
        # For all of them also after a failure, since the first may only be an echo of another.
        answers = (asyncio.wrap_future(poll.future()) for poll in self._polls)
        everyone = asyncio.gather(*answers, return_exceptions=True)
        await asyncio.wait([everyone], timeout=patience + FAILING_S)

    def take_news(self) -> WorkerGroupPollStatus:
        self._status = status = self.poll_status(timeout=0)
        statuses = status.worker_statuses.items()
        self._reports.update(rank for rank, each in statuses if each.training_report)
        return status

    def _get_poll_tasks(self) -> list[Any]:
        return self._polls


# How long a stopped loop may spend in its `finally` blocks, and a worker on freeing memory.
UNWIND_S = 30.0


class WarmWorkers:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._used = False

    def is_empty(self) -> bool:
        return not self._workers

    def keep(self, workers: list[Worker], *, used: bool = True) -> None:
        self._workers, self._used = workers, used

    def take(self) -> list[Worker]:
        """The workers, cleared of the last trial, or none if any of them is unfit."""
        if self._used:
            try:
                ray.get([w.actor.release.remote() for w in self._workers], timeout=UNWIND_S)
            except RayError:
                self.clear()
        workers, self._workers = self._workers, []
        return workers

    def clear(self) -> None:
        for worker in self._workers:
            ray.kill(worker.actor)
        self._workers = []


class _Borrowed(DefaultPlacementGroupHandle):
    def shutdown(self) -> None:
        """Tune removes the group, when the trial's actor ends."""


class TrialWorkers(Workers):
    warm: WarmWorkers
    stay_warm: bool
    _unwound = False

    def _create_placement_group(self, *args: object, **kwargs: object) -> _Borrowed:
        group = ray.util.get_current_placement_group()
        assert group is not None
        return _Borrowed(group)

    def _create_workers(self, *args: Any, **kwargs: Any) -> list[Worker]:
        # Tune reuses an actor only for a trial of the same shape.
        return self.warm.take() or super()._create_workers(*args, **kwargs)

    def stop_loops(self) -> None:
        """Unwind the loops, which wait at a report, unless a failure came with it."""
        if self._status is None or self._status.errors:
            return
        stops = [worker.actor.stop_loop.remote(UNWIND_S) for worker in self.get_workers()]
        try:
            ends: set[str] = set(ray.get(stops, timeout=2 * UNWIND_S))
        except RayError:
            return
        self._unwound = ends == {"unwound"}
        if "unfit" in ends:
            Warnings().warn(
                f"Tune stopped this trial, but its loop failed or did not end within {UNWIND_S:g} "
                "s, so its workers are killed. Does it have a bare `except:` around `report`, or a "
                "slow `finally`?"
            )

    def shutdown(self) -> None:
        status = self._status
        self._unwound |= bool(status and status.finished and not status.errors)
        stays = self._unwound and self.stay_warm
        with replaced(ray_state, _shutdown_workers=self.warm.keep) if stays else nullcontext():
            super().shutdown()


def start_workers(scaling: ScalingConfig, runtime_env: object) -> list[Worker]:
    """Have Ray start a trial's workers before there is a controller, or none if that fails."""
    run_config = SimpleNamespace(storage_context=None, worker_runtime_env=runtime_env)
    context: Any = SimpleNamespace(run_config=run_config, backend_config=None)
    group: Any = ray.util.get_current_placement_group()
    starter = Workers(context, context)
    try:
        workers = starter._create_workers(scaling.max_workers, group, worker_resources(scaling))
    except Exception:  # The controller tries again, by the user's FailureConfig.
        return []
    for worker in workers:
        worker.actor.preload.remote()
    return workers
