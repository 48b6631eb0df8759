"""Most tests here run twice: on a stand-in for a GPU, and with the mark `gpu` on a real one.

A machine with a GPU may lack Ray, so only the tests that need it import it.
"""

import os
import shutil
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from pyarrow.fs import LocalFileSystem

from ray_syncval._checkpoints import transfer
from ray_syncval._checkpoints.files import Stored
from ray_syncval._ray.context import current_context
from tests.pool import Pool, warm_up


class OnStandIn:
    """Ranks that run `job(rank, device)` over gloo, on the device of `second_device.py`."""

    backend = "gloo"

    def __init__(self, pool):
        self.pool = pool

    def agreed(self, size, job, **options):
        return self.pool.agreed(size, self._placed(job), **{"backend": self.backend, **options})

    def refusal(self, size, job):
        return self.pool.refusal(size, self._placed(job), backend=self.backend)

    def _placed(self, job):
        device_of = self._device_of
        return lambda rank: job(rank, device_of(rank))

    @staticmethod
    def _device_of(rank):
        from tests.gpu.second_device import DEVICE

        return DEVICE


class OnCpu(OnStandIn):
    """For what needs streams or an allocator, as FSDP does. The second device has neither."""

    @staticmethod
    def _device_of(rank):
        return torch.device("cpu")


class OnCuda(OnStandIn):
    backend = "nccl"

    def _placed(self, job):
        # NCCL's ranks must destroy a group together, and the next job may have only one of them.
        self.pool.run(2, lambda rank: None)
        return super()._placed(job)

    @staticmethod
    def _device_of(rank):
        if torch.cuda.device_count() == 1:
            share_one_gpu(rank)
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        return device


def share_one_gpu(rank):
    """NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.

    They then talk over a socket. NCCL reads these variables at a process's first collective.
    """
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    os.environ["NCCL_MNNVL_ENABLE"] = "0"  # Or it may join the two hosts again, by NVLink.


def save(to, **named):
    """`save_checkpoint` and its upload, without Ray."""
    pending = transfer.save(current_context().exchange("save_checkpoint"), named)
    shutil.copytree(pending.directory, to, dirs_exist_ok=True)
    dist.barrier()


def load(path, **objects):
    stored = Stored(LocalFileSystem(), str(path))
    return transfer.load(current_context().exchange("load_checkpoint"), lambda: stored, objects)


def peak_bytes(device, call):
    """The most that tensors on the device took during the call, beyond what they took before."""
    if device.type != "cuda":
        from tests.gpu import second_device

        return second_device.peak_bytes(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def refusing_to_wait(device):
    """Raises a RuntimeError if the host waits for the device within the block."""
    if device.type != "cuda":
        from tests.gpu import second_device

        with second_device.refusing_to_wait():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


_KINDS = ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="package")
def cuda():
    pool = Pool("spawn", patience=180)  # CUDA does not survive a fork.
    yield OnCuda(pool)
    pool.close()


@pytest.fixture(scope="package")
def stand_in():
    if not hasattr(torch._C, "_acc"):
        pytest.skip("This torch cannot have a device that is written in Python.")
    warm_up()
    pool = Pool()  # Of its own, as the device stays in a process.
    yield OnStandIn(pool)
    pool.close()


@pytest.fixture(params=_KINDS)
def devices(request):
    return request.getfixturevalue("cuda" if request.param == "cuda" else "stand_in")


@pytest.fixture(params=_KINDS)
def devices_or_cpu(request):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    return OnCpu(request.getfixturevalue("ranks"))
