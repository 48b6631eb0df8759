"""Ray's TensorFlow backend, with the gloo group that our exchange needs beside it."""

import json
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.tensorflow import TensorflowConfig
from ray.train.v2.tensorflow.tensorflow_trainer import TensorflowTrainer

__all__ = ["TensorflowConfig", "TensorflowTrainer", "WithGloo"]

_CONNECT = timedelta(minutes=5)
# What a worker keeps open for as long as it lives.
_held: dict[str, Any] = {}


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
        worker_group.execute(_hold_port)
        host, port = worker_group.execute_single(0, _open_store)
        size = len(worker_group)
        ray.get(
            [worker_group.execute_single_async(r, _join, host, port, r, size) for r in range(size)]
        )

    def on_training_start(self, worker_group: Any, backend_config: Any) -> None:
        super().on_training_start(worker_group, backend_config.given)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config.given)


def _hold_port() -> None:
    """Keep other trials off the port that Ray chose, which is free until the strategy is made.

    Linux offers a bound port to nobody else, and still lets TensorFlow's server listen on it.
    """
    if sys.platform == "linux":
        config = json.loads(os.environ["TF_CONFIG"])
        address = config["cluster"][config["task"]["type"]][config["task"]["index"]]
        _held["port"] = holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):
            holder.bind(("", int(address.rpartition(":")[2])))


def _open_store() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    store = dist.TCPStore(host, 0, is_master=True, timeout=_CONNECT, wait_for_workers=False)
    _held["store"] = store
    return host, store.port


def _join(host: str, port: int, rank: int, size: int) -> None:
    store = dist.TCPStore(host, port, timeout=_CONNECT) if rank else _held["store"]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_CONNECT)
