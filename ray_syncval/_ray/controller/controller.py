"""Ray Train's controller, woken by its workers instead of by a two-second clock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import ray
from ray.train import Checkpoint
from ray.train.v2._internal.execution.callback import ReportCallback
from ray.train.v2._internal.execution.controller import TrainController

from ray_syncval._base.log import logger
from ray_syncval._ray.console import cause_of, quieten_train
from ray_syncval._ray.controller.preemption import PreemptionThread
from ray_syncval._ray.controller.worker_group import Workers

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

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        raise NotImplementedError

    def _start_worker_group(self, *args: Any, **kwargs: Any) -> Any:
        if self._failure is not None:
            logger.warning("Restarting the workers after a failure. %s", self._failure)
        self._failure = None
        return super()._start_worker_group(*args, **kwargs)

    async def _poll_workers(self) -> WorkerGroupPollStatus:
        group = cast(Workers, self.get_worker_group())
        await group.await_news(self._health_check_interval_s)
        if self.get_state().is_terminal():  # Aborted by Ctrl-C during the wait.
            ray.actor.exit_actor()
        status = group.take_news()
        if status.errors:
            self._failure = cause_of(status.errors)
        return status
