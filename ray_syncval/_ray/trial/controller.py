"""Ray Train's controller, woken by its workers: for a lone `fit()`, or stepped by a trial."""

from __future__ import annotations

import asyncio
import dataclasses
import posixpath
from collections import deque
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import ray
from ray.train import Checkpoint
from ray.train._internal.session import _TrainingResult
from ray.train.v2._internal.execution.callback import ReportCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.controller.state import FinishedState, ShuttingDownState
from ray.train.v2._internal.execution.failure_handling import create_failure_policy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group.worker_group import WorkerGroup
from ray.train.v2._internal.util import ObjectRefWrapper

from ray_syncval._base.warn import Warnings
from ray_syncval._ray.console import cause_of, quieten_train
from ray_syncval._ray.messages import LAST_REPORT, Reported, Result
from ray_syncval._ray.trial.workers import TrialWorkers, WarmWorkers, Workers
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, count_nans, flatten

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2._internal.execution.context import TrainRunContext
    from ray.train.v2._internal.execution.preemption import PreemptionWatcher
    from ray.train.v2._internal.execution.training_report import _TrainingReport
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus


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
            Warnings().warn(f"Restarting the workers after a failure. {self._failure}")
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


class LoneController(Controller):
    """Its result has unsaved reports too."""

    def __init__(self, **options: Any) -> None:
        self._history: list[tuple[dict[str, Any], str | None]] = []  # Row, checkpoint's path.
        self._last: dict[str, Any] | None = None
        super().__init__(**options)

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._last = metrics
        # The checkpoint manager has counted this report, and those before a resume.
        count = self._checkpoint_manager._current_report_index
        row = {"training_iteration": count, **flatten(metrics)}
        self._history.append((row, checkpoint.path if checkpoint else None))

    def _build_result(self) -> Result:
        result = super()._build_result()
        if self._last is None:
            return result
        # Ray's `get_best_checkpoint` is a bare min or max, in which a leading NaN wins.
        saved = sorted(result.best_checkpoints or [], key=lambda pair: count_nans(pair[1]))
        rows = [
            {**row, CHECKPOINT_DIR_NAME: path and posixpath.relpath(path, result.path)}
            for row, path in self._history
        ]
        metrics = result.metrics if result.checkpoint else self._last
        if result.checkpoint and not rows[-1][CHECKPOINT_DIR_NAME]:
            metrics = {**(metrics or {}), LAST_REPORT: self._last}
        return dataclasses.replace(
            result, metrics=metrics, best_checkpoints=saved, metrics_dataframe=pd.DataFrame(rows)
        )


Report = tuple[dict[str, Any], Checkpoint | None]


class _AlreadyPlaced(FixedScalingPolicy):
    """Asks the autoscaler for nothing, since Tune's placement group has done that."""

    def after_controller_start(self, train_run_context: object) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


class TrialController(Controller):
    _prints_progress = False  # Tune does.

    def __init__(
        self,
        trainer: Any,
        warm: WarmWorkers,
        resume_from: Checkpoint | None,
        reported: list[Reported],
    ) -> None:
        self._train, self._reported = trainer._get_train_func(), list(reported)
        self._reports: deque[Report] = deque()
        self._loop = asyncio.new_event_loop()
        self._waiting: TrialWorkers | None = None  # The group that is held at its last report.
        asyncio.set_event_loop(self._loop)
        settings = {"warm": warm, "stay_warm": trainer._workers_can_stay_warm()}
        with_warm: Any = type("TrialWorkers", (TrialWorkers,), settings)
        self.worker_group_cls = with_warm
        # Ray Data learns from the usual request which resources training has taken.
        policy = FixedScalingPolicy if trainer.datasets else _AlreadyPlaced
        super().__init__(
            train_fn_ref=None,  # Each start of the workers has its own.
            train_run_context=trainer.train_run_context,
            scaling_policy=policy(trainer.scaling_config),
            failure_policy=create_failure_policy(trainer.run_config.failure_config),
            callbacks=trainer._create_default_callbacks(),
        )
        # Tune lists the checkpoints. Train's own list would name some that Tune has deleted.
        manager = self._checkpoint_manager
        manager._write_state_to_storage = lambda: None  # type: ignore[method-assign]
        if resume_from is not None:
            manager._latest_checkpoint_result = _TrainingResult(resume_from, {})

    def _start_worker_group(self, *args: Any, **kwargs: Any) -> Any:
        settings = dataclasses.replace(self._train.settings, reported=tuple(self._reported))
        self._train_fn_ref = ObjectRefWrapper(dataclasses.replace(self._train, settings=settings))
        return super()._start_worker_group(*args, **kwargs)

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._reports.append((metrics, checkpoint))
        if checkpoint is not None:
            self._reported.append((checkpoint, metrics))
        self._waiting = cast(TrialWorkers, self.get_worker_group())

    def next_report(self) -> Report | None:
        """Let the workers run to their next report. None means that their loops have returned."""
        self._waiting = None
        self._loop.run_until_complete(self._advance())
        if self._reports:
            return self._reports.popleft()
        if (error := self.get_result().error) is not None:
            raise error
        return None

    def close(self) -> None:
        """End the run, wherever it is."""
        if not self.get_state().is_terminal():
            if self._waiting is not None:
                self._waiting.stop_loops()
            if not isinstance(self.get_state(), ShuttingDownState):
                self._set_state(ShuttingDownState(next_state=FinishedState()))
            self._loop.run_until_complete(self.run())
        self._loop.close()

    async def _advance(self) -> None:
        while not self._reports:
            if self.get_state().is_terminal():
                await self.run()  # Nothing is left of it but the closing callbacks.
                return
            await self._run_control_loop_iteration()
