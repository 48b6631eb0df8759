"""Ray Train's worker, able to wake its controller and to run one trial after another."""

import dataclasses
import gc
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from ray.train._internal import session as legacy
from ray.train.v2._internal.execution.context import get_train_context, set_train_context
from ray.train.v2._internal.execution.train_fn_utils import set_train_fn_utils
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker
from ray.train.v2._internal.util import ObjectRefWrapper

from ray_syncval._ray.console import quieten_train
from ray_syncval._ray.context import RankContext, set_context
from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.gpu_memory import empty_gpu_caches
from ray_syncval._ray.worker.loop import WrappedLoop

# A thread that every actor has, on which a long wait holds up none of the actor's other calls.
SIDE_THREAD = "_ray_system"


class SyncValWorker(RayTrainWorker):
    def run_train_fn(self, train_fn_ref: "ObjectRefWrapper[Any]") -> None:
        context = get_train_context()
        self._gate = ReportGate(context.get_result_queue())
        self._runner = context.execution_context.training_thread_runner

        def with_gate() -> WrappedLoop:
            loop: WrappedLoop = train_fn_ref.get()
            # Tune prints a trial's progress, and all ranks have the same reports.
            progress = loop.settings.trial is None and context.get_world_rank() == 0
            quieten_train(context.train_run_context.run_config, progress=progress)
            return dataclasses.replace(loop, gate=self._gate)

        gated: Any = SimpleNamespace(get=with_gate)
        super().run_train_fn(gated)

    def await_news(self) -> None:
        self._gate.await_news()
        if self._gate.ended:  # Ray reads the outcome from the thread, once that is over.
            self._join(1.0)

    def resume(self) -> None:
        self._gate.resume()

    def stop_loop(self, timeout: float) -> bool:
        """Unwind the loop from its report. Returns whether it ended, and without an error."""
        self._gate.stop()
        self._join(timeout)
        return not self._runner.is_running() and self._runner.get_error() is None

    def release(self) -> None:
        """Forget the last trial, and free what it held."""
        self.shutdown()
        set_context(RankContext())
        if dist.is_initialized():  # Ray leaves a group of one worker alive.
            dist.destroy_process_group()
        legacy.shutdown_session()
        set_train_fn_utils(None)
        set_train_context(None)
        del self._gate, self._runner
        if "torch._dynamo" in sys.modules:  # Its caches hold models, and count towards a limit.
            torch.compiler.reset()
        gc.collect()
        empty_gpu_caches()

    def _join(self, timeout: float) -> None:
        if (thread := self._runner._thread) is not None:
            thread.join(timeout)
