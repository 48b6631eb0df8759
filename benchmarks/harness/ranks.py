"""Runs a function on real processes that form a gloo group, with one thread each."""

import faulthandler
import logging
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_PATIENCE = timedelta(minutes=5)
# Imported once, by the server from which the ranks are forked.
_PRELOAD = ["benchmarks.core.passes", "ray_syncval._api.scoring", "ray_syncval._api.scoring"]


def on_ranks(size: int, job: Callable[..., T], *args: Any) -> T:
    """Rank 0's `job(*args)`. If any rank fails, the others are ended and this raises."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    store = dist.TCPStore("127.0.0.1", 0, size, True, _PATIENCE, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as directory:
        result = Path(directory, "result")
        torch.multiprocessing.start_processes(
            _serve, (size, store.port, result, job, args), size, start_method="forkserver"
        )
        return pickle.loads(result.read_bytes())


def _serve(
    rank: int, size: int, port: int, result: Path, job: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    # What torchrun would set, and what Lightning and Accelerate read.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
    )
    faulthandler.enable()
    torch.set_num_threads(1)
    logging.getLogger("ray_syncval").setLevel(logging.ERROR)  # It would list the averaged keys.
    store = dist.TCPStore("127.0.0.1", port, size, False, _PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    found = job(*args)
    if rank == 0:
        result.write_bytes(pickle.dumps(found))
    dist.barrier()


def from_all(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
