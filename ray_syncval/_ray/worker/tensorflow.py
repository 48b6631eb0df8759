"""Ray's TensorFlow backend, with the gloo group that our exchange needs beside it."""

import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.tensorflow import TensorflowConfig

from ray_syncval._base.errors import RankError
from ray_syncval._distributed import network
from ray_syncval._distributed.network import Background

# torch's own "gloo" takes no device, and would listen where the host name points.
_BACKEND = "syncval_gloo"
_CONNECT = timedelta(minutes=5)
# What a worker keeps open for as long as it lives.
_held: dict[str, Any] = {}


def hold_port() -> None:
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


def open_store() -> tuple[str, int] | None:
    if ray.train.get_context().get_world_rank():
        return None
    host = ray.util.get_node_ip_address()
    store = dist.TCPStore(host, 0, is_master=True, timeout=_CONNECT, wait_for_workers=False)
    _held["store"] = store
    return host, store.port


def join(host: str, port: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    store = dist.TCPStore(host, port, timeout=_CONNECT) if rank else _held["store"]
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _gloo, devices=["cpu"])
    dist.init_process_group(_BACKEND, store=store, rank=rank, world_size=size, timeout=_CONNECT)


def _gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    devices = network.devices_on(network.route_to(network.store_host(store)))
    # The clock starts when all are here, however long a worker takes to import its libraries.
    if store.add("present", 1) == size:
        store.set("all present", "")
    store.wait(["all present"])
    building = Background(lambda: network.gloo_group(store, rank, size, devices, timeout))
    if not building.ends_within(network.connect_seconds(size)):
        raise RankError(
            f"Rank {rank}, on {socket.gethostname()}, could not connect to the other ranks over "
            f"gloo. {network.ADVICE}",
            ranks=[rank],
        )
    return building.result()


@dataclass
class WithGloo(TensorflowConfig):
    given: TensorflowConfig
    around_loop: Callable[[Any], Any]  # Wraps the context manager that `given` has for the loop.

    @property
    def backend_cls(self) -> type:
        return type("WithGloo", (_AlsoGloo, self.given.backend_cls), {})

    @property
    def train_func_context(self) -> Any:
        return partial(self.around_loop, self.given.train_func_context)


class _AlsoGloo(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        super().on_start(worker_group, backend_config.given)
        worker_group.execute(hold_port)
        worker_group.execute(join, *worker_group.execute(open_store)[0])

    def on_training_start(self, worker_group: Any, backend_config: Any) -> None:
        super().on_training_start(worker_group, backend_config.given)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config.given)
