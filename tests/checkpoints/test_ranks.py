"""Checkpoints of wrapped and sharded models, saved at one world size and loaded at another."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pyarrow.fs import LocalFileSystem
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ray_syncval import SetupError, load_checkpoint, save_checkpoint
from ray_syncval._checkpoints import transfer
from ray_syncval._checkpoints.files import Stored
from ray_syncval._checkpoints.pending import require_storable
from ray_syncval._ray.context import current_context
from tests.helpers import as_lists, assert_close, labelled, network, train_step

ROWS = labelled(11).tensors


def save(to, **named):
    """Save, and merge the ranks' parts as an upload does."""
    checkpoint = save_checkpoint(**named)
    shutil.copytree(checkpoint.path, to, dirs_exist_ok=True)
    if dist.is_initialized():
        dist.barrier()


def fsdp1(model, **options):
    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp2(model):
    fully_shard(model[0])
    return fully_shard(model)


def fsdp_by_tp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "zero": DistributedDataParallel,
    "compiled": lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
    "fsdp1": fsdp1,
    "fsdp1_orig": partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
    "fsdp_by_tp": fsdp_by_tp,
}


def build(kind, seed, optimizer=torch.optim.Adam):
    model = WRAPPERS[kind](network(seed=seed))
    if kind == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), optimizer, lr=0.1)
    return model, optimizer(model.parameters(), lr=0.1)


def trained(model, optimizer, steps):
    for _ in range(steps):
        train_step(model, optimizer, *ROWS)
    with torch.no_grad():
        return model(ROWS[0]).tolist()


@pytest.mark.parametrize(
    ("first", "before", "second", "after"),
    [
        ("ddp", 2, "compiled", 3),
        ("zero", 2, "zero", 3),
        ("fsdp2", 2, "fsdp2", 4),
        ("fsdp1", 2, "fsdp1", 4),
        ("fsdp1_orig", 4, "fsdp1_orig", 3),  # Rank 3 has no part of the last layer.
        ("fsdp1", 2, "fsdp2", 2),
        ("fsdp1", 1, "fsdp1", 2),
        ("fsdp2", 2, "fsdp1", 1),
        ("plain", 1, "fsdp1", 2),
        ("ddp", 2, "fsdp_by_tp", 4),
        ("fsdp_by_tp", 4, "fsdp2", 3),
        ("fsdp2", 3, "fsdp_by_tp", 4),
    ],
)
def test_training_goes_on_as_in_one_process(ranks, tmp_path, first, before, second, after):
    expected = trained(*build("plain", 0), 4)

    def start(rank):
        model, optimizer = build(first, 0)
        save(tmp_path / "fresh", model=model, optimizer=optimizer)
        assert not optimizer.state and all(p.grad is None for p in model.parameters())
        trained(model, optimizer, 2)
        save(tmp_path / "later", model=model, optimizer=optimizer, step=2)
        return trained(model, optimizer, 2)

    def resume(rank, kind=second):
        results = []
        for name in ("fresh", "later"):
            model, optimizer = build(kind, 1)
            values = load_checkpoint(tmp_path / name, model=model, optimizer=optimizer)
            results.append(trained(model, optimizer, 4 - values.get("step", 0)))
        assert values == {"step": 2}
        return results

    assert_close(ranks.agreed(before, start), expected, 1e-4)
    assert (tmp_path / "later/model.pt").exists() == (not first.startswith("fsdp") or before == 1)
    assert_close(ranks.agreed(after, resume), [expected] * 2, 1e-4)
    assert_close(resume(0, "plain"), [expected] * 2, 1e-4)


class Shadow:
    """A moving average of the user's own, whose tensors are sharded as the model's are."""

    def __init__(self, model):
        self.copies = [each.detach().clone() for each in model.parameters()]

    def state_dict(self):
        return {"copies": self.copies, "decay": 0.9}

    def load_state_dict(self, state):
        for ours, theirs in zip(self.copies, state["copies"], strict=True):
            ours.copy_(theirs)


