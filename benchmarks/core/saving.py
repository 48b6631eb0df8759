"""What `save_checkpoint` costs beside `torch.save` on rank 0. It uses only public names."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness.answers import Answer
from benchmarks.harness.findings import OURS, Findings, duration, ratio
from benchmarks.harness.race import Laps, Stopwatch, race
from benchmarks.harness.ranks import on_ranks
from ray_syncval import save_checkpoint

_FLOOR = "torch.save"


def _measure(width: int, in_ddp: bool, rounds: int) -> Laps:
    torch.manual_seed(0)
    bare = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    model = DistributedDataParallel(bare) if in_ddp else bare
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    expected = {"bias": bare.state_dict()["7.bias"].sum().item()}

    def contender(name: str, watch: Stopwatch) -> Answer:
        with tempfile.TemporaryDirectory() as directory:
            watch.start()
            if name == OURS:
                checkpoint = save_checkpoint(model=model, optimizer=optimizer, epoch=1)
                directory = checkpoint.path
            elif dist.get_rank() == 0:
                torch.save(bare.state_dict(), Path(directory, "model.pt"))
                torch.save(optimizer.state_dict(), Path(directory, "optimizer.pt"))
            watch.stop()
            if dist.get_rank():
                return expected
            return {"bias": torch.load(Path(directory, "model.pt"))["7.bias"].sum().item()}

    return race({name: partial(contender, name) for name in (OURS, _FLOOR)}, expected, rounds)


def _measure_all(widths: tuple[int, ...], rounds: int) -> list[list[str]]:
    table = []
    for width in widths:
        for in_ddp in (True, False):
            laps = _measure(width, in_ddp, rounds)
            label = f"{8 * width * (width + 1):,} weights, {'in' if in_ddp else 'without'} DDP"
            times = (duration(laps.medians()[name]) for name in (OURS, _FLOOR))
            table.append([label, *times, ratio(laps.ratio(OURS, _FLOOR))])
    return table


def run(quick: bool) -> Findings:
    table = on_ranks(2, _measure_all, *(((8,), 1) if quick else ((32, 1024), 15)))
    return Findings(
        "Saving a model and Adam's state on 2 ranks", ["", OURS, _FLOOR, "Ratio"], table
    )
