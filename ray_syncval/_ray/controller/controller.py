"""Ray Train's controller, woken by its workers instead of by a two-second clock."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

import ray
from ray.train import Checkpoint
from ray.train.v2._internal.execution.callback import ReportCallback
from ray.train.v2._internal.execution.controller import TrainController

from ray_syncval._base.log import logger
from ray_syncval._ray.console import cause_of, quieten_train
from ray_syncval._ray.controller.preemption import PreemptionThread
from ray_syncval._ray.controller.worker_group import Workers
from ray_syncval._ray.worker.actor import SIDE_THREAD

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2._internal.execution.context import TrainRunContext
    from ray.train.v2._internal.execution.training_report import _TrainingReport
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus


class _Reports(ReportCallback):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def after_report(self, training_report: _TrainingReport, metrics: list[dict[str, Any]]) -> None:
        self._controller._on_report(metrics[0], training_report.checkpoint)


class Controller(TrainController):
    worker_group_cls = Workers
    _prints_progress = True

    def __init__(
        self, callbacks: list[RayTrainCallback], train_run_context: TrainRunContext, **options: Any
    ) -> None:
        callbacks = [*callbacks, _Reports(self)]
        super().__init__(callbacks=callbacks, train_run_context=train_run_context, **options)
        quieten_train(train_run_context.run_config, progress=self._prints_progress)
        self._failure: str | None = None
        hooks: list[Any] = self._worker_group_callbacks_to_propagate
        for index, hook in enumerate(hooks):
            if type(hook).__name__ == "PreemptionCallback":  # Not in every Ray that we support.
                hooks[index] = PreemptionThread(hook._poll_interval_s)
        self._news: dict[int, asyncio.Future[None]] = {}

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        raise NotImplementedError

    def _start_worker_group(self, *args: Any, **kwargs: Any) -> Any:
        if self._failure is not None:
            logger.warning("Restarting the workers after a failure. %s", self._failure)
        self._news, self._failure = {}, None
        return super()._start_worker_group(*args, **kwargs)

    async def _poll_workers(self) -> WorkerGroupPollStatus:
        group = self._worker_group
        assert group is not None
        last = group.get_latest_poll_status()
        for rank, worker in enumerate(group.get_workers()):
            running = last is None or last.worker_statuses[rank].running
            if running and rank not in self._news:
                call: Any = worker.actor.await_news.options(concurrency_group=SIDE_THREAD).remote()
                self._news[rank] = asyncio.wrap_future(call.future())
                # A dead worker is news too. The poll reports it, so this error is only read.
                self._news[rank].add_done_callback(lambda f: f.cancelled() or f.exception())
        if self._news:
            await asyncio.wait(
                self._news.values(),
                timeout=self._health_check_interval_s,
                return_when=asyncio.FIRST_COMPLETED,
            )
            self._news = {rank: news for rank, news in self._news.items() if not news.done()}
        if self.get_state().is_terminal():  # Aborted by Ctrl-C during the wait.
            ray.actor.exit_actor()
        self._latest_poll_time = float("-inf")
        status = await super()._poll_workers()
        if status.errors:
            self._failure = cause_of(status.errors)
        return status
