"""Ray Train's worker, able to wake its controller and to run one trial after another.

It imports no torch, so that a trial's actor can start its workers before it loads that itself.
"""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Iterable
from importlib import import_module
from traceback import format_exception
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.v2._internal.exceptions import UserExceptionWithTraceback
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker

from ray_syncval._ray.console import quieten_train
from ray_syncval._ray.messages import LoopEnd
from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.staging import clear_staged

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group.poll import WorkerStatus

    from ray_syncval._ray.worker.loop import WrappedLoop


def preload(modules: Iterable[str]) -> None:
    """The collector would spend a quarter of the time on objects that live as long as we do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


# A thread that every actor has, on which a long wait holds up none of the actor's other calls.
SIDE_THREAD = "_ray_system"
# How long a loop that has raised may take to hand Ray its error. It first waits for its logs.
FAILING_S = 5.0


class SyncValWorker(RayTrainWorker):
    def preload(self) -> None:
        preload(["ray_syncval._ray.worker.loop"])

    def run_train_fn(self, train_fn_ref: Any) -> None:
        context = get_train_context()
        self._gate = ReportGate(context.get_result_queue())

        def with_gate() -> WrappedLoop:
            loop: WrappedLoop = train_fn_ref.get()
            # Tune prints a trial's progress, and all ranks have the same reports.
            progress = loop.settings.trial is None and ray.train.get_context().get_world_rank() == 0
            quieten_train(context.train_run_context.run_config, progress=progress)
            return dataclasses.replace(loop, gate=self._gate)

        gated: Any = SimpleNamespace(get=with_gate)
        super().run_train_fn(gated)

    def await_status(self, decided: int, patience: float) -> WorkerStatus:
        """Let the loop go on after `decided` reports, and answer as soon as there is news."""
        self._gate.admit(decided)
        if not self._gate.await_news(patience) and self._gate.ended:
            # Ray reads the outcome from the thread, once that is over.
            self._gate.join(FAILING_S if self._gate.has_raised else 1.0)
        status = self.poll_status()
        if (failure := self._gate.failure) is not None:  # The loop may be stuck, or have caught it.
            status.error = UserExceptionWithTraceback(failure, "".join(format_exception(failure)))
        return status

    def stop_loop(self, timeout: float) -> LoopEnd:
        """Unwind the loop from its report, or from its next if it has run ahead."""
        self._gate.stop()
        was_ahead = self._gate.is_ahead
        return "unwound" if self._gate.join(timeout) else "ahead" if was_ahead else "unfit"

    def shutdown(self) -> None:
        """After a peer's failure, this worker may be killed in the middle of an upload."""
        clear_staged(ray.get_runtime_context().get_node_id())
        super().shutdown()

    def release(self) -> None:
        """Forget the last trial, and free what it held."""
        from ray_syncval._ray.worker.loop import release_trial

        self.shutdown()
        del self._gate
        release_trial()
