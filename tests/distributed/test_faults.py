"""Real processes that raise, exit, are killed or stay away. The pool fails any test that hangs."""

import gc
import itertools
import os
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, default_collate

from ray_syncval import Collect, SyncValError, reduce_metrics, validate
from ray_syncval._base.libraries import replaced
from ray_syncval._distributed import roster
from ray_syncval._ray.context import current_context
from tests.helpers import LOSS, ROWS, class_loader, logged, network, numbers, scores_of, train_step
from tests.pool import Died, Raised, despite_stalls


def score(**options):
    return validate(nn.Identity(), DataLoader(numbers(12), 2), ROWS, **options)


def endless(rank):
    """A share that a rank leaves only if it hears of another's failure."""
    return ((torch.tensor([rank]), torch.tensor([i])) for i in itertools.count())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def messages_of(outcomes, *ranks):
    assert all(isinstance(outcomes[r], Raised) and outcomes[r].ours for r in ranks), outcomes
    return [outcomes[rank].message for rank in ranks]


@pytest.mark.parametrize("where", ["loader", "model", "metric"])
def test_an_error_in_rank_1_s_second_batch_reaches_all_and_the_group_lives_on(ranks, where):
    def job(rank):
        def trap(place, target):
            if place == where and 8 in target:  # Batch 4 of 6, on 3 ranks.
                raise ValueError("bad row")

        def collate(rows):
            trap("loader", [target for _, target in rows])
            return default_collate(rows)

        model = nn.Identity()
        with pytest.raises(SyncValError) as caught:
            validate(
                model,
                DataLoader(numbers(12), 2, collate_fn=collate),
                {"m": lambda output, target: trap("metric", target) or output},
                step=lambda _, batch: trap("model", batch[1]) or batch,
            )
        total = torch.ones(())
        dist.all_reduce(total)
        return str(caught.value), model.training, total.item(), score()

    message, *afterwards = ranks.agreed(3, job)
    assert "failed on rank 1: " in message and "ValueError: bad row" in message
    assert afterwards == [True, 3, scores_of(range(12))]


def test_an_error_stops_the_other_ranks_in_the_middle_of_their_work(ranks):
    def job(rank):
        return validate(nn.Identity(), ["text"] if rank else endless(rank), ROWS, presharded=True)

    assert "rank 1: A batch is a str" in ranks.refusal(2, job)


def test_an_error_in_collect_s_compute_reaches_all(ranks):
    metrics = {"m": Collect(lambda output, _: output, compute=lambda items: 1 / 0)}
    message = ranks.refusal(
        2, lambda rank: validate(nn.Identity(), DataLoader(numbers(4)), metrics)
    )
    assert "rank 0: Metric 'm': ZeroDivisionError" in message


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rank: {"ab"[rank]: nn.L1Loss()}, "rank 1: b (L1Loss"),
        (lambda rank: {"a": nn.MSELoss() if rank else nn.L1Loss()}, "rank 1: a (MSELoss"),
        (lambda rank: {"a": nn.NLLLoss(torch.tensor([1, 2, 3.0 + rank]))}, "weights and options"),
    ],
)
def test_different_metrics_are_refused(ranks, make, words):
    message = ranks.refusal(2, lambda rank: validate(network(), class_loader(8), make(rank)))
    assert "different metrics" in message and words in message


def test_different_calls_are_named_and_the_group_lives_on(ranks):
    def job(rank):
        with pytest.raises(SyncValError) as caught:
            reduce_metrics({"text": "x" * 10_000}) if rank == 1 else score()
        return str(caught.value), score()

    message, scores = ranks.agreed(3, job)
    assert "ranks 0 and 2: validate; rank 1: reduce_metrics" in message
    assert scores == scores_of(range(12))


@pytest.mark.parametrize("first_call", [True, False])
def test_a_rank_that_skips_the_call_is_logged_then_named(doomed, first_call):
    def job(rank):
        roster.WARN_EVERY_S = 0.25
        if not first_call:
            score()
        dist.barrier()
        if rank == 1:
            return None
        with despite_stalls(1), logged() as messages, pytest.raises(SyncValError) as caught:
            score(timeout=0.6)
        with pytest.raises(SyncValError, match=r"after an earlier failure.*rank 1"):
            score()
        # As at exit, which must not wait for the pending collective.
        current_context().connection.close()
        gc.collect(0)
        return str(caught.value), messages

    outcomes = doomed.run(3, job)
    for error, _ in outcomes[::2]:
        assert "timed out after 0.6 s waiting for rank 1." in error
    assert any("s for rank 1." in line for _, lines in outcomes[::2] for line in lines)


