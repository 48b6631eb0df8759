"""Ranks whose data differs, or overlaps, in ways that indices and labels do not show."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from ray_syncval import Sum, validate
from tests.helpers import ROWS, logged, numbers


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
