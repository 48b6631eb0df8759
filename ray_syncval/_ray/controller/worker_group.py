"""Ray Train's worker group, with polls that wait for news, and no extra process for barriers."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray.train.v2._internal.execution.worker_group import worker_group as ray_module
from ray.train.v2._internal.execution.worker_group.state import WorkerGroupState, _shutdown_workers
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup

from ray_syncval._base.patching import replaced
from ray_syncval._ray.worker.actor import SIDE_THREAD, SyncValWorker
from ray_syncval._ray.worker.barriers import Barriers

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus
    from ray.train.v2._internal.execution.worker_group.state import WorkerGroupStateBuilder
    from ray.train.v2._internal.execution.worker_group.worker import Worker

# After a failure, how long the other ranks get to tell theirs. The first may only be an echo.
_ECHO_S = 0.5


@dataclasses.dataclass(frozen=True)
class _State(WorkerGroupState):
    dismiss: Callable[[list[Worker]], None]

    def shutdown(self) -> None:
        self.dismiss(self.workers)
        self.placement_group_handle.shutdown()


class Workers(WorkerGroup):
    _worker_cls = SyncValWorker

    def _start_impl(self, worker_group_state_builder: WorkerGroupStateBuilder) -> None:
        self._reports: Counter[int] = Counter()  # How many each rank has delivered.
        self._polls: list[Any] = []
        # This process is a trial's or a controller's own actor, so nobody else sees the swap.
        with replaced(ray_module, SynchronizationActor=Barriers()):
            super()._start_impl(worker_group_state_builder)
        self._worker_group_state = _State(**vars(self._worker_group_state), dismiss=self._dismiss)

    async def await_news(self, patience: float) -> None:
        """Send the polls that `take_news` reads. Each also lets a rank go on from its report."""
        workers, last = self.get_workers(), self.get_latest_poll_status()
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
        await _answers(self._polls, 2 * patience)

    def take_news(self) -> WorkerGroupPollStatus:
        status = self.poll_status(timeout=0)
        statuses = status.worker_statuses.items()
        self._reports.update(rank for rank, each in statuses if each.training_report)
        return status

    def _get_poll_tasks(self) -> list[Any]:
        return self._polls

    def _dismiss(self, workers: list[Worker]) -> None:
        _shutdown_workers(workers)


async def _answers(polls: list[Any], timeout: float) -> None:
    """Wait for all of the polls, or for a failure and its echoes."""
    answers = [asyncio.wrap_future(poll.future()) for poll in polls]
    settled, left = asyncio.Event(), set(answers)

    def note(answer: asyncio.Future[Any]) -> None:
        left.discard(answer)
        if answer.cancelled() or answer.exception() or answer.result().error or not left:
            settled.set()

    for answer in answers:
        answer.add_done_callback(note)
    alarm = asyncio.get_running_loop().call_later(timeout, settled.set)
    await settled.wait()
    alarm.cancel()
    if left:
        await asyncio.wait(left, timeout=_ECHO_S)
