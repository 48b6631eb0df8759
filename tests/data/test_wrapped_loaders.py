"""A loader is held to the same rules inside any wrapper, and our advice about it is sound."""

import random
from itertools import chain, cycle, islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ray_syncval import RankError
from tests.data.wrappers import WRAPPERS, Holder, outcome, padded, scored
from tests.helpers import Stream, numbers, scores_of

DATA = numbers(23)
ALL = scores_of(range(23))
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@wrappers
def test_padding_is_refused_and_the_advice_gives_every_row_once(ranks, wrap):
    def job(rank, **options):
        return scored(wrap(DataLoader(DATA, 4, sampler=padded(23, rank, 2))), **options)

    assert "Pass presharded=False if every rank reads all" in ranks.refusal(2, job)
    message = ranks.refusal(2, lambda rank: job(rank, presharded=True))
    assert "24 rows from a dataset of 23" in message and "padding" in message
    assert "whole dataset" in message and "presharded=False" in message
    assert outcome(ranks, 2, lambda _: scored(wrap(DataLoader(DATA, 4)), presharded=False)) == (
        ALL,
        [],
    )


@wrappers
def test_exact_shares_are_confirmed(ranks, wrap):
    def job(rank):
        return scored(wrap(DataLoader(DATA, 4, sampler=range(rank, 23, 2))), presharded=True)

    assert outcome(ranks, 2, job) == (ALL, [])


@wrappers
def test_drop_last_is_refused_in_shares_and_told_in_the_whole(ranks, wrap):
    def share(rank):
        loader = DataLoader(DATA, 4, sampler=range(rank, 23, 2), drop_last=True)
        return scored(wrap(loader), presharded=True)

    assert "Set drop_last=False" in ranks.refusal(2, share)
    scores, [warning] = outcome(
        ranks, 2, lambda _: scored(wrap(DataLoader(DATA, 4, drop_last=True)), presharded=False)
    )
    assert scores == scores_of(range(20)) and "Set drop_last=False" in warning


def test_drop_last_that_drops_nothing_is_no_fault(ranks):
    def job(rank):
        loader = DataLoader(numbers(16), 4, sampler=range(rank, 16, 2), drop_last=True)
        return scored(Holder(loader), presharded=True)

    assert outcome(ranks, 2, job) == (scores_of(range(16)), [])


@pytest.mark.parametrize("persistent", [False, True])
def test_indices_are_seen_though_workers_fetch_ahead(ranks, persistent):
    def job(rank, rows):
        loader = DataLoader(DATA, 4, sampler=rows, num_workers=1, persistent_workers=persistent)
        scored(Holder(loader), presharded=True)
        return scored(Holder(loader), presharded=True)

    assert outcome(ranks, 2, lambda rank: job(rank, range(rank, 23, 2))) == (ALL, [])
    assert "padding" in ranks.refusal(2, lambda rank: job(rank, padded(23, rank, 2)))


def test_an_iterator_whose_workers_began_before_the_pass(ranks):
    def job(rank):
        batches = iter(DataLoader(DATA, 2, sampler=range(rank, 23, 2), num_workers=1))
        return scored(islice(batches, 3), presharded=True)

    scores, [warning] = outcome(ranks, 2, job)
    assert scores == scores_of(range(12)) and "12 rows from a dataset of 23" in warning


class ShuffledStream(Stream):
    def __iter__(self):
        rows = list(super().__iter__())
        return iter(random.sample(rows, len(rows)))


@pytest.mark.parametrize("stream", [Stream, ShuffledStream])
@pytest.mark.parametrize("wrap", [Holder, lambda loader: loader], ids=["wrapped", "bare"])
def test_workers_that_replay_are_refused_and_both_fixes_work(ranks, stream, wrap):
    def job(rank, workers=2, by_worker=False):
        loader = DataLoader(stream(range(rank, 23, 2), by_worker), 4, num_workers=workers)
        return scored(wrap(loader), presharded=True, expected_rows=23)

    assert "get_worker_info(), or set num_workers to 0 or 1" in ranks.refusal(2, job)
    assert outcome(ranks, 2, lambda rank: job(rank, by_worker=True)) == (ALL, [])
    assert outcome(ranks, 2, lambda rank: job(rank, workers=1)) == (ALL, [])


def test_workers_whose_first_batches_are_equal_are_not_taken_for_replays(ranks):
    rows = [0, 0, 0, 0, 1, 2, 3, 4]

    def job(rank):
        return scored(DataLoader(Stream(rows, True), 2, num_workers=2), presharded=False)

    assert outcome(ranks, 2, job) == (scores_of(rows), [])


