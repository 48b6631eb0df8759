"""State that differs between ranks comes back to each, and equal state is stored once."""

import os
import random
from importlib.util import find_spec

import pytest
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import Checkpoint
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel

from ray_syncval import SetupError, load_checkpoint
from ray_syncval._distributed import wire
from tests.checkpoints.test_ranks import ROWS, fsdp2, save, trained
from tests.helpers import as_lists, assert_close, network, train_step


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_halves_and_generators_come_back_to_their_ranks(ranks, tmp_path):
    def build(seed, rank):
        half = network(*[nn.Linear(8, 8)] * rank, seed=seed + rank)  # Uneven, too.
        return {"half": half, "optimizer": torch.optim.Adam(half.parameters(), 0.1)}

    def job(rank):
        first, second = build(0, rank), build(5, rank)
        trained(*first.values(), 2)
        rng = torch.get_rng_state()
        save(tmp_path, **first, model=network(), rng=rng, epoch=2)
        values = load_checkpoint(tmp_path, **second)
        assert torch.equal(values["rng"], rng)
        assert trained(*second.values(), 2) == trained(*first.values(), 2)

    ranks.run(2, job)
    message = ranks.refusal(3, lambda rank: load_checkpoint(tmp_path, **build(0, 0)))
    assert (
        "Each of 2 ranks saved its own '0.bias'" in message and "cannot be loaded on 3" in message
    )
    model = network(seed=1)
    values = load_checkpoint(tmp_path, model=model)
    assert as_lists(model) == as_lists(network()) and values["epoch"] == 2


def test_each_ranks_own_rate_resumes_and_mutates(ranks, tmp_path):
    def build(rate):
        optimizer = torch.optim.SGD(network().parameters(), rate)
        return {"optimizer": optimizer, "scheduler": CosineAnnealingLR(optimizer, 8)}

    def step(run):
        for each in run.values():
            each.step()
        return run["optimizer"].param_groups[0]["lr"]

    def job(rank):
        own = [0.1, 0.01][rank]
        step(donor := build(own))
        donor["optimizer"].param_groups[0]["lr"] /= 2  # A new schedule would lose this.
        save(tmp_path, **donor)
        resumed, mutated, reference = build(own), build(0.1), build(0.1)
        load_checkpoint(tmp_path, **resumed)
        load_checkpoint(tmp_path, **mutated)
        step(reference)
        assert step(resumed) == step(donor)
        assert step(mutated) == pytest.approx(step(reference) / [2, 1][rank])

    ranks.run(2, job)


def test_at_another_size_a_plain_value_is_rank_zeros_unless_that_would_be_wrong(ranks, tmp_path):
    def own(rank):
        model = network(nn.BatchNorm1d(8))
        model(ROWS[0][rank::2])
        return {
            "loss": 0.5 + rank,
            "last": torch.tensor(0.5 + rank),
            "rows": 7 + rank,
            "rng": torch.Generator().manual_seed(rank).get_state(),
            "all": {"weights": model.state_dict(), "losses": [rank / 2]},
            "half": torch.full([2], rank),
        }

    def refused(rank):
        values, found = load_checkpoint(tmp_path), set()
        assert repr(dict(values)) == repr({key: own(0)[key] for key in values})
        for key in own(0).keys() - values.keys():
            for ask in (values.__getitem__, values.get, values.pop):
                with pytest.raises(SetupError, match=f"its own '{key}', so it cannot be loaded"):
                    ask(key)
            found.add(key)
        return found

    ranks.run(2, lambda rank: save(tmp_path, **own(rank)))
    assert refused(0) == {"half"}
    assert ranks.agreed(3, refused) == {"rows", "rng", "all", "half"}


class Counting(nn.Module):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_one_process_loads_what_was_scored_and_never_a_piece_of_the_weights(ranks, tmp_path):
    def build(rank):
        model = network(nn.BatchNorm1d(8))
        model(ROWS[0][rank::2])
        model.append(Counting())[-1].calls = 5 + rank
        return model

    def job(rank):
        stopper, half = Box({"best": rank / 2, "waited": rank}), network(seed=rank)
        save(tmp_path, model=build(rank), stopper=stopper, half=half, box=Box(half.state_dict()))

    ranks.run(2, job)
    model, stopper = build(1), Box()
    load_checkpoint(tmp_path, model=model, stopper=stopper)
    assert repr(model.state_dict()) == repr(build(0).state_dict())
    assert stopper.state == {"best": 0, "waited": 0}
    for piece in ({"half": network()}, {"box": Box()}):
        with pytest.raises(SetupError, match="cannot be loaded on 1"):
            load_checkpoint(tmp_path, **piece)


