"""Which of a loop's reads count as inexact validation. These need no cluster."""

import gc
import weakref

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from ray.train.torch.train_loop_utils import _WrappedDataLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ray_syncval import validate
from ray_syncval._ray.worker.reads import OwnReads, ShardRead, split_faults
from tests.helpers import LOSS, labelled, network, train_step


def loader_of(rows, rank, batch_size=32, *, kind=DataLoader, even=False, **options):
    data = labelled(rows)
    sampler = DistributedSampler(data, 2, rank, shuffle=False, drop_last=even)
    return kind(data, batch_size, sampler=sampler, **options)


def evaluates(model, loader):
    with torch.no_grad():
        for inputs, _ in loader:
            model(inputs)


def faults(loop, rows=197, make=loader_of, **options):
    """The caveats of a loop that runs on each of 2 ranks in turn."""
    reads = []
    for rank in range(2):
        own = OwnReads(list, lambda: False)
        with own.watching():
            loop(network(), make(rows, rank, **options))
        reads.append(own.evaluated())
    return split_faults(reads, {})


@pytest.mark.parametrize(
    ("rows", "options", "name", "parts"),
    [
        (197, {}, "inexact-validation", ["twice: 198 rows read, 197 in the set", "batch of 3 "]),
        (127, {}, "inexact-validation", ["128 rows read, 127 in the set. "]),
        (197, {"even": True}, "inexact-validation", ["leaves rows out: 196 rows read, 197 in"]),
        (198, {"drop_last": True}, "inexact-validation", ["192 rows read, 198", "drop_last=False"]),
        (198, {}, "short-batch", ["198 rows read, 198 in the set", "If it takes a mean of batch"]),
        (197, {"batch_size": None}, "inexact-validation", ["198 rows read, 197 in the set. "]),
    ],
)
def test_a_fault_is_given_with_its_figures_and_its_fix(rows, options, name, parts):
    (found,) = faults(evaluates, rows, **options)
    assert found.name == name
    for part in (*parts, "val_data=val_loader, val_metrics=", "ray_syncval.validate("):
        assert part in found.message
    assert ("whatever it does with all_reduce" in found.message) == (name != "short-batch")


@pytest.mark.parametrize("rows", [128, 20])
def test_batches_of_one_size_that_cover_the_set_are_no_fault(rows):
    assert faults(evaluates, rows) == []


def in_eval_mode(model, loader):
    model.eval()
    for inputs, _ in loader:
        with torch.no_grad():
            model(inputs)


def switches_inside(model, loader):
    for inputs, _ in loader:
        model.eval()(inputs)


def in_inference_mode(model, loader):
    with torch.inference_mode():
        assert len(list(zip(range(len(loader)), loader, strict=False))) == len(loader)