def test_a_rank_that_goes_on_to_backward_is_named(doomed):
    def job(rank):
        model = nn.parallel.DistributedDataParallel(network())
        reduce_metrics({})
        if rank == 0:
            with pytest.raises(SyncValError) as caught:
                reduce_metrics({"loss": 1.0}, timeout=0.2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train_step(model, optimizer, *class_loader(4).dataset.tensors)
        return None if rank else str(caught.value)

    assert "waiting for rank 1" in doomed.run(2, job)[0]


@pytest.mark.parametrize(
    ("victim", "end", "code"), [(1, kill, -9), (0, kill, -9), (2, lambda: os._exit(0), 0)]
)
def test_a_rank_that_dies_in_a_pass_is_named_long_before_the_timeout(doomed, victim, end, code):
    def job(rank):
        def step(model, batch):
            dist.barrier()
            return end() if rank == victim else batch

        with despite_stalls(1):
            return validate(nn.Identity(), DataLoader(numbers(3)), ROWS, step=step)

    outcomes = doomed.outcomes(3, job)
    assert outcomes[victim] == Died(code)
    for message in messages_of(outcomes, *{0, 1, 2} - {victim}):
        assert f"rank {victim} " in message and "exited or was killed" in message


def test_a_rank_that_dies_before_its_first_call_is_named(doomed):
    def job(rank):
        dist.barrier()
        return kill() if rank else score(timeout=0.2)

    assert "waiting for rank 1" in messages_of(doomed.outcomes(2, job), 0)[0]


def test_sys_exit_in_a_pass_stops_the_others_in_the_middle_of_their_work(doomed):
    def job(rank):
        def step(model, batch):
            return sys.exit(3) if rank else batch

        return validate(nn.Identity(), endless(rank), ROWS, step=step, presharded=True)

    outcomes = doomed.outcomes(2, job)
    assert outcomes[1] == Died(3)
    assert "rank 1 was interrupted by SystemExit" in messages_of(outcomes, 0)[0]


def test_a_pass_cut_short_by_a_lost_store_gives_no_score(doomed):
    def lost(*_):
        raise dist.DistNetworkError("Broken pipe")

    def without_store(self, turn, look=roster.Roster.alarmed):
        with replaced(self._store, ask=lost):
            return look(self, turn)

    def job(rank):
        score()
        if rank:  # As when the launcher that hosts the store dies, and the ranks live on.
            roster.Roster.alarmed = without_store
        data = endless(rank) if rank else list(DataLoader(numbers(2)))
        return validate(nn.Identity(), data, ROWS, presharded=True)

    assert "stopped early on rank 1" in doomed.refusal(2, job)


def test_an_error_inside_a_sharded_forward_is_fatal_and_names_its_rank(doomed):
    def job(rank):
        from torch.distributed.fsdp import fully_shard

        def step(model, batch):
            return model(batch[0] * (1 / (1 - rank))), batch[1]

        model = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
        with pytest.raises(SyncValError) as caught:
            validate(model, class_loader(8), LOSS, step=step)
        return kill() if rank else str(caught.value)

    message, _ = doomed.outcomes(2, job)
    assert message.startswith("Rank 1 failed inside a sharded model, which is fatal: ZeroDivision")


def test_a_loader_worker_does_not_hang_on_the_channel_of_an_earlier_run(doomed):
    def job(rank):
        gc.disable()
        with suppress(SyncValError):  # Its traceback holds the channel in a cycle.
            validate(nn.Identity(), [None], ROWS)
        current_context().connection.close()
        loader = DataLoader(numbers(4), num_workers=1, worker_init_fn=lambda _: gc.collect())
        return validate(nn.Identity(), loader, ROWS)

    assert doomed.agreed(2, job) == scores_of(range(4))


def test_a_slow_rank_is_waited_for(ranks):
    def job(rank):
        score()
        time.sleep(0.3 * rank)
        return score()

    assert ranks.agreed(2, job) == scores_of(range(12))