def test_what_ddp_keeps_in_step_is_rank_zeros_and_the_rest_is_each_ranks(ranks, tmp_path):
    def build(ignored=()):
        model = network(nn.BatchNorm1d(8))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        wrapped = DistributedDataParallel(model)
        return wrapped, torch.optim.Adam(wrapped.parameters(), 0.1)

    def job(rank):
        found = []
        for name, ignored in (("all", []), ("some", ["0.weight"])):
            model, optimizer = build(ignored)
            train_step(model, optimizer, *(each[rank::2] for each in ROWS))
            average = AveragedModel(model.module)
            if rank == 0:
                average.update_parameters(network(nn.BatchNorm1d(8), seed=7))
            save(tmp_path / name, model=model, optimizer=optimizer, average=average)
            save(tmp_path / f"{name}-dict", state=model.module.state_dict())
            other, _ = build(ignored)
            load_checkpoint(tmp_path / name, model=other)
            found.append((as_lists(model.module), as_lists(other.module)))
        return found

    (all_zero, some_zero), (all_one, some_one) = ranks.run(2, job)
    assert all_one[1] == all_zero[0] != all_one[0]
    assert some_one[1] == some_zero[0] | {"0.weight": some_one[0]["0.weight"]} != some_zero[0]
    assert not list(tmp_path.glob("all/*.rank*"))
    plain = load_checkpoint(tmp_path / "all-dict")["state"]
    assert {key: value.tolist() for key, value in plain.items()} == all_zero[0]
    assert {k: v.tolist() for k, v in torch.load(tmp_path / "all/model.pt").items()} == all_zero[0]


def test_a_sharded_model_may_have_parts_of_each_ranks_own(ranks, tmp_path):
    def job(rank):
        first, second = (fsdp2(network(seed=seed)) for seed in (0, 1))
        first.register_buffer("queue", torch.full([2], rank))
        second.register_buffer("queue", torch.full([2], 9))
        save(tmp_path, model=first)
        load_checkpoint(tmp_path, model=second)
        assert as_lists(second) == as_lists(first)

    def whole(rank):
        model = network(seed=1)
        model.register_buffer("queue", torch.full([2], 9))
        load_checkpoint(tmp_path, model=model)
        return as_lists(model)

    ranks.run(2, job)
    assert whole(0) == {**as_lists(network()), "queue": [0, 0]}
    assert "its own 'queue'" in ranks.refusal(3, whole)


def random_state(seed, rank, depth=3):
    """A tree in which each part is alike on all ranks, on some or on none."""
    shared = random.Random(seed)
    draw = random.Random(f"{seed} {shared.choice([0, 0, rank, min(rank, 1), rank // 2])}")
    kind = shared.choice("dlt" * depth + "TTvs")
    if kind in "dlt" and depth:
        items = [random_state(f"{seed}.{i}", rank, depth - 1) for i in range(draw.randrange(4))]
        return dict(enumerate(items)) if kind == "d" else items if kind == "l" else tuple(items)
    if kind == "T":
        dtype = draw.choice([torch.float32, torch.int32, torch.bfloat16])
        return torch.full(draw.choice([(), (0,), (2, 1), (1, 2)]), draw.randrange(2), dtype=dtype)
    return draw.choice([None, 0, 0.0, False, "0"] if kind == "v" else [{1}, {2}, [], {}])


def test_random_mixes_of_equal_and_own_state_come_back(ranks, tmp_path):
    def job(rank):
        for seed in range(30):
            state, value, box = random_state(seed, rank), random_state(-seed, rank), Box()
            save(tmp_path / str(seed), box=Box(state), value=value, same=Box(random_state(seed, 0)))
            found = load_checkpoint(tmp_path / str(seed), box=box)
            assert repr((box.state, found)) == repr((state, {"value": value})), seed

    ranks.run(3, job)
    for seed in range(30):
        states = [repr(random_state(seed, rank)) for rank in range(3)]
        stored = {path.name for path in tmp_path.glob(f"{seed}/[bs][oa]*.rank*")}
        assert stored == {f"box.rank{rank}.pt" for rank in (1, 2) if states[rank] != states[0]}


