"""Ray's TensorFlow backend, with the gloo group that our exchange needs beside it."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.tensorflow import TensorflowConfig

from ray_syncval._ray.worker.tensorflow import hold_port, join, open_store


@dataclass
class WithGloo(TensorflowConfig):
    given: TensorflowConfig

    @property
    def backend_cls(self) -> type:
        return type("WithGloo", (_AlsoGloo, self.given.backend_cls), {})

    @property
    def train_func_context(self) -> Any:
        return self.given.train_func_context


class _AlsoGloo(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        super().on_start(worker_group, backend_config.given)
        worker_group.execute(hold_port)
        host, port = worker_group.execute_single(0, open_store)
        size = len(worker_group)
        ray.get(
            [worker_group.execute_single_async(r, join, host, port, r, size) for r in range(size)]
        )

    def on_training_start(self, worker_group: Any, backend_config: Any) -> None:
        super().on_training_start(worker_group, backend_config.given)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config.given)
