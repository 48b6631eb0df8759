"""Every kind of data gives each row once, or is refused."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)
from torchmetrics.classification import MulticlassF1Score

from ray_syncval import Collect, Mean, Sum, validate
from tests.helpers import ROWS, Stream, cross_entropy, logged, numbers, scores_of

DATA = numbers(11)
ALL = range(11)


def score(data, **options):
    return validate(nn.Identity(), data, ROWS, **options)


class Shuffled:
    """A user's own sampler, which draws from torch's generator."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[i] for i in torch.randperm(len(self.items)))


class OneList:
    """A batch sampler that fills the same list again and again."""

    def __iter__(self):
        batch = []
        for start in range(0, 10, 2):
            batch[:] = start, start + 1
            yield batch


LOADERS = {
    "plain": (lambda: DataLoader(DATA, 2), ALL),
    "shuffled with each rank's own seed": (lambda: DataLoader(DATA, 2, shuffle=True), ALL),
    "padded": (lambda: DataLoader(DATA, 2, sampler=DistributedSampler(DATA)), ALL),
    "cut short": (lambda: DataLoader(DATA, sampler=DistributedSampler(DATA, drop_last=True)), ALL),
    "fewer batches than ranks": (lambda: DataLoader(numbers(2)), range(2)),
    "a fifth of the rows": (
        lambda: DataLoader(numbers(25), 2, sampler=SubsetRandomSampler([20, 0, 5, 15, 10])),
        range(0, 25, 5),
    ),
    "own sampler": (lambda: DataLoader(DATA, 2, sampler=Shuffled([7, 1, 3, 9])), [1, 3, 7, 9]),
    "own batch sampler": (
        lambda: DataLoader(DATA, batch_sampler=Shuffled([[8], [4, 0, 2], [1, 9], [5]])),
        [0, 1, 2, 4, 5, 8, 9],
    ),
    "a batch sampler that reuses its list": (
        lambda: DataLoader(DATA, batch_sampler=OneList()),
        range(10),
    ),
    "a dataset that batches itself": (
        lambda: DataLoader(DATA, None, sampler=BatchSampler(DistributedSampler(DATA), 2, False)),
        ALL,
    ),
    "a list of batches": (lambda: list(DataLoader(DATA, 2)), ALL),
}


@pytest.mark.parametrize(("make", "rows"), LOADERS.values(), ids=LOADERS)
def test_each_row_counts_once(ranks, make, rows):
    assert ranks.agreed(3, lambda rank: score(make())) == scores_of(rows)


def test_padding_does_not_count_a_bad_row_twice(ranks):
    data = TensorDataset(torch.tensor([10.0, 0, 0, 0, 0]), torch.zeros(5))

    def job(rank):
        loader = DataLoader(data, sampler=DistributedSampler(data, shuffle=False))
        return validate(nn.Identity(), loader, {"loss": nn.L1Loss()})

    assert ranks.agreed(2, job) == {"loss": 2.0}


def test_the_work_is_shared(ranks):
    def job(rank):
        seen = []
        score(DataLoader(numbers(12), 2), step=lambda _, batch: seen.append(batch[1]) or batch)
        return torch.cat(seen).tolist()

    shares = ranks.run(3, job)
    assert sorted(row for share in shares for row in share) == list(range(12))
    assert [len(share) for share in shares] == [4, 4, 4]


def test_the_bits_are_the_same_on_1_to_4_ranks(ranks):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(101, 3, generator=generator, dtype=torch.float64)
    target = torch.randint(3, (101,), generator=generator)
    metrics = {
        "loss": nn.CrossEntropyLoss(),
        "weighted": nn.CrossEntropyLoss(torch.tensor([0.1, 3, 7], dtype=torch.float64)),
        "wild": Sum(lambda output, _: output**21),
        "mean": Mean(lambda output, _: output.mean(), weight=lambda _, target: len(target)),
        "f1": MulticlassF1Score(3),
    }

    def job(rank):
        loader = DataLoader(TensorDataset(logits, target), 7, shuffle=True)
        return validate(nn.Identity(), loader, metrics)

    results = [ranks.agreed(size, job) for size in (1, 2, 3, 4)]
    assert results == [results[0]] * 4
    assert results[0]["loss"] == pytest.approx(cross_entropy(logits, target), rel=1e-14)


