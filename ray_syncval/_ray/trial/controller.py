"""Ray Train's controller, woken by its workers: for a lone `fit()`, or stepped by a trial."""

from __future__ import annotations

import asyncio
import dataclasses
import posixpath
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import ray
from ray.train import Checkpoint
from ray.train.v2._internal.callbacks.user_callback import UserCallbackHandler
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.failure_handling import create_failure_policy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

from ray_syncval._base.warn import Warnings
from ray_syncval._ray.console import cause_of, quieten_train
from ray_syncval._ray.messages import LAST_REPORT, Reported, Result, TrialLoop
from ray_syncval._ray.trial.workers import TrialWorkers, WarmWorkers, Workers
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, count_nans, flatten

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2._internal.execution.context import TrainRunContext
    from ray.train.v2._internal.execution.preemption import PreemptionWatcher
    from ray.train.v2._internal.execution.worker_group import WorkerGroupPollStatus
    from ray.train.v2.api.callback import UserCallback
else:
    from ray.train import UserCallback


class _Reports(UserCallback):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def after_report(
        self, run_context: object, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        self._controller._on_report(metrics[0], checkpoint)


class Controller(TrainController):
    worker_group_cls = Workers
    _prints_progress = True

    def __init__(
        self, callbacks: list[RayTrainCallback], train_run_context: TrainRunContext, **options: Any
    ) -> None:
        callbacks = [*callbacks, UserCallbackHandler([_Reports(self)], train_run_context)]
        super().__init__(callbacks=callbacks, train_run_context=train_run_context, **options)
        quieten_train(train_run_context.run_config, progress=self._prints_progress)
        self._failure: str | None = None
        # Ray's hook would start a process for its watcher. Not every Ray that we support has one.
        hooks: list[Any] = self._worker_group_callbacks_to_propagate
        self._preemption = next(
            (h for h in hooks if type(h).__name__ == "PreemptionCallback"), None
        )
        hooks[:] = [hook for hook in hooks if hook is not self._preemption]
        self._watcher: PreemptionWatcher | None = None

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        raise NotImplementedError

    def _start_worker_group(self, *args: Any, **kwargs: Any) -> Any:
        if self._failure is not None:
            Warnings().warn(f"Restarting the workers after a failure. {self._failure}")
        self._failure = None
        self._stop_watching()
        outcome = super()._start_worker_group(*args, **kwargs)
        if self._preemption and (group := self.get_worker_group()):
            from ray.train.v2._internal.execution.preemption import PreemptionWatcher

            ranks: dict[str, list[int]] = {}
            for rank, worker in enumerate(workers := group.get_workers()):
                ranks.setdefault(worker.metadata.node_id, []).append(rank)
            actors = {rank: worker.actor for rank, worker in enumerate(workers)}
            self._watcher = PreemptionWatcher(ranks, self._preemption._poll_interval_s, actors)
        return outcome

    def _stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher._stop_event.set()

    async def _poll_workers(self) -> WorkerGroupPollStatus:
        group = cast(Workers, self.get_worker_group())
        await group.await_news(self._health_check_interval_s)
        if not group.has_started():  # Aborted by Ctrl-C during the wait.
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

    def get_result(self) -> Result:
        result = super().get_result()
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
    """Runs on an event loop of its own, which stands still from a report until Tune has decided."""

    _prints_progress = False  # Tune does.

    def __init__(
        self,
        trainer: Any,
        warm: WarmWorkers,
        resume_from: Checkpoint | None,
        reported: list[Reported],
    ) -> None:
        self._train = TrialLoop(ray.put(trainer._get_train_func()), list(reported), resume_from)
        self._report: Report | None = None  # That at which the workers are held.
        self._is_closing = False
        self._has_news, self._may_go_on = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        settings = {"warm": warm, "stay_warm": trainer._workers_can_stay_warm()}
        with_warm: Any = type("TrialWorkers", (TrialWorkers,), settings)
        self.worker_group_cls = with_warm
        # Ray Data learns from the usual request which resources training has taken.
        policy = FixedScalingPolicy if trainer.datasets else _AlreadyPlaced
        super().__init__(
            train_fn_ref=self._train,
            train_run_context=trainer.train_run_context,
            scaling_policy=policy(trainer.scaling_config),
            failure_policy=create_failure_policy(trainer.run_config.failure_config),
            callbacks=trainer._create_default_callbacks(),
        )
        # Tune lists the checkpoints. Train's own list would name some that Tune has deleted.
        self._checkpoint_manager._write_state_to_storage = lambda: None  # type: ignore[method-assign]
        self._task = self._loop.create_task(self.run())
        self._task.add_done_callback(lambda _: self._has_news.set())

    def next_report(self) -> Report | None:
        """Let the workers run to their next report. None means that their loops have returned."""
        self._report = None
        if not self._task.done():
            self._has_news.clear()
            self._may_go_on.set()
            self._loop.run_until_complete(self._has_news.wait())
        if self._report is None:
            self._task.result()
            if (error := self.get_result().error) is not None:
                raise error
        return self._report

    def close(self) -> None:
        """End the run, wherever it is."""
        self._is_closing = True
        self._stop_watching()
        if self._report is not None and (group := self.get_worker_group()):
            cast(TrialWorkers, group).stop_loops()
        if not self._task.done():
            self._may_go_on.set()
            self._loop.run_until_complete(self._task)
        self._loop.close()

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._report = metrics, checkpoint
        if checkpoint is not None:
            self._train.reported.append((checkpoint, metrics))
            self._train.latest = checkpoint

    async def _poll_workers(self) -> WorkerGroupPollStatus:
        status = await super()._poll_workers()
        if self._report is not None and not self._is_closing:
            self._may_go_on.clear()
            self._has_news.set()
            await self._may_go_on.wait()
        if not self._is_closing:
            return status
        # Ray then shuts down as it does after loops that have returned.
        ended = {
            rank: dataclasses.replace(each, running=False, error=None)
            for rank, each in status.worker_statuses.items()
        }
        return dataclasses.replace(status, worker_statuses=ended)
