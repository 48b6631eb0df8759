"""Bytes that grow with a model: what a pass adds on a device, and what a rank reads at a load.

The device is the tests' stand-in for a GPU. It counts its tensors, and so leaves out a real
allocator's rounding and the kernels' workspaces.
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import Checkpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness.findings import OURS, Findings, Target
from benchmarks.harness.ranks import from_all, on_ranks
from ray_syncval import load_checkpoint, save_checkpoint, validate

_MIB = 2**20
_RANKS = 4
# A model's bulk: whether it is weights or buffers, and its tensors for a size in bytes.
_BULKS: dict[str, tuple[bool, Callable[[int], list[torch.Tensor]]]] = {
    "one weight": (True, lambda size: [torch.ones(size // 4)]),
    "one transposed weight": (True, lambda size: [torch.ones(size // 2**12, 2**10).T]),
    "one weight that rank 0 lends": (True, lambda size: [torch.ones(size // 4)]),
    "weights of 32 KiB": (True, lambda size: [torch.ones(2**13)] * (size // 2**15)),
    "16 buffers": (False, lambda size: [torch.ones(size // 64)] * 16),
}


def _model(bulk: str, size: int, device: torch.device) -> nn.Module:
    net, (is_weight, make) = nn.Linear(1, 1, bias=False), _BULKS[bulk]
    nn.init.ones_(net.weight)
    net.to(device)
    for number, values in enumerate(make(size)):
        tensor = values.to(device)
        if "lends" in bulk:
            tensor += dist.get_rank()
        if is_weight:
            net.register_parameter(f"bulk{number}", nn.Parameter(tensor, requires_grad=False))
        else:
            net.register_buffer(f"bulk{number}", tensor)
    net.register_forward_hook(lambda net, _, output: output * net.bulk0[(0,) * net.bulk0.ndim])
    return DistributedDataParallel(net, init_sync=False)


def _added(bulk: str, size: int) -> tuple[int, int]:
    """The peak of a pass and of a bare loop, on the rank where each is highest."""
    second = import_module("tests.gpu.second_device")
    model: Any = _model(bulk, size, second.DEVICE)
    loader = DataLoader(TensorDataset(torch.ones(64, 1), torch.zeros(64, 1)), 8)

    def ours() -> None:
        assert validate(model, loader, {"error": nn.L1Loss()}) == {"error": 1}

    @torch.no_grad()
    def bare() -> None:
        for inputs, target in loader:
            nn.functional.l1_loss(model.module(inputs.to(second.DEVICE)), target.to(second.DEVICE))

    return max(from_all(second.peak_bytes(ours))), max(from_all(second.peak_bytes(bare)))


def _passes(mib: int) -> dict[str, tuple[int, int]]:
    return {f"Device memory of a pass: {mib} MiB in {b}": _added(b, mib * _MIB) for b in _BULKS}


def _bytes_read(path: str, read: Callable[[Checkpoint], object]) -> int:
    """From storage that Ray and we take to be remote."""
    sizes = []

    class File(LocalFileOpener):  # type: ignore[misc]
        def read(self, size: int = -1) -> bytes:
            data: bytes = super().read(size)
            sizes.append(len(data))
            return data

    class Remote(LocalFileSystem):  # type: ignore[misc]
        def _open(self, path: str, mode: str = "rb", **options: Any) -> File:
            return File(path, mode, fs=self)

    read(Checkpoint(path, PyFileSystem(FSSpecHandler(Remote()))))
    return sum(sizes)


def _load(path: str, width: int) -> tuple[int, int]:
    """The most that a rank reads, and what a node downloads through `as_directory`."""

    def build(seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        model: Any = fully_shard(nn.Sequential(*(nn.Linear(width, width) for _ in range(8))))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
        optimizer.zero_grad()
        (loss := model(torch.ones(1, width)).sum()).backward()
        optimizer.step()
        return float(loss.detach())

    saved, loaded = build(0), build(1)
    step(**saved)
    checkpoint = save_checkpoint(**saved)
    shutil.copytree(checkpoint.path, path, dirs_exist_ok=True)
    dist.barrier()
    reads = from_all(_bytes_read(path, partial(load_checkpoint, **loaded)))
    assert [step(**loaded) for _ in range(2)] == [step(**saved) for _ in range(2)]
    with tempfile.TemporaryDirectory() as local:
        return max(reads), _bytes_read(path, lambda remote: remote.to_directory(local))


def run(quick: bool) -> Findings:
    found = on_ranks(2, _passes, 1 if quick else 512)
    most = max(ours - bare for ours, bare in found.values())
    size = 2 if quick else _RANKS
    with tempfile.TemporaryDirectory() as path:
        read, whole = on_ranks(size, _load, path, 64 if quick else 1024)
    found[f"Read by one of {size} FSDP ranks at a remote load, with Adam"] = read, whole
    return Findings(
        "Bytes for a large model, beside a bare loop and a whole download",
        ["", OURS, "Baseline"],
        [[label, *(f"{n:,}" for n in pair)] for label, pair in found.items()],
        [
            Target("Device memory that a pass adds", most / _MIB, 256, " MiB"),
            Target("What a rank reads at a load, over its share", read * size / whole, 1.1),
        ],
    )
