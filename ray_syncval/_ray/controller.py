"""Ray Train's controller, woken by its workers instead of by a two-second clock."""

import asyncio
import dataclasses
import posixpath
from typing import Any

import pandas as pd
import ray
from ray.train import Checkpoint
from ray.train.constants import CHECKPOINT_DIR_NAME
from ray.train.v2._internal.execution.callback import ReportCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController

from ray_syncval._log import logger
from ray_syncval._ray.group import Workers
from ray_syncval._ray.worker import SIDE_THREAD
from ray_syncval._selection import count_nans, flatten


class _Reports(ReportCallback):
    def __init__(self, controller: "Controller") -> None:
        self._controller = controller

    def after_report(self, training_report: Any, metrics: list[dict[str, Any]]) -> None:
        self._controller._on_report(metrics[0], training_report.checkpoint)


class _Preemption(WorkerGroupCallback):
    """Runs Ray's preemption watcher as a thread here, which saves a process start."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._watcher: Any = None

    def after_worker_group_start(self, worker_group: Any) -> None:
        from ray.train.v2._internal.execution.preemption import PreemptionWatcher

        self._stop()
        workers = worker_group.get_workers()
        ranks: dict[str, list[int]] = {}
        for rank, worker in enumerate(workers):
            ranks.setdefault(worker.metadata.node_id, []).append(rank)
        actors = {rank: worker.actor for rank, worker in enumerate(workers)}
        self._watcher = PreemptionWatcher(ranks, self._interval, actors)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._watcher is not None:
            self._watcher._stop_event.set()


class Controller(TrainController):
    worker_group_cls = Workers

    def __init__(self, callbacks: list[Any], **options: Any) -> None:
        super().__init__(callbacks=[*callbacks, _Reports(self)], **options)
        hooks: list[Any] = self._worker_group_callbacks_to_propagate
        for index, hook in enumerate(hooks):
            if type(hook).__name__ == "PreemptionCallback":  # Not in every Ray that we support.
                hooks[index] = _Preemption(hook._poll_interval_s)
        self._news: dict[int, asyncio.Future[Any]] = {}

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        raise NotImplementedError

    def _start_worker_group(self, *args: Any, **kwargs: Any) -> Any:
        self._news = {}
        return super()._start_worker_group(*args, **kwargs)

    async def _poll_workers(self) -> Any:
        group: Any = self._worker_group
        last = group.get_latest_poll_status()
        for rank, worker in enumerate(group.get_workers()):
            running = last is None or last.worker_statuses[rank].running
            if running and rank not in self._news:
                call = worker.actor.await_news.options(concurrency_group=SIDE_THREAD).remote()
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
        return await super()._poll_workers()


class LoneController(Controller):
    """The controller of a `fit()` outside Tune. Its result has unsaved reports too."""

    def __init__(self, **options: Any) -> None:
        self._history: list[dict[str, Any]] = []
        self._last: dict[str, Any] | None = None
        super().__init__(**options)

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._last = metrics
        name = checkpoint and posixpath.relpath(
            checkpoint.path, self._storage_context.experiment_fs_path
        )
        # The checkpoint manager has counted this report, and those before a resume.
        count = self._checkpoint_manager._current_report_index
        self._history.append(
            {"training_iteration": count, **flatten(metrics), CHECKPOINT_DIR_NAME: name}
        )

    def _build_result(self) -> Any:
        result = super()._build_result()
        if self._last is None:
            return result
        # Ray's `get_best_checkpoint` is a bare min or max, in which a leading NaN wins.
        saved = sorted(result.best_checkpoints or [], key=lambda pair: count_nans(pair[1]))
        return dataclasses.replace(
            result,
            metrics=self._last,
            best_checkpoints=saved,
            metrics_dataframe=pd.DataFrame(self._history),
        )


def warn_if_mispaired(result: Any) -> None:
    history = result.metrics_dataframe
    if result.checkpoint is None or history is None or CHECKPOINT_DIR_NAME not in history:
        return
    if pd.isna(history[CHECKPOINT_DIR_NAME].iloc[-1]):
        logger.warning(
            "The last report had no checkpoint, so `result.metrics` does not describe "
            "`result.checkpoint`, which is older. ray_syncval.best_result(result, metric, mode) "
            "gives a score and a checkpoint from one report."
        )
