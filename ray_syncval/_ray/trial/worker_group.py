"""A trial's workers: they run in Tune's placement group, and may stay warm for the next trial."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.train.v2._internal.execution.worker_group.placement_group_handle import (
    DefaultPlacementGroupHandle,
)

from ray_syncval._base.log import logger
from ray_syncval._ray.controller.worker_group import Workers
from ray_syncval._ray.scaling import worker_resources
from ray_syncval._ray.trial.warm_workers import UNWIND_S, WarmWorkers
from ray_syncval._ray.v2_types import ScalingConfig

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group.worker import Worker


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
        stops = [worker.actor.stop_loop.remote(UNWIND_S) for worker in self.get_workers()]
        try:
            ends: set[str] = set(ray.get(stops, timeout=2 * UNWIND_S))
        except RayError:
            return
        self._unwound = ends == {"unwound"}
        if "unfit" in ends:
            logger.warning(
                "Tune stopped this trial, but its loop failed or did not end within %g s, so "
                "its workers are killed. Does it have a bare `except:` around `report`, or a "
                "slow `finally`?",
                UNWIND_S,
            )

    def shutdown(self) -> None:
        status = self.get_latest_poll_status()
        self._unwound |= bool(status and status.finished and not status.errors)
        super().shutdown()

    def _dismiss(self, workers: list[Worker]) -> None:
        if self._unwound and self.stay_warm:
            self.warm.keep(workers)
        else:
            super()._dismiss(workers)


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
