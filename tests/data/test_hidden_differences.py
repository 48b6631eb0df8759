"""Ranks whose data differs, or overlaps, in ways that indices and labels do not show."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from ray_syncval import Sum, validate
from tests.data.wrappers import outcome, scored
from tests.helpers import ROWS, Stream, logged, numbers, scores_of


class Own:
    def __init__(self, rows):
        self.rows = torch.tensor(rows)


class Opaque:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows


BATCHES = {
    "text": lambda rows: ([f"row {row}" for row in rows], torch.zeros(len(rows))),
    "bytes": lambda rows: (np.array([b"%d" % row for row in rows]), torch.zeros(len(rows))),
    "own class": Own,
}


def count(rows, collate, **options):
    loader = DataLoader(list(rows), 2, collate_fn=collate)
    metrics = {"rows": Sum(lambda *_: 2)}
    return validate(nn.Identity(), loader, metrics, step=lambda _, b: (b, b), **options)["rows"]


@pytest.mark.parametrize("kind", BATCHES)
def test_shares_and_copies_are_told_apart(ranks, kind):
    def halves(rank, **options):
        return count(range(rank, 8, 2), BATCHES[kind], **options)

    assert ranks.run(2, lambda rank: halves(rank, presharded=True)) == [8, 8]
    assert "hold different validation data" in ranks.refusal(2, halves)
    copies = ranks.refusal(2, lambda _: count(range(8), BATCHES[kind], presharded=True))
    assert "would count 2 times" in copies


def test_the_same_files_in_each_nodes_own_directory_are_the_same_data(ranks):
    def job(rank):
        return count(range(8), lambda rows: [f"/node{rank}/{row}.png" for row in rows])

    assert ranks.run(2, job) == [8, 8]


def test_batches_that_cannot_be_compared_get_a_warning(ranks):
    def job(rank):
        with logged() as messages:
            count(range(8), Opaque)
        return sum("cannot check" in message for message in messages)

    assert ranks.run(2, job) == [1, 0]


def padded():
    return DataLoader(numbers(5), sampler=DistributedSampler(numbers(5)))


HIDDEN_PADDING = {
    "generator": lambda: (batch for batch in padded()),
    "iterator": lambda: iter(padded()),
    "subset": lambda: DataLoader(Subset(numbers(5), list(padded().sampler))),
}


@pytest.mark.parametrize("kind", HIDDEN_PADDING)
def test_padding_behind_presharded_is_refused(ranks, kind):
    def job(rank):
        return validate(nn.Identity(), HIDDEN_PADDING[kind](), ROWS, presharded=True)

    assert "would count twice" in (message := ranks.refusal(2, job)) or "repeats or" in message


def test_equal_shares_that_drop_a_row_get_a_warning(ranks):
    def job(rank):
        loader = DataLoader(numbers(5), sampler=range(2 * rank, 2 * rank + 2))
        with logged() as messages:
            validate(nn.Identity(), loader, ROWS, presharded=True)
        return sum("take 4 rows from a dataset of 5" in message for message in messages)

    assert ranks.run(2, job) == [1, 0]


@pytest.mark.parametrize(("row", "batch"), [(13, 4), (22, 6)])
def test_datasets_that_begin_alike_and_differ_later_are_refused(ranks, row, batch):
    def job(rank):
        data = numbers(23)
        data.tensors[0][row] += rank
        return scored(DataLoader(data, 4))

    assert f"the rows of batch {batch} (on rank 1" in ranks.refusal(2, job)


def test_only_a_loaders_first_pass_loads_more_than_one_batch_of_other_ranks(ranks):
    def job(rank):
        loads = []

        def collate(rows):
            loads[-1] += 1
            return torch.utils.data.default_collate(rows)

        loader = DataLoader(numbers(40), 2, collate_fn=collate)
        for fresh in (False, False, rank == 0):
            loads.append(0)
            data = DataLoader(numbers(40), 2, collate_fn=collate) if fresh else loader
            assert scored(data) == (scores_of(range(40)), [])
        return loads

    first, second, third = map(sum, zip(*ranks.run(2, job), strict=True))
    assert (first, second, third) == (23, 21, 23)


class Sized(Stream):
    def __len__(self):
        return 1200


# Each makes a loader over some of 1200 rows, and gives the options that confirm that total.
WITHOUT_INDICES = {
    "stream": lambda rows: (DataLoader(Stream(rows), 50), {"expected_rows": 1200}),
    "stream with a length": lambda rows: (DataLoader(Sized(rows), 50), {}),
    "own dataset": lambda rows: (
        DataLoader(TensorDataset(*numbers(1200)[rows]), 50),
        {"expected_rows": 1200},
    ),
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("make", WITHOUT_INDICES.values(), ids=WITHOUT_INDICES)
def test_shares_of_unseeded_shuffles_are_told_though_their_total_is_right(ranks, make, size):
    def job(rank, seed, kinds=1200):
        rows = random.Random(seed).sample(range(1200), 1200)[rank::size]
        loader, options = make([row % kinds for row in rows])
        return scored(loader, presharded=True, **options)

    _, [warning] = outcome(ranks, size, lambda rank: job(rank, rank))
    assert "overlapping-shares" in warning
    assert outcome(ranks, size, lambda rank: job(rank, 0)) == (scores_of(range(1200)), [])
    for kinds in (3, 600, 1150):  # Rows that are equal by nature.
        assert not outcome(ranks, size, lambda rank, kinds=kinds: job(rank, 0, kinds))[1]


def test_ranks_that_all_take_rank_0_s_share_are_refused_though_the_total_is_right(ranks):
    def job(rank):
        loader = DataLoader(numbers(24), 4, sampler=range(0, 24, 2))
        return scored(loader, presharded=True, expected_rows=24)

    assert "24 rows from a dataset of 24, of which 12 differ" in ranks.refusal(2, job)


def test_a_sound_loader_does_not_vouch_for_one_that_is_read_beside_it(ranks):
    def job(rank, count):
        sound = DataLoader(numbers(12), 4, sampler=range(rank, 12, 2))
        other = DataLoader(numbers(count), 4, sampler=[n % count for n in range(rank, 12, 2)])
        return scored((b for _, b in zip(sound, other, strict=True)), presharded=True)

    assert outcome(ranks, 2, lambda rank: job(rank, 12)) == (scores_of(range(12)), [])
    _, [warning] = outcome(ranks, 2, lambda rank: job(rank, 11))
    assert "gave 12 rows in all" in warning


def test_a_wrapper_that_cuts_the_last_batch_short_is_not_vouched_for_by_its_loader(ranks):
    def job(rank, **options):
        loader = DataLoader(numbers(23), 4, sampler=range(rank, 23, 2))
        even = ([column[: len(column) // 2 * 2] for column in batch] for batch in loader)
        return scored(even, presharded=True, **options)

    _, [warning] = outcome(ranks, 2, job)
    assert "gave 22 rows in all" in warning
    assert "gave 22 rows, but" in ranks.refusal(2, lambda rank: job(rank, expected_rows=23))


@pytest.mark.parametrize("seeded", [False, True])
def test_overlap_shows_in_rows_of_text(ranks, seeded):
    def job(rank):
        rows = random.Random(0 if seeded else rank).sample(range(40), 40)[rank::2]
        loader = DataLoader([{"text": f"row {row}", "label": "yes"} for row in rows], 4)
        options = {"step": lambda _, batch: (batch, batch), "expected_rows": 40}
        return scored(loader, {"count": Sum(lambda *_: 4)}, presharded=True, **options)

    assert len(outcome(ranks, 2, job)[1]) == (not seeded)
