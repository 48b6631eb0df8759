"""Loaders that Accelerate has prepared, in a loop's own validation and in `validate`."""

import os
from contextlib import contextmanager
from itertools import chain

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import validate
from ray_syncval._ray.worker.reads import split_faults
from tests.helpers import ROWS, Stream, logged, network, numbers, scores_of
from tests.ray.worker.test_own_reads import watched


@contextmanager
def accelerated(rank, size):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    before = dict(os.environ)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    try:
        yield Accelerator(cpu=True)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(before)


def own_loops(rank, size):
    found = {}
    with watched() as run, accelerated(rank, size) as accelerator:
        model = accelerator.prepare(network()).eval()
        ways = {
            "tensors": lambda rows: accelerator.gather_for_metrics({"y": rows})["y"].tolist(),
            "objects": lambda rows: accelerator.gather_for_metrics(rows.tolist()),
            "own": lambda rows: rows.tolist(),
        }
        for rows in (196, 197, 2):
            for split_batches in (False, True):
                accelerator.dataloader_config.split_batches = split_batches
                for name, gather in ways.items():
                    for is_late in (False, True):
                        loader, batches = accelerator.prepare(DataLoader(numbers(rows), 24)), []
                        with torch.set_grad_enabled(is_late):
                            for _, batch in loader:
                                torch.no_grad()(model)(torch.zeros(1, 4))
                                batches.append(gather(batch))
                        assert len(batches) == len(loader)
                        found[rows, split_batches, name, is_late] = [*chain(*batches)], run.take()
    return found


@pytest.mark.parametrize("size", [2, 3])
def test_a_loop_has_every_row_once_with_or_without_gather_for_metrics(ranks, size):
    found = ranks.run(size, lambda rank: own_loops(rank, size))
    for case in found[0]:
        rows, _, way, _ = case
        read, reads = zip(*(own[case] for own in found), strict=True)
        if way != "own":
            assert read == (list(range(rows)),) * size, case
            assert not split_faults(reads), case
        elif rows == 2:
            assert "2 in the set" in split_faults(reads)[0].message, case
        else:
            assert sorted(chain(*read)) == list(range(rows)), case
            assert not split_faults(reads), case


def gathers_at_the_end(rank, size):
    with watched(), accelerated(rank, size) as accelerator, torch.no_grad():
        model, loader = accelerator.prepare(network(), DataLoader(numbers(23), 4))
        model.eval()
        own = torch.cat([batch for _, batch in loader])
        gathers = accelerator.gather, accelerator.gather_for_metrics
        return [sorted(gather(own).tolist()) for gather in gathers]


@pytest.mark.parametrize("size", [2, 3])
def test_one_gather_after_the_loop_has_every_row_once(ranks, size):
    assert ranks.agreed(size, lambda rank: gathers_at_the_end(rank, size)) == [[*range(23)]] * 2


def passes(rank):
    found = []
    with accelerated(rank, 2) as accelerator, logged() as warnings:
        config = accelerator.dataloader_config
        for config.split_batches in (False, True):
            for config.dispatch_batches in (False, True):
                for loader in (
                    DataLoader(numbers(23), 4),
                    DataLoader(numbers(23), 4, shuffle=True),
                    DataLoader(Stream(range(23)), 4),
                ):
                    prepared = accelerator.prepare(loader)
                    found += [
                        validate(nn.Identity(), prepared, ROWS, presharded=presharded)
                        for presharded in (None, True)
                    ]
    return found, warnings


def test_validate_takes_a_prepared_loader(ranks):
    assert ranks.agreed(2, passes) == ([scores_of(range(23))] * 24, [])
