"""Workers that wait for a trial. They belong to the trial's actor, and end with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ray
from ray.exceptions import RayError

if TYPE_CHECKING:
    from ray.train.v2._internal.execution.worker_group.worker import Worker

# How long a stopped loop may spend in its `finally` blocks, and a worker on freeing memory.
UNWIND_S = 30.0


class WarmWorkers:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._used = False

    def is_empty(self) -> bool:
        return not self._workers

    def keep(self, workers: list[Worker]) -> None:
        self._workers, self._used = workers, True

    def keep_fresh(self, workers: list[Worker]) -> None:
        self._workers, self._used = workers, False

    def take(self) -> list[Worker]:
        """The workers, cleared of the last trial, or none if any of them is unfit."""
        if self._used:
            try:
                ray.get([w.actor.release.remote() for w in self._workers], timeout=UNWIND_S)
            except RayError:
                self.clear()
        workers, self._workers = self._workers, []
        return workers

    def clear(self) -> None:
        for worker in self._workers:
            ray.kill(worker.actor)
        self._workers = []