@pytest.mark.parametrize("size", [1, 3])
def test_drop_last_drops_the_same_rows_and_warns_once(ranks, size):
    def job(rank):
        loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA), drop_last=True)
        with logged() as messages:
            return [score(loader), score(loader)], messages

    results, messages = zip(*ranks.run(size, job), strict=True)
    assert results == ([scores_of(range(8))] * 2,) * size
    [message] = [message for each in messages for message in each]
    assert "last 3 of its 11 rows" in message


def test_workers_and_collate_are_kept_and_persistent_workers_persist(ranks):
    def collate(rows):
        return [torch.utils.data.get_worker_info().seed] * len(rows), [int(t) for _, t in rows]

    def job(rank):
        loader = DataLoader(DATA, 2, num_workers=1, persistent_workers=True, collate_fn=collate)
        metrics = {"worker": Collect(lambda output, _: output), "rows": ROWS["rows"]}
        torch.manual_seed(0)
        first = validate(nn.Identity(), loader, metrics)
        torch.manual_seed(1)  # New workers would get another seed.
        return first, validate(nn.Identity(), loader, metrics)

    first, second = ranks.agreed(2, job)
    assert first == second and first["rows"] == list(ALL)


def _reordered(order):
    return TensorDataset(*(tensor[order] for tensor in DATA.tensors))


DISAGREEMENTS = {
    "an unseeded random_split": (
        lambda rank: DataLoader(random_split(DATA, [6, 5])[0], 2),
        "the indices of a Subset",
    ),
    "an unseeded split by hand": (
        lambda rank: DataLoader(_reordered(torch.randperm(11)[:6]), 2),
        "the rows of the first batch (on rank 1",
    ),
    "lengths": (lambda rank: DataLoader(numbers(5 + rank)), "length (rank 0: 5; rank 1: 6)"),
    "batch sizes": (lambda rank: DataLoader(DATA, 2 + rank), "the batch size"),
    "samplers": (lambda rank: DataLoader(DATA, sampler=ALL[rank::2]), "the sampler's rows"),
    "lists": (lambda rank: list(DataLoader(_reordered(ALL[rank:10:2]))), "batches that they read"),
    "kinds": (lambda rank: list(DataLoader(DATA)) if rank else DataLoader(DATA), "how the data"),
}


