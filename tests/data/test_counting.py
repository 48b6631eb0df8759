"""Rows are counted: `expected_rows`, `max_batches`, skipped batches, and the warnings' advice."""

from itertools import cycle

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

from ray_syncval import SetupError, Sum
from ray_syncval._data.choose import check_data, share_of
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.groups import Layout
from ray_syncval._ray.context import RaySources
from tests.data.wrappers import Holder, outcome, padded, scored
from tests.helpers import Stream, numbers, scores_of

DATA = numbers(23)
ALL = scores_of(range(23))


def own_dataset(rows):
    return TensorDataset(*DATA[list(rows)])


def test_padding_over_a_subset_is_refused_and_the_advice_works(ranks):
    def part():
        return random_split(numbers(101), [11, 90], torch.Generator().manual_seed(0))[0]

    def job(rank):
        return scored(DataLoader(part(), 4, sampler=padded(11, rank, 2)), presharded=True)

    assert "12 rows from a dataset of 11" in ranks.refusal(2, job)
    whole = outcome(ranks, 2, lambda _: scored(DataLoader(part(), 4), presharded=False))
    assert whole == (scores_of(sorted(part().indices)), [])


def test_shares_that_overlap_are_refused_whatever_total_is_expected(ranks):
    def job(rank):
        loader = DataLoader(DATA, 4, sampler=[range(12), range(9, 20)][rank])
        return scored(loader, presharded=True, expected_rows=23)

    assert "23 rows from a dataset of 23, of which 20 differ" in ranks.refusal(2, job)


def test_padding_over_keys_that_are_not_numbers_is_refused(ranks):
    def job(rank):
        rows = {f"key {row}": DATA[row] for row in range(5)}
        keys = [f"key {row}" for row in padded(5, rank, 2)]
        return scored(DataLoader(rows, 2, sampler=keys), presharded=True)

    assert "6 rows from a dataset of 5" in ranks.refusal(2, job)


UNCONFIRMED = {
    "streams": lambda rank: DataLoader(Stream(range(rank, 22, 2)), 4),
    "lists": lambda rank: list(DataLoader(DATA, 4, sampler=range(rank, 22, 2))),
    "datasets of one length": lambda rank: DataLoader(own_dataset(range(rank, 22, 2)), 4),
    "datasets of two lengths": lambda rank: DataLoader(own_dataset([range(3), range(3, 22)][rank])),
    "a loader and a list": lambda rank: [] if rank else DataLoader(numbers(22), 4),
    "samplers that leave a row out": lambda rank: DataLoader(DATA, 4, sampler=range(rank, 22, 2)),
}


@pytest.mark.parametrize("make", UNCONFIRMED.values(), ids=UNCONFIRMED)
def test_a_total_that_nobody_confirms_is_told_once_until_it_is_expected(ranks, make):
    def job(rank, **options):
        passes = [scored(make(rank), presharded=True, **options) for _ in range(2)]
        return passes[1][0], passes[0][1] + passes[1][1]

    scores, [warning] = outcome(ranks, 2, job)
    assert scores == scores_of(range(22)) and "22 rows" in warning and "expected_rows" in warning
    assert outcome(ranks, 2, lambda rank: job(rank, expected_rows=22)) == (scores, [])
    ignored = outcome(ranks, 2, lambda rank: job(rank, ignore_warnings=["unconfirmed-rows"]))
    assert ignored == (scores, [])
    message = ranks.refusal(2, lambda rank: job(rank, expected_rows=23))
    assert "gave 22 rows, but expected_rows is 23" in message


def test_the_same_indices_into_each_ranks_own_dataset_are_no_overlap(ranks):
    def job(rank):
        loader = DataLoader(own_dataset(range(rank, 22, 2)), 4, sampler=range(rank, 8))
        return scored(loader, presharded=True, expected_rows=15)

    assert outcome(ranks, 2, job) == (scores_of([0, *range(2, 16)]), [])


def test_a_split_of_data_that_was_already_split_is_not_confirmed(ranks):
    def job(rank):
        loader = DataLoader(own_dataset(range(rank, 22, 2)), 4, sampler=range(rank, 11, 2))
        return scored(loader, presharded=True)

    _, [warning] = outcome(ranks, 2, job)
    assert "gave 11 rows" in warning


def test_a_stream_whose_length_is_the_total_confirms_it(ranks):
    class Sized(Stream):
        def __len__(self):
            return 23

    def job(rank):
        return scored(DataLoader(Sized(range(rank, 23, 2)), 4), presharded=True)

    assert outcome(ranks, 2, job) == (ALL, [])


def test_shares_with_equal_values_pass_once_their_total_is_expected(ranks):
    def job(rank, **options):
        return scored(DataLoader(Stream([3] * 6), 4), presharded=True, **options)

    assert "pass their total as expected_rows" in ranks.refusal(2, job)
    assert outcome(ranks, 2, lambda rank: job(rank, expected_rows=12)) == (scores_of([3] * 12), [])


