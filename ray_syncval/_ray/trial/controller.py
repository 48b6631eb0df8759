"""Steps Ray Train's controller from inside a trial's actor, one report at a time."""

import asyncio
from collections import deque
from typing import Any, cast

from ray.train import Checkpoint
from ray.train._internal.session import _TrainingResult
from ray.train.v2._internal.execution.controller.state import FinishedState, ShuttingDownState
from ray.train.v2._internal.execution.failure_handling import create_failure_policy
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.util import ObjectRefWrapper

from ray_syncval._ray.controller.controller import Controller
from ray_syncval._ray.trial.warm_workers import WarmWorkers
from ray_syncval._ray.trial.worker_group import TrialWorkers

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

    def __init__(self, trainer: Any, warm: WarmWorkers, resume_from: Checkpoint | None) -> None:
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
            train_fn_ref=ObjectRefWrapper(trainer._get_train_func()),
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

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._reports.append((metrics, checkpoint))
        self._waiting = cast(TrialWorkers, self.get_worker_group())

    def next_report(self) -> Report | None:
        """Let the workers run to their next report. None means that their loops have returned."""
        self._waiting = None
        self._loop.run_until_complete(self._advance())
        if self._reports:
            return self._reports.popleft()
        if (error := self.get_training_failed_error()) is not None:
            raise error
        return None

    def close(self) -> None:
        """End the run, wherever it is."""
        if not self.get_state().is_terminal():
            if (group := self._held()) is not None:
                group.stop_loops()
            if not isinstance(self.get_state(), ShuttingDownState):
                self._set_state(ShuttingDownState(next_state=FinishedState()))
            self._loop.run_until_complete(self.run())
        self._loop.close()

    def _held(self) -> TrialWorkers | None:
        """The workers, if they wait at a report and no failure came with it."""
        status = None if self._waiting is None else self._waiting.get_latest_poll_status()
        return self._waiting if status and not status.errors else None

    async def _advance(self) -> None:
        while not self._reports:
            if self.get_state().is_terminal():
                await self.run()  # Nothing is left of it but the closing callbacks.
                return
            await self._run_control_loop_iteration()
