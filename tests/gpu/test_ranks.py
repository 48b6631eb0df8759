"""Two ranks with their models on a device. On a real one they train over NCCL."""

from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score

from ray_syncval import Collect, Sum, SyncValError, WeightedBy, reduce_metrics, validate
from tests.gpu.conftest import load, save
from tests.helpers import LOSS, as_lists, class_loader, labelled, loss_of, network, train_step


def ddp(model, device):
    return DistributedDataParallel(model.to(device))


def fsdp1(model, device):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model[0] = FullyShardedDataParallel(model[0], device_id=device)
    return FullyShardedDataParallel(model, device_id=device)


def fsdp2(model, device, **options):
    from torch.distributed.fsdp import fully_shard

    options["mesh"] = dist.DeviceMesh.from_group(dist.group.WORLD, device.type)
    fully_shard(model.to(device)[0], **options)
    return fully_shard(model, **options)


def offloaded(model, device):
    from torch.distributed.fsdp import CPUOffloadPolicy

    return fsdp2(model, device, offload_policy=CPUOffloadPolicy(device.type == "cuda"))


def losses_between_steps(model, device, score):
    """On two ranks: even shares, uneven ones, and a rank without a batch."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for rows in (16, 11, 4):
        train_step(model, optimizer, *(each.to(device) for each in labelled(8, seed=1).tensors))
        losses.append(score(model, rows))
    return losses


def scored(model, rows):
    return validate(model, class_loader(rows), LOSS)["loss"]


def expected():
    """Not a constant: a rank must have its device before its first backward pass."""
    losses = losses_between_steps(network(), "cpu", lambda net, rows: loss_of(net, labelled(rows)))
    return pytest.approx(losses, rel=1e-5)


def test_ddp_is_scored_between_training_steps(devices):
    def job(rank, device):
        return losses_between_steps(ddp(network(), device), device, scored)

    assert devices.agreed(2, job) == expected()


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2, offloaded])
def test_fsdp_is_scored_between_training_steps_after_a_rank_has_failed(devices_or_cpu, wrap):
    def job(rank, device):
        model = wrap(network(), device)
        with pytest.raises(SyncValError, match=r"rank 1: .*ZeroDivisionError"):
            validate(model, class_loader(16), {"sum": Sum(lambda *_: 1 / (1 - rank))})
        return losses_between_steps(model, device, scored)

    assert devices_or_cpu.agreed(2, job) == expected()


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2, offloaded])
def test_shards_are_saved_and_loaded_without_the_default_group(devices_or_cpu, wrap, tmp_path):
    def job(rank, device):
        model, other = (wrap(network(seed=seed), device) for seed in (0, 1))
        with torch.no_grad():
            expected = model(inputs := torch.ones(1, 4, device=device)).tolist()
        before = dist.group.WORLD._get_sequence_number_for_group()
        save(tmp_path, model=model)
        load(tmp_path, model=other)
        # One is the barrier of `save`. The older FSDP gathers its weights to give or take a state.
        assert wrap is fsdp1 or dist.group.WORLD._get_sequence_number_for_group() == before + 1
        return other(inputs).tolist() == expected

    assert devices_or_cpu.agreed(2, job)


@pytest.mark.gpu
def test_a_default_group_that_is_bound_to_its_device(cuda):
    def job(rank, device):
        store = dist.PrefixStore("bound", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=device)
        losses = losses_between_steps(ddp(network(), device), device, scored)
        dist.all_reduce(ranks := torch.ones(1, device=device), group=dist.new_group())
        return losses, ranks.item()

    assert cuda.agreed(2, job) == (expected(), 2)


def test_state_on_the_host_and_values_on_the_device_are_reduced(devices):
    score, flag = torch.rand(41, generator=torch.Generator().manual_seed(0)), torch.arange(41) % 2

    def job(rank, device):
        model = nn.Identity()
        model.register_buffer("anchor", torch.zeros(1, device=device))
        metrics = {"host": BinaryAUROC(compute_on_cpu=True), "device": BinaryAUROC()}
        scores = validate(model, DataLoader(TensorDataset(score, flag), 4), metrics)
        values = {"loss": [1.0, 5.0][rank], "rows": [3, 1][rank], "top": [rank, 1 - rank]}
        values = {key: torch.tensor(value).to(device) for key, value in values.items()}
        return scores, reduce_metrics(values, {"loss": WeightedBy("rows"), "top": "max"})

    auroc = np.mean(score[flag == 1].numpy()[:, None] > score[flag == 0].numpy())
    scores, reduced = devices.agreed(2, job)
    assert scores == pytest.approx({"host": auroc, "device": auroc}, rel=1e-6)
    assert (reduced["loss"], reduced["top"]) == (2, [1, 1])


def test_the_bits_are_the_same_on_1_and_2_ranks(devices):
    def job(rank, device):
        metrics = {
            **LOSS,
            "sum": Sum(lambda output, _: output**9),
            "f1": MulticlassF1Score(3),
            "rows": Collect(lambda _, target: target),
        }
        return validate(ddp(network(), device), class_loader(31, 7, shuffle=True), metrics)

    alone = devices.agreed(1, job)
    assert devices.agreed(2, job) == alone
    assert alone["rows"] == labelled(31).tensors[1].tolist()


def test_rank_0_s_batch_norm_statistics_are_lent_through_the_host(devices):
    def job(rank, device):
        model = ddp(network(nn.BatchNorm1d(8)), device)
        model.module[1].running_mean += 5 * rank
        before = as_lists(model)
        return scored(model, 21), as_lists(model) == before

    loss = loss_of(network(nn.BatchNorm1d(8)), labelled(21))
    assert devices.agreed(2, job) == (pytest.approx(loss, rel=1e-5), True)


def test_extra_state_is_lent_put_back_and_loaded_on_its_device(devices, tmp_path):
    class Scaled(nn.Module):
        def forward(self, values):
            return values * self.scale

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    def job(rank, device):
        model = network(Scaled()).to(device)
        model[1].scale = torch.full((8,), 1.0 + rank, device=device)
        loss = scored(model, 9)
        save(tmp_path, model=model)
        (other := network(Scaled()).to(device))[1].scale = torch.zeros(8, device=device)
        load(tmp_path, model=other)
        for scale in (model[1].scale, other[1].scale):
            assert scale.device == device and scale.tolist() == [1 + rank] * 8
        return loss

    assert devices.agreed(2, job) == pytest.approx(loss_of(network(), labelled(9)), rel=1e-5)


def test_one_value_that_differs_in_a_large_weight_is_refused(devices):
    def job(rank, device):
        model = network()
        model.table = nn.Parameter(torch.zeros(300_001))
        model.table.data[123_456] = rank
        scored(model.to(device), 9)

    assert "as in 'table'" in devices.refusal(2, job)


def test_a_rank_that_runs_out_of_memory_fails_all_and_training_goes_on(devices):
    def job(rank, device):
        def step(model, batch):
            torch.empty(2**50 * rank, device=device)
            return model(batch[0]), batch[1]

        model = ddp(network(), device)
        with pytest.raises(SyncValError, match=r"rank 1: .*memory"):
            validate(model, class_loader(9), LOSS, step=step)
        return losses_between_steps(model, device, scored)

    assert devices.agreed(2, job) == expected()


def test_a_collective_on_autograd_s_thread_is_refused(devices):
    def job(rank, device):
        def summed(gradient):
            with suppress(SyncValError):  # It must not leave the hook, on the stand-in.
                dist.all_reduce(gradient.clone())

        def step(model, batch):
            with torch.enable_grad():
                leaf = batch[0].clone().requires_grad_()
                leaf.register_hook(summed)
                leaf.sum().backward()
            return model(batch[0]), batch[1]

        validate(network().to(device), class_loader(9), LOSS, step=step)

    assert "torch.distributed's all_reduce" in devices.refusal(2, job)