def test_buffers_are_rank_zeros_and_any_object_may_hold_shards(ranks, tmp_path):
    def start(rank):
        model = fsdp2(network(nn.BatchNorm1d(8)))
        model[1].running_mean.fill_(rank)
        model[1].running_var.fill_(rank + 1)
        save(tmp_path, model=model, shadow=Shadow(model))

    def resume(rank):
        model = fsdp2(network(nn.BatchNorm1d(8), seed=1))
        shadow = Shadow(model)
        load_checkpoint(tmp_path, model=model, shadow=shadow)
        return as_lists(model), [each.full_tensor().tolist() for each in shadow.copies]

    ranks.run(3, start)
    reference = network(nn.BatchNorm1d(8))
    expected = as_lists(reference), [each.tolist() for each in reference.parameters()]
    assert ranks.agreed(2, resume) == expected


class Faulty:
    def __init__(self, fails):
        self.fails = fails

    def state_dict(self):
        return {"value": 1 / (not self.fails)}

    def load_state_dict(self, state):
        self.state_dict()


def test_a_failure_on_one_rank_raises_on_all(ranks, tmp_path):
    def saving(rank):
        save(tmp_path, faulty=Faulty(rank == 1), model=fsdp1(network()))

    assert "rank 1: In 'faulty': ZeroDivisionError" in ranks.refusal(2, saving)
    ranks.run(2, lambda rank: save(tmp_path, faulty=Faulty(False), model=fsdp2(network())))
    message = ranks.refusal(2, lambda rank: load_checkpoint(tmp_path, faulty=Faulty(rank == 1)))
    assert "rank 1: In 'faulty': ZeroDivisionError" in message
    wider = ranks.refusal(
        2, lambda rank: load_checkpoint(tmp_path, model=fsdp2(network(nn.Linear(8, 8))))
    )
    assert "does not fit" in wider
    (tmp_path / "model/__1_0.distcp").unlink()
    message = ranks.refusal(2, lambda rank: load_checkpoint(tmp_path, model=fsdp2(network())))
    assert "rank 1: In 'model': FileNotFoundError" in message


def stage(rank):
    """A part of a pipeline, which is sharded over its own ranks."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    return fully_shard(network(seed=rank), mesh=mesh["dp"])


def test_what_would_lose_state_is_refused(ranks, tmp_path):
    for job, message in [
        (lambda rank: save(tmp_path, model=stage(rank)), "another model on rank 1"),
        (
            lambda rank: save(
                tmp_path, model=fsdp1(network(), use_orig_params=True).module[0].module
            ),
            "only a piece of its weights",
        ),
        (lambda rank: save(tmp_path, model=fsdp1(network()).module), "only a piece of its weights"),
        (lambda rank: save(tmp_path, head=fsdp1(network()).module[2]), "only a piece"),
        (lambda rank: save(tmp_path, **{"ab"[rank]: network()}), "different objects"),
        (lambda rank: save(tmp_path, optimizer=build("fsdp1", 0)[1]), "Pass that model"),
        (lambda rank: save(tmp_path, optimizer=build("fsdp1_orig", 0)[1]), "Pass that model"),
    ]:
        assert message in ranks.refusal(2, job)
    save(tmp_path, epoch=1)

    def with_one(rank):
        stored = None if rank else Stored(LocalFileSystem(), str(tmp_path))
        transfer.load(current_context().exchange("load_checkpoint"), lambda: stored, {})

    assert "Only some ranks" in ranks.refusal(2, with_one)


def test_a_report_must_bring_every_part_that_has_files(ranks):
    def job(rank):
        def refusal(checkpoint, *brought, in_place=False):
            try:
                require_storable(checkpoint, brought, in_place=in_place)
            except SetupError as error:
                return str(error)

        whole, sharded = SimpleNamespace(), SimpleNamespace()
        for checkpoint, model in ((whole, network()), (sharded, fsdp2(network()))):
            pending = transfer.save(current_context().exchange("save"), {"model": model})
            pending.attach(checkpoint)
        assert refusal(whole, True, False) is refusal(sharded, True, True) is None
        assert "files on rank 0" in refusal(whole, False, True)
        assert "files on rank 1" in refusal(sharded, True, False)
        assert "NO_UPLOAD" in refusal(whole, True, True, in_place=True)
        pending.discard()
        assert "reported before" in refusal(sharded, True, True)

    ranks.run(2, job)
