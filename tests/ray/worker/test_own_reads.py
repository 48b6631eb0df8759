"""Which of a loop's reads are split evenly, and how. These need no cluster."""

import gc
import inspect
import sys
import weakref
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ray.train.torch import prepare_model
from ray.train.torch.train_loop_utils import _WrappedDataLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ray_syncval import validate
from ray_syncval._data.observer import left_alone
from ray_syncval._ray.context import RaySources
from ray_syncval._ray.worker.auto_validation import PreparedModels
from ray_syncval._ray.worker.reads import OwnReads, split_faults
from tests.helpers import LOSS, labelled, logged, network, train_step


def loader_of(rows, rank, size=32, *, ranks=2, shuffle=False, even=False, **options):
    """Its batches hold the inputs, the targets and the rows' numbers."""
    data = TensorDataset(*labelled(rows).tensors, torch.arange(rows))
    sampler = DistributedSampler(data, ranks, rank, shuffle=shuffle, drop_last=even)
    return DataLoader(data, size, sampler=sampler, **options)


def prepared(*arguments, **options):
    return _WrappedDataLoader(loader_of(*arguments, **options), torch.device("cpu"), False)


@contextmanager
def watched(*models, exact=True):
    noted = []
    reads = OwnReads(models, RaySources(), lambda *read: noted.append(read), exact=exact)
    with reads.watching():
        yield SimpleNamespace(take=reads.take, noted=noted)


def without_gradients(model, loader):
    with torch.no_grad():
        return [(model(x), rows.tolist())[1] for x, _, rows in loader]


def validates(model, loader):
    return without_gradients(model.eval(), loader)


def inside_each_batch(model, loader):
    return [(torch.no_grad()(model)(x), rows.tolist())[1] for x, _, rows in loader]