WHOLE = {
    "loader": lambda **o: DataLoader(DATA, 4, **o),
    "stream": lambda **o: DataLoader(Stream(range(23)), 4, **o),
    "wrapper": lambda **o: Holder(DataLoader(DATA, 4, **o)),
    "list": lambda **o: list(DataLoader(DATA, 4, **o)),
    "dataset of batches": lambda **o: DataLoader(list(DataLoader(DATA, 4, **o)), None),
}
wholes = pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)


@wholes
def test_expected_rows_catches_drop_last_and_the_advice_works(ranks, make):
    def job(rank, drop_last=True):
        return scored(make(drop_last=drop_last), presharded=False, expected_rows=23)

    message = ranks.refusal(2, job)
    assert "gave 20 rows" in message and "drop_last=True" in message
    assert outcome(ranks, 2, lambda rank: job(rank, False)) == (ALL, [])


@wholes
@pytest.mark.parametrize(("most", "rows"), [(1, 4), (4, 16), (6, 23), (9, 23)])
def test_max_batches_scores_the_same_first_batches_at_any_world_size(ranks, make, most, rows):
    def job(rank):
        return scored(make(), presharded=False, max_batches=most, expected_rows=rows)

    for size in (1, 2, 3):
        assert outcome(ranks, size, job) == (scores_of(range(rows)), [])


def test_max_batches_undoes_shuffling_and_padding_and_does_not_reach_drop_last(ranks):
    def job(rank):
        loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA), drop_last=True)
        return scored(loader, presharded=True, max_batches=2)

    assert outcome(ranks, 3, job) == (scores_of(range(8)), [])


def test_max_batches_ends_an_endless_stream(ranks):
    def job(rank):
        return scored(cycle(DataLoader(DATA, 4)), presharded=False, max_batches=3)

    assert outcome(ranks, 2, job) == (scores_of(range(12)), [])


@wholes
def test_max_batches_is_refused_for_presharded_data(ranks, make):
    message = ranks.refusal(2, lambda _: scored(make(), presharded=True, max_batches=2))
    assert "Give every rank the whole data and pass presharded=False" in message


@pytest.mark.parametrize("option", ["max_batches", "expected_rows"])
def test_the_options_are_counts_on_which_the_ranks_agree(ranks, option):
    for bad in (0, -1, 2.0, "2", True):
        with pytest.raises(SetupError, match=f"`{option}` must be a whole number"):
            scored(DataLoader(DATA, 4), **{option: bad})
    message = ranks.refusal(2, lambda rank: scored(DataLoader(DATA, 4), **{option: 2 + rank}))
    assert f"rank 1: {option}=3" in message


def without(*unwanted):
    def collate(rows):
        kept = [row for row in rows if int(row[1]) not in unwanted]
        return default_collate(kept) if kept else None

    return collate


@pytest.mark.parametrize("kind", ["loader", "stream", "wrapper"])
@pytest.mark.parametrize("unwanted", [range(4), range(4, 9), range(20, 23)], ids=str)
def test_a_collate_may_drop_rows_or_whole_batches(ranks, kind, unwanted):
    def job(rank):
        data = WHOLE[kind](collate_fn=without(*unwanted))
        return scored(data, {"sum": Sum(lambda _, t: t)}, presharded=False, expected_rows=23)

    assert outcome(ranks, 3, job) == ({"sum": sum(range(23)) - sum(unwanted)}, [])


@wholes
def test_a_batch_that_step_skips_still_counts(ranks, make):
    def job(rank):
        options = {"step": lambda _, batch: None if 5 in batch[1] else batch, "expected_rows": 23}
        return scored(make(), presharded=False, **options)

    assert outcome(ranks, 2, job) == (scores_of([*range(4), *range(8, 23)]), [])


def test_other_rows_are_noticed_behind_a_first_batch_that_is_none(ranks):
    def job(rank):
        rows = [0, 1, 2, 3, *range(4 + rank, 12 + rank)]
        return scored(DataLoader(own_dataset(rows), 4, collate_fn=without(*range(4))))

    assert "the rows of the first batch" in ranks.refusal(2, job)


@pytest.mark.parametrize("kind", ["loader", "stream", "wrapper"])
def test_the_loaders_count_comes_before_the_targets_length(ranks, kind):
    def job(rank):
        options = {"step": lambda _, b: (b[0], b[1].repeat(5)), "expected_rows": 23}
        return scored(WHOLE[kind](), {"n": Sum(lambda o, _: len(o))}, presharded=False, **options)

    assert outcome(ranks, 2, job) == ({"n": 23}, [])


@pytest.mark.parametrize("expected", [None, 23])
def test_rows_that_cannot_be_counted_are_told_and_the_advice_works(ranks, expected):
    def job(rank, target, expected):
        loader = DataLoader(DATA, 4, sampler=range(rank, 23, 2))
        batches = [{"x": x, "y": y, "table": torch.zeros(9)} for x, y in loader]
        options = {"step": lambda _, b: (b["x"], target(b)), "expected_rows": expected}
        return scored(batches, {"n": Sum(lambda o, _: len(o))}, presharded=True, **options)

    scores, [warning] = outcome(ranks, 2, lambda rank: job(rank, lambda b: 0.5, expected))
    assert scores == {"n": 23} and "cannot be counted" in warning and "one item for each" in warning
    assert outcome(ranks, 2, lambda rank: job(rank, lambda b: b["y"], 23)) == ({"n": 23}, [])


