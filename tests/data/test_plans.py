"""Which batches a loader has, and which rank gets each."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from ray_syncval import validate
from ray_syncval._data.plan import plan_of
from ray_syncval._data.share import owned

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@seeded
@given(st.integers(0, 300), st.integers(1, 64))
def test_each_batch_has_one_owner_and_the_shares_are_even(count, size):
    shares = [list(owned(count, rank, size)) for rank in range(size)]
    assert sorted(batch for share in shares for batch in share) == list(range(count))
    assert all(share == sorted(share) for share in shares)
    assert shares[0][:1] == [0][:count]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("direction", [1, -1])
def test_data_sorted_by_length_is_dealt_evenly(size, direction):
    for rows in range(9000, 11_000, 97):
        lengths = np.random.default_rng(0).lognormal(4, 0.8, rows).clip(1, 512)
        batches = np.split(np.sort(lengths)[::direction], range(64, rows, 64))
        padded = np.array([batch.max() * len(batch) for batch in batches])
        work = [padded[list(owned(len(batches), rank, size))].sum() for rank in range(size)]
        assert max(work) < 1.16 * np.mean(work)  # Dealing back and forth reaches 1.39.


@seeded
@given(st.integers(1, 50), st.integers(1, 9), st.booleans(), st.integers(1, 64))
def test_a_plan_is_torch_s_own_batches_without_shuffling_or_padding(rows, batch, drop_last, size):
    data = range(rows)
    expected = list(DataLoader(data, batch, drop_last=drop_last, collate_fn=list))
    for options in ({"shuffle": True}, {"sampler": DistributedSampler(data, size, size - 1)}):
        plan = plan_of(DataLoader(data, batch, drop_last=drop_last, **options))
        assert [plan[number] for number in range(len(plan))] == expected


@pytest.mark.parametrize("sampler", [[5, 1, 3], ["b", "a", "c"], [1, 1, 2]])
def test_a_steady_sampler_keeps_its_order_and_its_repeats(sampler):
    plan = plan_of(DataLoader({}, 2, sampler=sampler))
    assert [plan[0], plan[1]] == [sampler[:2], sampler[2:]]


def test_a_plan_does_not_list_the_rows_of_a_large_dataset():
    plan = plan_of(DataLoader(range(10**12), 2, shuffle=True))
    assert len(plan) == 5 * 10**11 and plan[10**11] == [2 * 10**11, 2 * 10**11 + 1]


@pytest.mark.parametrize("rows", [None, [9, -1, 3, 3, 0], torch.tensor([4, 2, 7]), range(2, 9)])
def test_tensors_in_memory_give_the_batches_of_their_loader(rows):
    data = TensorDataset(torch.randn(3, 10).T, torch.arange(10), torch.rand(10, 2, 2) > 0.5)
    loader, seen = DataLoader(data if rows is None else Subset(data, rows), 2), []

    def step(model, batch):
        seen.append(batch)
        return batch[0], batch[0]

    validate(nn.Identity(), loader, {"loss": nn.MSELoss()}, step=step)
    torch.testing.assert_close(seen, list(loader), rtol=0, atol=0, check_stride=True)
    assert {type(batch) for batch in seen} == {list}
