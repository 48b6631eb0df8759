"""A trial's workers: they run in Tune's placement group, and may stay warm for the next trial."""

from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train.v2._internal.execution.worker_group.placement_group_handle import (
    DefaultPlacementGroupHandle,
)

from ray_syncval._ray.group import Workers

# How long a stopped loop may spend in its `finally` blocks, and a worker on freeing memory.
_UNWIND_S = 30.0


@dataclass
class Bench:
    """Workers between two trials. They belong to the trial's actor, and end with it."""

    workers: list[Any] = field(default_factory=list)

    def take(self) -> list[Any]:
        """The warm workers, cleared of the last trial, or none if any of them is unfit."""
        if self.workers:
            try:
                ray.get([w.actor.release.remote() for w in self.workers], timeout=_UNWIND_S)
            except RayError:
                pass
            else:
                workers, self.workers = self.workers, []
                return workers
        self.clear()
        return []

    def clear(self) -> None:
        for worker in self.workers:
            ray.kill(worker.actor)
        self.workers = []


@dataclass(frozen=True)
class Lease:
    """What a trial lends to each worker group that it starts."""

    bench: Bench
    warm: bool  # Whether workers that ended well may be used again.


class _Borrowed(DefaultPlacementGroupHandle):
    def shutdown(self) -> None:
        """Tune removes the group, when the trial's actor ends."""


class TrialWorkers(Workers):
    lease: Lease
    _unwound = False

    def _create_placement_group(self, *args: Any, **kwargs: Any) -> _Borrowed:
        group = ray.util.get_current_placement_group()
        assert group is not None
        return _Borrowed(group)

    def _create_workers(self, *args: Any, **kwargs: Any) -> list[Any]:
        # Tune reuses an actor only for a trial of the same shape.
        return self.lease.bench.take() or super()._create_workers(*args, **kwargs)

    def resume(self) -> None:
        for worker in self.get_workers():
            worker.actor.resume.remote()

    def stop_loops(self) -> None:
        stops = [worker.actor.stop_loop.remote(_UNWIND_S) for worker in self.get_workers()]
        try:
            self._unwound = all(ray.get(stops, timeout=2 * _UNWIND_S))
        except RayError:
            self._unwound = False

    def shutdown(self) -> None:
        status = self.get_latest_poll_status()
        self._unwound |= bool(status and status.finished and not status.errors)
        super().shutdown()

    def _dismiss(self, workers: list[Any]) -> None:
        if self._unwound and self.lease.warm:
            self.lease.bench.workers = workers
        else:
            super()._dismiss(workers)
