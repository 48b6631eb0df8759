"""Ranks that would act on their own scores, on real ranks and without a cluster."""

import queue
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ray_syncval import reduce_metrics
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.together import Together
from tests.helpers import logged

LOSSES = [[4.0, 3, 2, 1], [4.0, 6, 9, 1], [4.0, 3, 2, 1]]  # Their mean has a plateau.


@contextmanager
def together():
    reduce_metrics({})  # As in a worker, the channel is connected before the loop.
    errors = queue.Queue()
    ranks = Together(current_context().connection.channel(), 20, errors.put, {})
    with ranks.watching(), ranks.one_plateau(lambda own: reduce_metrics({"x": own})["x"]):
        yield errors


def rates(losses, between=lambda: None, *, steps=True):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler, found = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
    for loss in losses:
        if steps:
            scheduler.step(torch.tensor(loss))
        found.append(optimizer.param_groups[0]["lr"])
        between()
    return found


def test_all_ranks_get_the_rates_of_the_mean_however_late_one_is(ranks):
    def job(rank):
        with together():
            time.sleep(1.2 * (rank == 1))
            return rates(LOSSES[rank], dist.barrier)

    assert ranks.agreed(3, job) == rates(torch.tensor(LOSSES).mean(0).tolist()) != rates(LOSSES[0])


@pytest.mark.parametrize("then", [dist.barrier, partial(reduce_metrics, {}), int])
def test_a_scheduler_that_one_rank_steps_goes_by_its_value_and_nothing_hangs(ranks, then):
    def job(rank):
        with logged() as warnings, together() as errors:
            found = rates(LOSSES[1], then, steps=rank == 0)
        return found, warnings, errors.empty()

    assert ranks.run(2, job) == [(rates(LOSSES[1]), [], True), ([1.0] * 4, [], True)]


def test_ranks_that_step_their_schedulers_at_different_points_are_told(ranks):
    def job(rank):
        with logged() as warnings, together():
            if rank:
                dist.barrier()
            found = rates(LOSSES[rank])
            if not rank:
                dist.barrier()
        return found, [each for each in warnings if "rates-differ" in each]

    first, (found, [warning]) = ranks.run(2, job)
    assert first == (rates(LOSSES[0]), []) and found == rates(LOSSES[1])
    assert "reduce_metrics" in warning


def test_sends_between_some_ranks_are_not_taken_for_a_missed_collective(ranks):
    def job(rank):
        with together() as errors:
            for peer in (0,) if rank else (1, 2):
                (dist.send if rank else dist.recv)(torch.ones(1), peer)
            time.sleep(2 * (rank == 2))  # Rank 1 waits in our call, and rank 0 inside torch.
            if rank != 1:
                (dist.send if rank else dist.recv)(torch.ones(1), 2 - rank)
            reduce_metrics({})
        return errors.empty()

    assert ranks.agreed(3, job)
