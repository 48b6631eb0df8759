"""Batches are compared by all their values, whatever holds them, and rounding is let through."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import Sum
from ray_syncval._tensors.checksums import Sketcher, alike, sketch
from tests.data.wrappers import outcome, scored
from tests.helpers import numbers, scores_of


class Callable:
    def __init__(self, values):
        self.values, self.itself = values, self

    def __call__(self):
        raise AssertionError


class Touchy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("This subclass allows nothing.")


class Broken:
    def __array__(self, *args, **kwargs):
        raise RuntimeError


class Slots:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


FORMS = {
    "float32": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "int": lambda x: x.long(),
    "bool": lambda x: x > 0,
    "complex": lambda x: torch.complex(x, x).conj(),
    "tiny": lambda x: x * 1e-12,
    "beside huge values": lambda x: torch.cat([x, torch.full((len(x), 1), 1e20)], 1),
    "beside NaN and inf": lambda x: torch.cat([x.flatten(), torch.tensor([torch.nan, torch.inf])]),
    "transposed": lambda x: x.T,
    "with gradients": lambda x: torch.nn.Parameter(x),
    "COO": lambda x: x.to_sparse(),
    "CSR": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "subclass": lambda x: x.as_subclass(Touchy),
    "array": lambda x: x.numpy()[::-1].astype(">f8"),
    "lists": lambda x: x.tolist(),
    "the twentieth tensor": lambda x: [*torch.zeros(19, 2), x],
    "callable": Callable,
    "deep objects": lambda x: Callable(Callable(Callable(Callable(x)))),
    "paths": lambda x: [Path(f"{place}.png") for place in x.flatten().nonzero().tolist()],
}


def one_at(place):
    values = torch.zeros(4 * 500)
    values[place] = 3
    return values.view(4, 500)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("strict", [False, True])
def test_one_value_that_moves_is_seen(form, strict):
    batches = [(form(one_at(place)), torch.zeros(2, 0)) for place in (7, 7, 8, 39, 1999)]
    sketches = [Sketcher(strict=strict).add(batch).result() for batch in batches]
    assert all(each.telling for each in sketches)
    assert [alike(sketches[0], each) for each in sketches[1:]] == [True, False, False, False]


def test_one_value_among_millions_counts_and_rounding_does_not():
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(16, 3, 224, 224, generator=generator)
    first = sketch(images)
    assert alike(first, sketch(images * (1 + 1e-6)))
    assert alike(first, sketch(images + 1e-7 * torch.randn(images.shape, generator=generator)))
    assert not alike(first, sketch(images.flip(0)))
    for place in torch.randint(images.numel(), (5,), generator=generator):
        other = images.clone()
        other.view(-1)[place] += 0.5
        assert not alike(first, sketch(other))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_batches_on_a_device_are_summed_without_a_wait_and_as_on_the_host():
    generator = torch.Generator().manual_seed(0)
    batch = torch.randn(7, 50_000, generator=generator), torch.arange(7)
    on_device = [tensor.cuda() for tensor in batch]
    torch.cuda.set_sync_debug_mode("error")
    try:
        sketcher = Sketcher().add(on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sketcher.result().telling and alike(sketcher.result(), sketch(batch))


def test_scale_shape_and_the_order_of_batches_count():
    one, other = torch.tensor([0.3]), torch.tensor([0.5])
    assert not alike(sketch(one), sketch(other))
    assert not alike(sketch(torch.zeros(2, 3)), sketch(torch.zeros(3, 2)))
    assert not alike(Sketcher().add(one).add(other).result(), sketch([other, one]))
    assert alike(sketch({"a": one, "b": other}), sketch({"b": other, "a": one}))


@pytest.mark.parametrize("part", [Broken(), Slots(1), torch.empty(2, device="meta")], ids=type)
def test_what_cannot_be_read_is_known_as_such(part):
    found = sketch([part, torch.ones(2)])
    assert found.read and not found.telling


@pytest.mark.parametrize(
    "make", [DataLoader, lambda *a: list(DataLoader(*a))], ids=["loader", "list"]
)
def test_ranks_that_round_differently_hold_the_same_data(ranks, make):
    def job(rank):
        inputs, target = numbers(23).tensors
        return scored(make(TensorDataset(inputs * (1 + 1e-7 * rank), target), 4))

    scores, warnings = outcome(ranks, 2, job)
    assert (scores["rows"], warnings) == (list(range(23)), [])


def test_unreadable_batches_are_told_and_the_advice_works(ranks):
    def job(rank, collate, step):
        return scored(DataLoader(numbers(23), 4, collate_fn=collate), step=step)

    def opaque(rank):
        collate = torch.utils.data.default_collate
        return job(rank, lambda rows: Slots(collate(rows)), lambda _, batch: batch.values)

    scores, [warning] = outcome(ranks, 2, opaque)
    assert scores == scores_of(range(23)) and "return tensors" in warning
    assert outcome(ranks, 2, lambda rank: job(rank, None, None)) == (scores, [])


def test_a_transform_that_hides_the_rows_can_be_seeded_as_advised(ranks):
    def job(rank, seeded):
        def collate(rows):
            inputs, target = torch.utils.data.default_collate(rows)
            return inputs, target, random.Random(int(target[0]) if seeded else None).random()

        return scored(DataLoader(numbers(23), 4, collate_fn=collate), step=lambda _, b: b[:2])

    _, [warning] = outcome(ranks, 2, lambda rank: job(rank, False))
    assert "Seed the split and the transforms" in warning
    assert outcome(ranks, 2, lambda rank: job(rank, True)) == (scores_of(range(23)), [])


def sparse_rows(seed, count):
    """Rows of 2,000 values, 0.5% of them not zero."""
    return torch.from_numpy(np.random.default_rng(seed).random((count, 2000)) < 0.005).float()


def sparse_pass(rows, **options):
    loader = DataLoader(TensorDataset(rows, torch.zeros(len(rows))), 4)
    metrics = {"n": Sum(lambda output, _: len(output)), "sum": Sum(lambda output, _: output)}
    return scored(loader, metrics, **options)[0]


@pytest.mark.parametrize("seed", range(20))
def test_sparse_rows_are_told_apart(ranks, seed):
    def another_hundred(rank):
        return sparse_pass(sparse_rows(seed, 400)[torch.randperm(400)[:100]])

    def share(rank, **options):
        return sparse_pass(sparse_rows(seed, 390)[rank::2], **options)

    assert "hold different validation data" in ranks.refusal(2, another_hundred)
    assert "pass presharded=True" in ranks.refusal(2, share)
    expected = {"n": 390, "sum": sparse_rows(seed, 390).sum().item()}
    assert ranks.agreed(2, lambda rank: share(rank, presharded=True)) == expected