@pytest.mark.parametrize(("make", "words"), DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_ranks_that_hold_different_data_are_told_how(ranks, make, words):
    message = ranks.refusal(2, lambda rank: score(make(rank)))
    assert words in message and "random_split" in message and "presharded=True" in message


@pytest.mark.parametrize("seedable", [True, False])
def test_random_transforms_pass_but_warn_if_they_hide_the_rows(ranks, seedable):
    def job(rank):
        noise = random if seedable else random.Random()
        random.seed(rank)

        def collate(rows):
            return torch.tensor([noise.random() for _ in rows]), [int(t) for _, t in rows]

        with logged() as messages:
            return score(DataLoader(DATA, 2, collate_fn=collate))["rows"], messages

    rows, messages = ranks.run(2, job)[0]
    assert rows == list(ALL)
    assert ["changes each time" in message for message in messages] == ([] if seedable else [True])


OWN_SHARES = {
    "loaders": lambda rank: DataLoader(Subset(DATA, [range(5), [], range(5, 7)][rank]), 2),
    "samplers": lambda rank: DataLoader(DATA, 2, sampler=range(7)[3 * rank : 3 * rank + 3]),
    "streams": lambda rank: DataLoader(Stream([range(6), [6], []][rank]), 2),
    "generators": lambda rank: (b for b in DataLoader(Stream([[], range(4), [4, 5, 6]][rank]), 3)),
    "a DistributedSampler": lambda rank: DataLoader(DATA, sampler=DistributedSampler(range(7))),
}


@pytest.mark.parametrize("make", OWN_SHARES.values(), ids=OWN_SHARES)
def test_presharded_data_is_scored_where_it_is(ranks, make):
    assert ranks.agreed(3, lambda rank: score(make(rank), presharded=True)) == scores_of(range(7))


def test_a_whole_stream_is_dealt(ranks):
    found = ranks.agreed(2, lambda rank: score(DataLoader(Stream(range(7)), 2), presharded=False))
    assert found == scores_of(range(7))


def test_a_stream_that_splits_itself_between_workers(ranks):
    def job(rank):
        loader = DataLoader(Stream(range(7), by_worker=True), 2, num_workers=2)
        scores = score(loader, presharded=False)
        return {**scores, "rows": sorted(scores["rows"])}

    assert ranks.agreed(2, job) == scores_of(range(7))


MISCOUNTS = {
    "a stream that does not say": (lambda r: DataLoader(Stream(range(7))), None, "Pass presharded"),
    "a whole stream as a share": (lambda r: DataLoader(Stream(range(7))), True, "count 2 times"),
    "a whole loader as a share": (lambda r: DataLoader(DATA, 2, True), True, "count 2 times"),
    "a share as the whole": (lambda r: DataLoader(Stream(ALL[r::2])), False, "they read"),
    "padded shares": (
        lambda r: DataLoader(DATA, 2, sampler=list(DistributedSampler(DATA))),
        True,
        "take 12 rows from a dataset of 11",
    ),
    "shares with drop_last": (
        lambda r: DataLoader(DATA, 4, sampler=ALL[r::2], drop_last=True),
        True,
        "Set drop_last=False",
    ),
    "workers that each read all": (
        lambda r: DataLoader(Stream(range(7)), 2, num_workers=2),
        False,
        "get_worker_info",
    ),
    "no rows": (lambda r: DataLoader(numbers(0)), None, "no batch on any rank"),
}


@pytest.mark.parametrize(("make", "presharded", "words"), MISCOUNTS.values(), ids=MISCOUNTS)
def test_data_that_would_be_miscounted_is_refused(ranks, make, presharded, words):
    assert words in ranks.refusal(2, lambda rank: score(make(rank), presharded=presharded))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_loss_is_the_mean_over_tokens(ranks, batch_size):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 5, 20, generator=generator, dtype=torch.float64)
    target = torch.randint(5, (4, 20), generator=generator)
    scored = torch.arange(20) < torch.tensor([[1], [2], [9], [20]])
    data = TensorDataset(logits, target.masked_fill(~scored, -100))
    metrics = {
        "module": nn.CrossEntropyLoss(),
        "function": Mean(nn.functional.cross_entropy, weight=lambda _, t: (t != -100).sum()),
    }
    found = ranks.agreed(
        2, lambda r: validate(nn.Identity(), DataLoader(data, batch_size), metrics)
    )
    expected = cross_entropy(logits.transpose(1, 2)[scored], target[scored])
    assert found == pytest.approx({"module": expected, "function": expected}, rel=1e-14)


def test_ragged_dict_batches_reach_step_unchanged_and_collect_keeps_their_order(ranks):
    rows = [{"text": f"row {i}", "ids": torch.arange(i)} for i in range(7)]

    def job(rank):
        def collate(rows):
            return {key: [row[key] for row in rows] for key in rows[0]}

        return validate(
            nn.Identity(),
            DataLoader(rows, 2, shuffle=True, collate_fn=collate),
            {"ids": Collect(lambda ids, _: ids), "text": Collect(lambda _, text: text)},
            step=lambda model, batch: (batch["ids"], batch["text"]),
        )

    assert ranks.agreed(3, job) == {
        "ids": [list(range(i)) for i in range(7)],
        "text": [f"row {i}" for i in range(7)],
    }


def test_collect_computes_on_one_rank_and_shares_only_the_result(ranks):
    points = torch.randn(900, 8, generator=torch.Generator().manual_seed(0))

    def nearest(points):
        return np.argsort(np.linalg.norm(points - points[0], axis=1))[:5]

    def job(rank):
        calls = []

        def compute(items):
            calls.append(len(items))
            return nearest(np.stack(items))

        metrics = {"nearest": Collect(lambda output, _: output, compute=compute)}
        return validate(
            nn.Identity(), DataLoader(TensorDataset(points, points), 64), metrics
        ), calls

    expected = {"nearest": nearest(points.numpy()).tolist()}
    assert ranks.run(3, job) == [(expected, [900]), (expected, []), (expected, [])]


@pytest.mark.parametrize("fetches_batches", [False, True])
def test_random_transforms_get_the_numbers_that_a_plain_loop_gives_them(fetches_batches):
    class Noisy:
        def __len__(self):
            return 7

        def __getitem__(self, row):
            return 0.0, torch.rand(())

        if fetches_batches:

            def __getitems__(self, rows):
                return [(0.0, -value) for value in torch.rand(len(rows))]

    loader = DataLoader(Noisy(), 3)
    found = score(loader)["rows"]  # It leaves the generator as it was.
    assert found == torch.cat([target for _, target in loader]).tolist()