def validates_mid_epoch(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader_of(301, 0):
        train_step(model.train(), optimizer, *batch)
        in_eval_mode(model, loader)


def looks_at_a_batch_first(model, loader):
    next(iter(loader))
    evaluates(model, loader)


class Runner:
    def evaluate(self, loader):
        self.model = network().eval()
        for inputs, _ in loader:
            with torch.no_grad():
                self.model(inputs)


def as_ray_prepares(rows, rank):
    return _WrappedDataLoader(loader_of(rows, rank), torch.device("cpu"), False)


@pytest.mark.parametrize("make", [loader_of, as_ray_prepares])
@pytest.mark.parametrize(
    "loop",
    [
        in_eval_mode,
        switches_inside,
        in_inference_mode,
        validates_mid_epoch,
        looks_at_a_batch_first,
        lambda _, loader: Runner().evaluate(loader),
    ],
)
def test_each_way_to_evaluate_is_seen(loop, make):
    (found,) = faults(loop, make=make)
    assert "198 rows read" in found.message


def trains(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader:
        train_step(model, optimizer, *batch)


def scores_its_training_data(model, loader):
    evaluates(model, loader)
    trains(model, loader)
    evaluates(model, loader)


QUIET = {
    "training": trains,
    "training in eval mode": lambda model, loader: trains(model.eval(), loader),
    "no optimizer": lambda model, loader: [model(x).sum().backward() for x, _ in loader],
    "training data scored": scores_its_training_data,
    "one batch": lambda model, loader: torch.no_grad()(next)(iter(loader)),
    "validate": lambda model, loader: validate(model, loader, LOSS),
    "the whole set": lambda model, loader: evaluates(model, DataLoader(labelled(197), 32)),
}


@pytest.mark.parametrize("make", [loader_of, as_ray_prepares])
@pytest.mark.parametrize("loop", QUIET)
def test_other_reads_are_no_fault(loop, make):
    assert faults(QUIET[loop], make=make) == []


@pytest.mark.parametrize("rows", [197, 128])
@pytest.mark.parametrize(
    "way", [{}, {"split_batches": True}, {"even_batches": False}, {"drop_last": True}]
)
def test_a_loader_that_accelerate_prepared(rows, way):
    def make(rows, rank, drop_last=False, **options):
        whole = DataLoader(labelled(rows), 32, drop_last=drop_last)
        return prepare_data_loader(whole, num_processes=2, process_index=rank, **options)

    read = sum(len(target) for rank in (0, 1) for _, target in make(rows, rank, **way))
    assert faults(trains, rows, make, **way) == []
    found = faults(in_eval_mode, rows, make, **way)
    assert len(found) == (rows == 197)
    for each in found:
        assert f"{read} rows read, 197 in the set" in each.message
        assert (each.name == "short-batch") == (read == rows)
        assert ("gather_for_metrics" in each.message) == (read > rows)


def test_a_sampler_over_a_part_of_the_set_is_judged_by_that_part():
    def make(rows, rank):
        return DataLoader(labelled(rows), 32, sampler=DistributedSampler(range(128), 2, rank))

    assert faults(evaluates, make=make) == []


def test_a_rank_that_validates_alone_on_its_share_leaves_rows_out():
    def on_rank_zero(model, loader):
        if loader.sampler.rank == 0:
            evaluates(model, loader)

    (found,) = faults(on_rank_zero, 128)
    assert "leaves rows out: 64 rows read, 128 in the set" in found.message


class OwnIteration(DataLoader):
    def __iter__(self):
        return self._get_iterator()


@pytest.mark.parametrize(
    "options", [{"kind": OwnIteration}, {"num_workers": 1, "persistent_workers": True}]
)
def test_the_loop_reads_what_it_would_have_read(options):
    expected = [target.tolist() for _, target in loader_of(197, 1)]
    loader, before, own = loader_of(197, 1, **options), DataLoader.__iter__, OwnReads(list, bool)
    with own.watching(), torch.no_grad():
        for _ in range(2):
            batches = iter(loader)
            assert isinstance(batches, _BaseDataLoaderIter) and len(batches) == 4
            assert [target.tolist() for _, target in batches] == expected
    assert [read.rows for read in own.evaluated()] == [99]
    assert DataLoader.__iter__ is before


def test_looking_for_a_model_keeps_none_of_the_loops_variables_alive():
    with OwnReads(list, bool).watching():
        large = nn.Linear(1, 1)
        held = weakref.ref(large)
        for _ in loader_of(197, 0):
            pass
        del large
        gc.collect()
        assert held() is None


@pytest.mark.parametrize(
    ("read", "rows", "text"),
    [
        (ShardRead("val", "equal", False), {"val": 197}, "196 rows read, 197 in the set"),
        (ShardRead("val", "equal", False), {}, "Unless its rows divide by 2"),
        (ShardRead("val", "exact", True), {}, "drop_last=True"),
        (ShardRead("val", "equal", False), {"val": 128}, None),
        (ShardRead("val", "exact", False), {"val": 197}, None),
        (ShardRead("val", "whole", False), {"val": 197}, None),
    ],
)
def test_a_ray_data_shard_is_at_fault_if_it_lost_rows(read, rows, text):
    found = split_faults([[read], [read]], rows)
    assert [text in each.message and "val_data='val'" in each.message for each in found] == [
        True
    ] * bool(text)