class NoisyStream(Stream):
    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return ((random.random(), row) for _, row in super().__iter__())


def test_replays_behind_a_random_transform_show_in_the_count(ranks):
    def job(rank, by_worker=False):
        return scored(DataLoader(NoisyStream(range(7), by_worker), 2, num_workers=2))

    _, [warning] = outcome(ranks, 1, job)
    assert "14 rows from a dataset whose length is 7" in warning and "get_worker_info" in warning
    scores, warnings = outcome(ranks, 1, lambda rank: job(rank, True))
    assert (scores["rows"], warnings) == (ALL["rows"][:7], [])


def test_copies_are_refused_though_each_rank_shuffles_its_own_way(ranks):
    def job(rank, **options):
        return scored(Holder(DataLoader(DATA, 4, shuffle=True)), **options)

    assert "Pass presharded=False" in ranks.refusal(2, lambda rank: job(rank, presharded=True))
    assert "seed it alike" in ranks.refusal(2, lambda rank: job(rank, presharded=False))

    def seeded(rank):
        torch.manual_seed(0)
        return job(rank, presharded=False)

    assert outcome(ranks, 2, seeded) == (ALL, [])


def test_a_wrapper_that_takes_the_padding_out_is_not_refused(ranks):
    def job(rank, **options):
        def batches():
            left = len(range(rank, 23, 2))
            for inputs, target in DataLoader(DATA, 4, sampler=padded(23, rank, 2)):
                yield inputs[:left], target[:left]
                left -= len(target)

        return scored(batches(), presharded=True, **options)

    scores, [warning] = outcome(ranks, 2, job)
    assert scores == ALL and "23 rows" in warning
    assert outcome(ranks, 2, lambda rank: job(rank, expected_rows=23)) == (ALL, [])


def test_a_wrapper_that_fills_up_the_last_batch_is_counted_by_its_targets(ranks):
    def job(rank, **options):
        loader = DataLoader(DATA, 4, sampler=range(rank, 23, 2))
        full = ([column[torch.arange(4) % len(column)] for column in batch] for batch in loader)
        return scored(full, presharded=True, **options)

    _, [warning] = outcome(ranks, 2, job)
    assert "24 rows" in warning
    assert "gave 24 rows" in ranks.refusal(2, lambda rank: job(rank, expected_rows=23))


def test_a_wrapper_that_stops_early_is_told(ranks):
    def job(rank):
        return scored(islice(DataLoader(DATA, 4, sampler=range(rank, 23, 2)), 2), presharded=True)

    scores, [warning] = outcome(ranks, 2, job)
    assert scores == scores_of(range(16)) and "16 rows from a dataset of 23" in warning


def test_loaders_that_are_chained_are_each_checked(ranks):
    def job(rank, split):
        parts = Subset(DATA, range(12)), Subset(DATA, range(12, 23))
        loaders = [DataLoader(part, 4, sampler=split(len(part), rank)) for part in parts]
        return scored(chain(*loaders), presharded=True)

    assert outcome(ranks, 2, lambda r: job(r, lambda n, rank: range(rank, n, 2))) == (ALL, [])
    message = ranks.refusal(2, lambda r: job(r, lambda n, rank: padded(n, rank, 2)))
    assert "12 rows from a dataset of 11" in message


def test_loaders_that_are_not_the_data_may_pad(ranks):
    def job(rank):
        def other():
            return DataLoader(numbers(3), 4, sampler=DistributedSampler(numbers(3)))

        loader = DataLoader(DATA, 4, sampler=range(rank, 23, 2))
        batches = (batch for batch, _ in zip(loader, cycle(other())))
        return scored(batches, presharded=True, step=lambda _, batch: list(other()) and batch)

    assert outcome(ranks, 2, job) == (ALL, [])


def test_torch_and_the_loaders_generator_are_left_as_they_were():
    before, generator = dict(vars(_BaseDataLoaderIter)), torch.Generator()
    state = generator.get_state()
    data = Holder(DataLoader(DATA, 4, shuffle=True, generator=generator))
    assert scored(data) == (ALL, [])
    with pytest.raises(RankError, match="ZeroDivisionError"):
        scored(data, step=lambda *_: 1 / 0)
    assert dict(vars(_BaseDataLoaderIter)) == before
    assert torch.equal(generator.get_state(), state)
