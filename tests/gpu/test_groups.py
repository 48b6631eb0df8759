"""Process groups on one GPU. NCCL refuses two ranks on one device, so two ranks train over gloo."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score

from ray_syncval import Collect, Sum, SyncValError, reduce_metrics, validate
from tests.helpers import LOSS, as_lists, class_loader, labelled, loss_of, network, train_step

pytestmark = pytest.mark.gpu
GPU = "cuda:0"


def ddp(model):
    return DistributedDataParallel(model.to(GPU))


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device(GPU))
    return FullyShardedDataParallel(model, device_id=torch.device(GPU))


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    model.to(GPU)
    # `init_device_mesh` would put NCCL beside a gloo default group.
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, torch.device(GPU).type)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def on_gpu(dataset):
    return [tensor.to(GPU) for tensor in dataset.tensors]


@pytest.mark.parametrize("wrap", [ddp, fsdp1, fsdp2])
@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
@pytest.mark.parametrize("rows", [4, 11])  # On two ranks: 1 and 0 batches, then 1 and 2.
def test_a_wrapped_model_is_scored_between_training_steps(gpu_ranks, wrap, size, backend, rows):
    def job(rank):
        model = wrap(network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        losses = []
        for _ in range(3):
            losses.append(validate(model, class_loader(rows), LOSS)["loss"])
            train_step(model, optimizer, *on_gpu(labelled(8, seed=1)))
        return losses

    model, expected = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        expected.append(loss_of(model, labelled(rows)))
        train_step(model, optimizer, *labelled(8, seed=1).tensors)
    assert gpu_ranks.agreed(size, job, backend=backend) == pytest.approx(expected, rel=1e-5)


def test_a_default_group_that_takes_only_gpu_tensors(gpu_ranks):
    generator = torch.Generator().manual_seed(0)
    score, flag = torch.rand(41, generator=generator), torch.arange(41) % 2

    def job(rank):
        with pytest.raises(RuntimeError, match="cpu"):
            dist.all_reduce(torch.ones(1))
        metrics = {"auroc": BinaryAUROC(compute_on_cpu=True)}
        loader = DataLoader(TensorDataset(score, flag), 4)
        model = nn.Identity()
        on_host = validate(model, loader, metrics)
        model.register_buffer("anchor", torch.zeros(1, device=GPU))
        reduced = reduce_metrics({"rank": torch.tensor(float(rank), device=GPU)})
        return on_host["auroc"], validate(model, loader, metrics)["auroc"], reduced["rank"]

    pairs = score[flag == 1].numpy()[:, None] > score[flag == 0].numpy()
    expected = np.mean(pairs), np.mean(pairs), 0.5
    assert gpu_ranks.agreed(2, job, backend="cuda:nccl") == pytest.approx(expected, rel=1e-6)


def test_the_bits_are_the_same_on_1_and_2_ranks(gpu_ranks):
    def job(rank):
        metrics = {
            **LOSS,
            "sum": Sum(lambda output, _: output**9),
            "f1": MulticlassF1Score(3),
            "rows": Collect(lambda _, target: target),
        }
        return validate(ddp(network()), class_loader(101, 7, shuffle=True), metrics)

    alone = gpu_ranks.agreed(1, job, backend="nccl")
    assert gpu_ranks.agreed(2, job) == alone
    assert alone["rows"] == labelled(101).tensors[1].tolist()


def test_rank_0_s_batch_norm_statistics_are_lent_through_the_host(gpu_ranks):
    def job(rank):
        model = ddp(network(nn.BatchNorm1d(8)))
        model.module[1].running_mean += 5 * rank
        before = as_lists(model)
        return validate(model, class_loader(21), LOSS)["loss"], as_lists(model) == before

    expected = loss_of(network(nn.BatchNorm1d(8)), labelled(21))
    assert gpu_ranks.agreed(2, job) == (pytest.approx(expected, rel=1e-5), True)


def test_running_out_of_device_memory_on_one_rank_raises_on_all(gpu_ranks):
    def job(rank):
        def step(model, batch):
            torch.empty(2**50 * rank, device=GPU)
            return model(batch[0]), batch[1]

        model = ddp(network())
        with pytest.raises(SyncValError, match="rank 1: OutOfMemoryError"):
            validate(model, class_loader(9), LOSS, step=step)
        return validate(model, class_loader(9), LOSS)["loss"]

    assert gpu_ranks.agreed(2, job) == pytest.approx(loss_of(network(), labelled(9)), rel=1e-5)