def trains(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return [(train_step(model, optimizer, x, y), rows.tolist())[1] for x, y, rows in loader]


def usual(loader):
    return [rows.tolist() for *_, rows in loader]


def on_each_rank(loop, rows=197, make=prepared, ranks=2, exact=True, **options):
    """Each rank's batches, and the warnings. The ranks run in turn."""
    batches, reads = [], []
    for rank in range(ranks):
        with watched(model := network(), exact=exact) as run:
            batches.append(loop(model, make(rows, rank, ranks=ranks, **options)))
            reads.append(run.take())
    return batches, [each.message for each in split_faults(reads)]


def rows_in(batches):
    return sorted(chain.from_iterable(chain.from_iterable(batches)))


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_each_rank_has_its_usual_rows_and_number_of_batches_and_no_padding(ranks):
    for rows, size in product([16, 33, 65, 127, 128, 197], [2, 4, 32]):
        batches, warnings = on_each_rank(validates, rows, ranks=ranks, size=size)
        assert rows_in(batches) == list(range(rows)) and not warnings
        for rank, own in enumerate(batches):
            sizes = list(map(len, own))
            assert len(own) == len(loader_of(rows, rank, size, ranks=ranks))
            assert list(chain(*own)) == list(range(rank, rows, ranks))
            assert max(sizes) <= min(size, min(sizes) + 1)


def after_training(loop, *, shuffle=True, mode=nn.Module.eval):
    def both(model, loader):
        trains(model, prepared(100, 0, shuffle=shuffle))
        return loop(mode(model), loader)

    return both


def in_inference_mode(model, loader):
    model.eval()
    with torch.inference_mode():
        return [batch[2].tolist() for _, batch in zip(range(len(loader)), loader, strict=False)]


def never_off(model, loader):
    return [(model(x), rows.tolist())[1] for x, _, rows in loader]


def second_time(loop):
    return lambda model, loader: [loop(model, loader) for _ in range(2)][1]


def after_a_look(model, loader):
    next(iter(loader))
    return after_training(without_gradients)(model, loader)


def in_the_middle_of_an_epoch(model, loader):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for x, y, rows in prepared(100, 0):
        train_step(model.train(), optimizer, x, y)
        found.append((len(rows), without_gradients(model.eval(), loader)))
    assert [size for size, _ in found] == [32, 18]
    return found[-1][1]


EVEN = {
    "no_grad": validates,
    "in train mode": after_training(without_gradients, mode=nn.Module.train),
    "inference mode": in_inference_mode,
    "inside each batch": after_training(second_time(inside_each_batch)),
    "gradients on": after_training(second_time(never_off)),
    "never in eval mode": after_training(second_time(inside_each_batch), mode=nn.Module.train),
    "after a look": after_a_look,
    "mid-epoch": in_the_middle_of_an_epoch,
}


@pytest.mark.parametrize("make", [loader_of, prepared])
@pytest.mark.parametrize("loop", EVEN)
def test_each_way_to_validate_gets_even_batches(loop, make):
    batches, warnings = on_each_rank(EVEN[loop], make=make)
    assert [list(map(len, own)) for own in batches] == [[24, 25, 25, 25], [24, 25, 25, 24]]
    assert rows_in(batches) == list(range(197)) and not warnings


@pytest.mark.parametrize("make", [loader_of, prepared])
@pytest.mark.parametrize("rows", [197, 71])
@pytest.mark.parametrize(
    "loop",
    [
        lambda model, loader: inside_each_batch(model.eval(), loader),
        after_training(inside_each_batch, shuffle=False),
        after_training(inside_each_batch, mode=nn.Module.train),
    ],
)
def test_a_read_that_could_have_trained_changes_after_its_first_batch(loop, rows, make):
    batches, warnings = on_each_rank(loop, rows, make)
    assert [own[0] for own in batches] == [list(range(rank, 64, 2)) for rank in range(2)]
    assert rows_in(batches) == list(range(rows)) and not warnings
    assert len(batches[0]) == len(batches[1]) == len(loader_of(rows, 0))


@pytest.mark.parametrize("make", [loader_of, prepared])
@pytest.mark.parametrize("loop", [inside_each_batch, never_off])
def test_a_first_read_with_gradients_on_waits_a_batch_if_it_has_enough(loop, make):
    for rows, sizes in {197: [32, 22, 22, 23], 71: [18, 18], 41: [21]}.items():
        batches, warnings = on_each_rank(after_training(loop), rows, make)
        assert list(map(len, batches[0])) == sizes
        assert rows_in(batches) == list(range(rows)) and not warnings


@pytest.mark.parametrize("make", [loader_of, prepared])
def test_unshuffled_training_in_eval_mode_after_shuffled_training_keeps_its_batches(make):
    for loop in (trains, with_a_teacher, by_hand):
        batches, _ = on_each_rank(after_training(loop), make=make)
        assert batches == [usual(loader_of(197, rank)) for rank in range(2)]


@pytest.mark.parametrize("persistent", [False, True])
def test_loaders_with_workers_are_even_and_leave_the_random_numbers_as_they_were(persistent):
    def loop():
        torch.manual_seed(0)
        loader = prepared(197, 1, num_workers=1, persistent_workers=persistent)
        found = [read(model, loader) for read in (inside_each_batch, without_gradients)]
        return [list(chain(*each)) for each in found], torch.rand(1).item()

    model = network().eval()
    _, expected = loop()
    with watched(model):
        assert loop() == ([list(range(1, 197, 2))] * 2, expected)


def with_a_teacher(model, loader):
    teacher, optimizer, found = network().eval(), torch.optim.SGD(model.parameters(), 0.1), []
    for x, _, rows in loader:
        train_step(model, optimizer, x, torch.no_grad()(teacher)(x).argmax(1))
        found.append(rows.tolist())
    return found


def by_hand(model, loader):
    return [(model(x).sum().backward(), rows.tolist())[1] for x, _, rows in loader]


def after_validating(model, loader):
    inside_each_batch(model.eval(), loader)
    return trains(model, loader)


def after_a_trial_run(model, loader):
    batches = iter(loader)
    x, _, rows = next(batches)
    torch.no_grad()(model)(x)
    return [rows.tolist(), *trains(model, (batch for batch in iter(batches.__next__, None)))]


def after_a_first_phase(model, loader):
    val = prepared(100, 0)
    after_training(without_gradients)(model, val)
    return trains(model, loader)


def for_features(_, loader):
    return without_gradients(network().eval(), loader)


def in_a_framework(model, loader):
    with left_alone():
        return without_gradients(model, loader)


UNCHANGED = {
    "training": second_time(trains),
    "in eval mode": lambda model, loader: second_time(trains)(model.eval(), loader),
    "in eval mode, after other data": after_training(trains, shuffle=False),
    "in eval mode, after a first phase": after_a_first_phase,
    "on other data": after_training(trains, mode=nn.Module.train),
    "with a teacher": second_time(with_a_teacher),
    "no optimizer": lambda model, loader: second_time(by_hand)(model.eval(), loader),
    "after validating on it": after_validating,
    "after a trial run": after_a_trial_run,
    "kept in a list": lambda model, loader: usual(loader),
    "scored after training on it": lambda m, d: (trains(m, d), without_gradients(m, d))[1],
    "for features": for_features,
    "for features, inside each batch": lambda _, d: inside_each_batch(network().eval(), d),
    "a framework's": in_a_framework,
}


@pytest.mark.parametrize("make", [loader_of, prepared])
@pytest.mark.parametrize("loop", UNCHANGED)
def test_a_read_that_trains_keeps_its_batches(loop, make):
    for rows in (197, 41):
        batches, _ = on_each_rank(UNCHANGED[loop], rows, make)
        assert batches == [usual(loader_of(rows, rank)) for rank in range(2)]


@pytest.mark.parametrize("make", [loader_of, prepared])
def test_a_read_that_feeds_training_from_a_generator_without_gradients_keeps_its_batches(make):
    def loop(model, loader):
        features = torch.no_grad()(lambda: (yield from loader))
        return [trains(model, features()) for _ in range(2)]

    expected = [[usual(loader_of(197, rank))] * 2 for rank in range(2)]
    assert on_each_rank(loop, make=make) == (expected, [])


@pytest.mark.parametrize(("loop", "shuffle"), [(for_features, False), (validates, True)])
def test_a_read_that_kept_its_padding_for_training_is_told(loop, shuffle):
    [warning] = on_each_rank(loop, shuffle=shuffle)[1]
    assert "198 rows read, 197 in the set" in warning and "before any training" in warning


def test_training_that_began_as_a_validation_does_is_told_and_then_has_its_batches():
    with logged() as warnings, watched(model := network()):
        batches = after_training(second_time(trains))(model, prepared(71, 1))
    assert batches == usual(loader_of(71, 1))
    assert ["exact_validation=False" in each for each in warnings] == [True]


@pytest.mark.parametrize("has_other_data", [False, True])
def test_scores_of_the_training_data_are_told_only_if_there_are_no_others(has_other_data):
    def loop(model, loader):
        trains(model, loader)
        batches = validates(model, loader)
        if has_other_data:
            usual(DataLoader(loader.dataset, 32))
        return batches

    batches, warnings = on_each_rank(loop)
    assert batches == [usual(loader_of(197, rank)) for rank in range(2)]
    assert ["also trains on it" in each for each in warnings] == [True] * (not has_other_data)


def test_a_second_loader_for_the_rows_that_the_sampler_drops_gets_no_warning():
    def loop(model, loader):
        rest = Subset(loader.dataset, range(len(loader.sampler) * 3, len(loader.dataset)))
        batches = validates(model, loader), validates(model, DataLoader(rest, 32))
        return [*chain(*batches[: 1 if loader.sampler.rank else 2])]

    batches, warnings = on_each_rank(loop, ranks=3, even=True)
    assert rows_in(batches) == list(range(197)) and not warnings


def test_timms_sampler_is_split_evenly(monkeypatch):
    if (package := find_spec("timm")) is None:
        pytest.skip("needs timm")
    # The module alone, since the package imports torchvision.
    path = Path(package.origin).parent / "data" / "distributed_sampler.py"
    spec = spec_from_file_location("timm.data.distributed_sampler", path)
    spec.loader.exec_module(module := module_from_spec(spec))
    monkeypatch.setitem(sys.modules, spec.name, module)

    def make(rows, rank, ranks):
        data = loader_of(rows, rank).dataset
        return DataLoader(data, 32, sampler=module.OrderedDistributedSampler(data, ranks, rank))

    assert on_each_rank(validates, make=make) == on_each_rank(validates)


def test_shuffled_data_keeps_its_batches_for_statistics_and_for_batch_norm():
    model = network(nn.BatchNorm1d(8))
    expected = usual(loader_of(197, 1, shuffle=True))
    with watched(model):
        assert without_gradients(torch.mean, prepared(197, 1, shuffle=True)) == expected
        trains(model, prepared(100, 1))
        assert without_gradients(model, prepared(197, 1, shuffle=True)) == expected


def test_a_pass_and_a_loader_over_the_whole_set_are_not_the_loops_own_validation():
    with watched(model := network()) as run:
        data = labelled(197)
        validate(model, DataLoader(data, 32, sampler=DistributedSampler(data, 2, 0)), LOSS)
        with torch.no_grad():
            assert [len(y) for _, y in DataLoader(data, 128)] == [128, 69]
        assert run.take() == run.noted == []


def test_the_rows_and_the_model_are_told_at_the_last_batch():
    with watched(model := network().eval()) as run:
        without_gradients(model, prepared(197, 1))
        without_gradients(model, prepared(5, 1, 1))
    assert run.noted == [(98, 0, model), (3, 1, model)]


@pytest.mark.parametrize(
    ("rows", "options", "parts"),
    [
        (197, {"size": 1}, ["198 rows read, 197 in the set", "larger batches"]),
        (3, {}, ["4 rows read, 3 in the set", "too few rows"]),
        (2, {"ranks": 3}, ["3 rows read, 2 in the set", "too few rows"]),
        (197, {"even": True}, ["leaves 1 of its 197 rows out", "drop_last=False"]),
        (198, {"drop_last": True}, ["leaves 6 of its 198 rows out", "drop_last=False"]),
        (127, {"drop_last": True}, ["128 rows read, 127 in the set", "drop_last=False"]),
        (197, {"exact": False}, ["198 rows read, 197 in the set", "exact_validation"]),
    ],
)
def test_what_cannot_be_made_even_keeps_its_batches_and_is_told(rows, options, parts):
    batches, [warning] = on_each_rank(validates, rows, **options)
    own = {name: value for name, value in options.items() if name != "exact"}
    assert batches[-1] == usual(loader_of(rows, len(batches) - 1, **own))
    assert [part for part in parts if part not in warning] == []


class OwnSampler(DistributedSampler):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.parametrize(("kind", "size"), [(OwnSampler, 32), (DistributedSampler, None)])
def test_a_sampler_that_we_cannot_split_is_told_only_if_it_pads(kind, size):
    def make(rows, rank, ranks):
        data = loader_of(rows, rank).dataset
        return DataLoader(data, size, sampler=kind(data, ranks, rank, shuffle=False))

    assert on_each_rank(without_gradients, 198, make)[1] == []
    assert "198 rows read, 197 in the set" in on_each_rank(without_gradients, 197, make)[1][0]


def test_a_late_split_makes_no_batch_of_one_row_that_the_loop_has_never_had():
    batches, [warning] = on_each_rank(lambda m, d: inside_each_batch(m.eval(), d), 67)
    assert [list(map(len, own)) for own in batches] == [[32, 2]] * 2
    assert "torch.no_grad()" in warning


def test_a_single_batch_that_was_out_too_early_is_told_once():
    loop = after_training(inside_each_batch, shuffle=False)
    assert "torch.no_grad()" in on_each_rank(loop, 41)[1][0]
    batches, _ = on_each_rank(after_training(second_time(inside_each_batch), shuffle=False), 41)
    assert rows_in(batches) == list(range(41))


def test_a_rank_that_validates_alone_on_its_share_is_told():
    def on_rank_zero(model, loader):
        return [] if loader.sampler.rank else without_gradients(model, loader)

    assert "some ranks only" in on_each_rank(on_rank_zero, 128)[1][0]


def test_the_loops_objects_stay_as_they_are():
    before, loader = dict(vars(_BaseDataLoaderIter)), loader_of(197, 1)
    kind = type(iter(loader))
    with watched(model := network()):
        settings = locals()
        kept = dict(settings)
        trains(model, prepared(100, 0))
        inside_each_batch(model.eval(), loader)
        assert type(iter(loader)) is kind and settings == kept
        held = weakref.ref(loader)
        del loader, settings, kept
        locals()  # Python's own copy of the variables would hold the loader.
        gc.collect()
        assert held() is None
    assert dict(vars(_BaseDataLoaderIter)) == before
    assert not nn.modules.module._global_forward_pre_hooks and "item" not in vars(torch.Tensor)


def test_compiled_code_runs_and_trains_as_it_did():
    def loop(model):
        compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            for x, y, _ in prepared(100, 1):
                train_step(compiled, optimizer, x, y)
            batches = without_gradients(compiled, prepared(197, 1))
        return model[0].weight.tolist(), len([*chain(*batches)])

    weights, _ = loop(network())
    with watched(model := network()):
        assert loop(model) == (weights, 98)


@pytest.mark.filterwarnings("error:.*global hooks")
def test_compiled_code_that_takes_a_number_from_a_tensor_is_compiled_no_more_often():
    def graphs():
        torch.compiler.reset()
        found = []

        @torch.compile(backend=lambda graph, _: found.append(0) or graph)
        def score(x):
            return (x * 2).sum() / (x + 1).max().item() + float(x.min())

        with torch.no_grad():
            scores = [score(torch.ones(2)).item() for _ in range(3) for _ in prepared(197, 1)]
        return len(found), scores

    expected = graphs()
    with watched(network().eval()):
        assert graphs() == expected


def test_a_compiled_optimizer_is_compiled_no_more_often():
    def graphs():
        torch.compiler.reset()
        model, found = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = torch.compile(optimizer.step, backend=lambda graph, _: found.append(0) or graph)
        for _ in range(4):
            for x, _, _ in prepared(100, 1):
                model.train()(x).sum().backward()
                step()
            batches = without_gradients(model, prepared(197, 1))
        return len(found), len([*chain(*batches)])

    count, _ = graphs()
    with watched():
        assert graphs() == (count, 98)


def gathers(rank, size, rows):
    """The rows' numbers in order, by each way to gather them and cut the padding off."""

    def as_list(own):
        parts = [torch.empty_like(own) for _ in range(size)]
        dist.all_gather(parts, own)
        return torch.stack(parts)

    def joined(own):
        whole = own.new_empty(size * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(whole, own)
        return whole.view(size, -1, *own.shape[1:])

    def as_views(own):
        whole = own.new_empty(size, len(own))
        dist.all_gather(list(whole.unbind()), own)
        return whole

    def in_order(parts):
        return parts.transpose(0, 1).flatten(0, 1)

    with watched(network().eval()) as run, torch.no_grad():
        loader = prepared(rows, rank, ranks=size)
        each = torch.cat([in_order(as_list(numbers)) for *_, numbers in loader])
        own = torch.cat([numbers for *_, numbers in loader])
        ends = [as_list(own).flatten(), joined(own[:, None].repeat(1, 2))[..., 1].flatten()]
        assert [sorted(numbers[:rows].tolist()) for numbers in ends] == [list(range(rows))] * 2
        # As long as a short rank's rows, but alike on all ranks.
        table = as_list(torch.ones(rows // size))
        if rank == 0:  # As to calibrate.
            torch.optim.SGD(network().parameters(), 0.1).step()
        parts = None if rank else [torch.empty_like(own) for _ in range(size)]
        dist.gather(own, parts)
        wide = in_order(joined(own[:, None].repeat(1, 2)))[:, 1]
        found = [each, in_order(as_list(own)), wide, each if rank else in_order(torch.stack(parts))]
        found.append(in_order(as_views(own)))
    assert run.noted[0][:2] == (len(range(rank, rows, size)), 0)
    return [numbers[:rows].tolist() for numbers in found], table.sum().item()


@pytest.mark.parametrize(("size", "rows"), [(2, 197), (3, 196), (3, 197), (3, 198), (4, 197)])
def test_a_loop_that_gathers_tensors_and_trims_them_has_every_row(ranks, size, rows):
    found = ranks.agreed(size, lambda rank: gathers(rank, size, rows))
    assert found == ([list(range(rows))] * 5, rows // size * size)


@pytest.mark.parametrize("alone", [0, 1])
def test_a_gather_does_not_wait_for_a_read_that_one_rank_made_alone(ranks, alone):
    def job(rank):
        with watched(model := network()):
            if rank == alone:
                validates(model, prepared(197, rank))
            # As long as rank 1's rows.
            dist.all_gather(parts := [torch.zeros(98), torch.zeros(98)], torch.ones(98))
        return sum(parts).tolist()

    assert ranks.agreed(2, job) == [2] * 98


def test_prepare_model_is_wrapped_wherever_it_was_imported_and_then_put_back(monkeypatch):
    context = SimpleNamespace(get_local_rank=lambda: 0, get_world_size=lambda: 1)
    monkeypatch.setattr("ray.train.get_context", lambda: context)
    models, before = PreparedModels(keeps=False), inspect.signature(prepare_model)
    with models.watching():
        inside = prepare_model(network(), torch.device("cpu"), parallel_strategy=None)
    after = prepare_model(network(), torch.device("cpu"))
    assert [*models.all] == [inside] != [after]
    assert inspect.signature(prepare_model) == before