def test_a_tensor_is_stored_once_and_never_sent(ranks, tmp_path):
    def job(rank):
        sizes, dumps = [], wire.dumps
        state = {"all": torch.zeros(2**17), "some": torch.ones(2**16) + min(rank, 1), "own": rank}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wire, "dumps", lambda each: sizes.append(len(dumps(each))) or dumps(each))
            save(tmp_path, box=Box(state))
        return sum(sizes)

    assert 0 < max(ranks.run(3, job)) < 2**13
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) // 2**18 == 4


def test_large_objects_resume_and_a_failure_to_write_one_raises_on_all(ranks, tmp_path):
    def build(seed, rank):
        model = network(nn.Linear(8, 2**14), nn.Linear(2**14, 8), seed=seed)
        own = Box({"rows": torch.full((2**17,), seed + rank)})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "own": own}

    def job(rank):
        first, second = build(0, rank), build(5, rank)
        trained(first["model"], first["optimizer"], 1)
        save(tmp_path, **first)
        load_checkpoint(tmp_path, **second)
        assert set(second.pop("own").state["rows"].tolist()) == {rank}
        assert trained(*second.values(), 2) == trained(first["model"], first["optimizer"], 2)

    ranks.run(2, job)
    odd = {"rows": torch.zeros(2**17), "span": range(3)}
    message = ranks.refusal(2, lambda rank: save(tmp_path, **build(0, rank), odd=Box(odd)))
    assert "rank 0: In 'odd': 'span' is of type range" in message


def test_a_rank_reads_only_its_shards_from_remote_storage(ranks, tmp_path):
    def wide(seed):
        torch.manual_seed(seed)
        return fsdp2(nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 1)))

    def job(rank):
        from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

        sizes = []

        class File(LocalFileOpener):
            def read(self, size=-1):
                sizes.append(len(data := super().read(size)))
                return data

        class Remote(LocalFileSystem):
            def _open(self, path, mode="rb", **options):
                return File(path, mode, fs=self)

        first, second = wide(0), wide(1)
        save(tmp_path, model=first)
        load_checkpoint(Checkpoint(tmp_path, PyFileSystem(FSSpecHandler(Remote()))), model=second)
        assert as_lists(second) == as_lists(first)
        return sum(sizes)

    read = ranks.run(2, job)
    total = sum(path.stat().st_size for path in tmp_path.rglob("*"))
    assert all(0.4 < size / total < 0.75 for size in read), (read, total)


@pytest.mark.skipif(find_spec("accelerate") is None, reason="It needs accelerate.")
def test_what_accelerate_has_prepared_resumes_with_a_new_rate(ranks, tmp_path):
    def build(kind, lr, seed=0):
        model = network(seed=seed)
        optimizer = kind(model.parameters(), lr=lr)
        return model, optimizer, CosineAnnealingLR(optimizer, 9, eta_min=lr / 10)

    def steps(model, optimizer, scheduler, count):
        for _ in range(count):
            found = trained(model, optimizer, 1)
            scheduler.step()
        return found

    def job(rank):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        def prepared(lr, seed):
            parts = build(
                lambda p, lr: ZeroRedundancyOptimizer(p, torch.optim.Adam, lr=lr), lr, seed
            )
            parts = accelerator.prepare(*parts, device_placement=[True, False, False])
            return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"})
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
        try:
            donor, heir = prepared(0.1, 0), prepared(0.01, 1)
            steps(*donor.values(), 2)
            save(tmp_path, **donor)
            load_checkpoint(tmp_path, **heir)
            return steps(*heir.values(), 2)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    model, optimizer, _ = parts = build(torch.optim.Adam, 0.1)
    steps(*parts, 2)
    _, _, scheduler = parts = build(torch.optim.Adam, 0.01)
    steps(*parts, 2)
    for _ in range(2):
        optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
        expected = trained(model, optimizer, 1)
        scheduler.step()
    assert_close(ranks.agreed(2, job), expected, 1e-4)