REPLACING = {
    "weighted": lambda g: WeightedRandomSampler([1.0] * 23, 23, generator=g),
    "random": lambda g: RandomSampler(DATA, replacement=True, generator=g),
    "own": lambda g: torch.randint(23, (23,), generator=g).tolist(),
}


@pytest.mark.parametrize("wrap", [Holder, lambda loader: loader], ids=["wrapped", "bare"])
@pytest.mark.parametrize("sampler", REPLACING.values(), ids=REPLACING)
def test_a_sampler_with_replacement_gives_its_rows_and_one_warning(ranks, sampler, wrap):
    def job(rank):
        loader = DataLoader(DATA, 4, sampler=sampler(torch.Generator().manual_seed(0)))
        passes = [scored(wrap(loader), presharded=False) for _ in range(2)]
        return passes[1][0], passes[0][1] + passes[1][1]

    scores, [warning] = outcome(ranks, 2, job)
    assert scores == scores_of(sorted(sampler(torch.Generator().manual_seed(0))))
    assert "repeats rows" in warning and "remove the sampler" in warning
    assert (
        outcome(ranks, 2, lambda _: scored(wrap(DataLoader(DATA, 4)), presharded=False))[0] == ALL
    )


class Endless:
    def __iter__(self):
        return cycle(range(23))


def test_a_sampler_that_never_ends_is_refused():
    with pytest.raises(SetupError, match="does not seem to end"):
        scored(DataLoader(DATA, 4, sampler=Endless()))


class Halving(DataLoader):
    def __iter__(self):
        for inputs, target in super().__iter__():
            yield from zip(inputs.split(2), target.split(2), strict=True)


def test_a_loader_that_makes_its_own_batches_can_be_passed_as_advised(ranks):
    assert "Pass iter(loader)" in ranks.refusal(2, lambda _: scored(Halving(DATA, 4)))
    found = outcome(ranks, 2, lambda _: scored(iter(Halving(DATA, 4)), presharded=False))
    assert found == (ALL, [])


def test_a_dataset_can_be_passed_as_advised():
    with pytest.raises(SetupError, match=r"as in DataLoader\(dataset, batch_size=64\)"):
        scored(DATA)
    assert scored(DataLoader(DATA, batch_size=64)) == (ALL, [])


def test_an_unseeded_split_can_be_seeded_as_advised(ranks):
    def job(rank, generator=torch.default_generator):
        return scored(DataLoader(random_split(DATA, [11, 12], generator)[0], 4))

    assert "seed it alike" in ranks.refusal(2, lambda rank: job(rank, torch.manual_seed(rank)))
    rows = sorted(random_split(DATA, [11, 12], torch.Generator().manual_seed(0))[0].indices)
    assert outcome(ranks, 2, lambda rank: job(rank, torch.manual_seed(0))) == (scores_of(rows), [])


def test_data_can_be_checked_without_using_up_its_sampler():
    def check(data, **options):
        check_data(data, Layout(0, 2), RaySources(), DataOptions(**options))

    rows = iter(range(23))
    check(DataLoader(DATA, 4, sampler=rows))
    assert list(rows) == list(range(23))
    with pytest.raises(SetupError, match="Set drop_last=False"):
        check(DataLoader(DATA, 4, drop_last=True), presharded=True)
    with pytest.raises(SetupError, match="Pass presharded"):
        check(Holder(DataLoader(DATA, 4)))


def identity(data, seats=1, **options):
    share = share_of(data, Layout(0, seats), RaySources(), DataOptions(**options))
    share.settle([share.facts()], lambda make: [make()])
    return share.identity()


def test_the_identity_of_the_data_follows_its_rows_alone():
    whole = identity(DataLoader(DATA, 4))
    assert whole == identity(DataLoader(DATA, 7, shuffle=True), seats=3)
    assert whole == identity(DataLoader(DATA, 2, sampler=list(range(23))[::-1]))
    others = [
        identity(DataLoader(DATA, 4, drop_last=True)),
        identity(DataLoader(DATA, 4), max_batches=2),
        identity(DataLoader(DATA, 4, sampler=range(1, 23))),
        identity(DataLoader(Subset(numbers(30), range(23)), 4)),
        identity(DataLoader(Subset(numbers(30), range(1, 24)), 4)),
    ]
    assert len({whole, *others}) == 6
    assert identity(Holder(DataLoader(DATA, 4))) is None


class Dynamic:
    """A batch sampler that cannot tell its length, as PyG's DynamicBatchSampler."""

    def __iter__(self):
        return (list(range(start, min(start + 5, 23))) for start in range(0, 23, 5))

    def __len__(self):
        raise ValueError("The length is undefined.")


def test_a_batch_sampler_whose_length_raises(ranks):
    found = outcome(ranks, 2, lambda _: scored(DataLoader(DATA, batch_sampler=Dynamic())))
    assert found == (scores_of(range(23)), [])
