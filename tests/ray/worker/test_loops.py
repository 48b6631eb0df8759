"""Hand-written validation loops with the swap alone, against one process, all in one run."""

import json
import zlib
from functools import partial
from itertools import chain

import pytest
import ray.data
import ray.train
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from sklearn.metrics import f1_score
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics import F1Score

from ray_syncval import SyncValTrainer
from tests.helpers import labelled, logged, loss_of, network, train_step

pytestmark = pytest.mark.slow

ROWS = 197
DATASETS = {"val": ROWS, "test": 322}


def loader(size=32, rows=ROWS, **options):
    return prepare_data_loader(DataLoader(labelled(rows), size, **options))


def batches_of(name):
    batches = ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=32)
    return ((batch["x"], batch["y"]) for batch in batches)


def summed(value):
    dist.all_reduce(total := torch.as_tensor(value).clone())
    return total


@torch.no_grad()
def batch_means(model, data):
    losses = [cross_entropy(model(x), y).item() for x, y in data]
    return sum(losses) / len(losses)


def by_its_length(model):
    data = loader(48 // dist.get_world_size())
    count = len(data)
    model.eval()
    with torch.no_grad():
        return sum(cross_entropy(model(x), y).item() for x, y in data) / count


def inside_each_batch(model, data):
    losses = []
    for x, y in data:
        with torch.no_grad():
            losses.append(cross_entropy(model(x), y).item())
    return sum(losses) / len(losses)


@torch.no_grad()
def reduced_in_each_batch(model, data):
    losses = [summed(cross_entropy(model(x), y)).item() for x, y in data]
    return sum(losses) / len(losses) / dist.get_world_size()


def sharded(_):
    model = network().eval()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return batch_means(model, loader())


@torch.no_grad()
def row_losses(model, data):
    return torch.cat([cross_entropy(model(x), y, reduction="none") for x, y in data])


def counted(model, data, reduce=lambda value: value):
    losses = row_losses(model, data)
    return float(reduce(losses.sum()) / reduce(len(losses)))


def gathered_and_trimmed(model):
    own = row_losses(model, loader())
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
    return torch.stack(parts, 1).flatten()[:ROWS].mean().item()


def gathered_as_objects(model):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), row_losses(model, loader()))
    return torch.cat(parts).mean().item()


def on_rank_zero(model):
    if dist.get_rank() == 0:
        return counted(model.module, DataLoader(labelled(ROWS), 32))
    return None


def by_a_share_of_the_set(model):
    total = 0
    for x, y in loader():
        with torch.no_grad():
            total += cross_entropy(model(x), y, reduction="sum").item()
    # What its divisor makes of the true mean is taken out again.
    share = ROWS // dist.get_world_size()
    return total / share * (share * dist.get_world_size() / ROWS)


@torch.no_grad()
def torchmetrics_f1(model):
    metric = F1Score("multiclass", num_classes=3, average="macro")
    for x, y in loader():
        metric.update(model(x), y)
    return metric.compute().item()


@torch.no_grad()
def sklearns_f1(model, data):
    pairs = [zip(y.tolist(), model(x).argmax(1).tolist(), strict=True) for x, y in data]
    return f1_score(*map(list, zip(*chain(*pairs), strict=True)), average="macro")


def true_loss(rows=ROWS):
    return loss_of(network(), labelled(rows))


def true_f1():
    inputs, target = labelled(ROWS).tensors
    return f1_score(target, network()(inputs).argmax(1), average="macro")


NEAR, EXACT = 5e-3, 1e-6
# Each loop, its answer in one process, and how near it must come.
LOOPS = {
    "batch means": (lambda m: batch_means(m, loader()), true_loss, NEAR),
    "shuffled": (lambda m: batch_means(m, loader(shuffle=True)), true_loss, NEAR),
    "by its length": (by_its_length, true_loss, NEAR),
    "inside each batch": (lambda m: inside_each_batch(m, loader()), true_loss, NEAR),
    "reduced in each batch": (lambda m: reduced_in_each_batch(m, loader()), true_loss, NEAR),
    "FSDP": (sharded, true_loss, NEAR),
    "by a share of the set": (by_a_share_of_the_set, true_loss, NEAR / 10),
    "counted": (lambda m: counted(m, loader()), true_loss, EXACT),
    "counted and reduced": (lambda m: counted(m, loader(), summed), true_loss, EXACT),
    "tiny batches": (lambda m: counted(m, loader(2)), true_loss, EXACT),
    "with a worker": (lambda m: counted(m, loader(num_workers=1)), true_loss, EXACT),
    "gathered and trimmed": (gathered_and_trimmed, true_loss, EXACT),
    "gathered as objects": (gathered_as_objects, true_loss, EXACT),
    "on rank 0": (on_rank_zero, true_loss, EXACT),
    "torchmetrics": (torchmetrics_f1, true_f1, EXACT),
    "scikit-learn": (lambda m: sklearns_f1(m, loader()), true_f1, EXACT),
    "dataset, counted": (lambda m: counted(m, batches_of("val")), true_loss, EXACT),
    "dataset, scikit-learn": (lambda m: sklearns_f1(m, batches_of("val")), true_f1, EXACT),
    "dataset, reduced": (lambda m: reduced_in_each_batch(m, batches_of("val")), true_loss, NEAR),
    "dataset, batch means": (
        lambda m: inside_each_batch(m, batches_of("test")),
        partial(true_loss, 322),
        NEAR,
    ),
}


def trained_weights():
    """Training as it comes in many scripts, with validation in between."""
    torch.manual_seed(0)
    model = prepare_model(network(nn.BatchNorm1d(8), nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data, val = loader(rows=135, shuffle=True), loader()
    for mode in (model.train, model.eval):
        for epoch in (data, batches_of("train")):
            mode()
            for x, y in epoch:
                train_step(model, optimizer, x, y)
            model.eval()
            batch_means(model, val)
            inside_each_batch(model, loader())
    return zlib.crc32(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))


def all_loops(config):
    ray.train.report({"weights": trained_weights()})
    model = prepare_model(network()).eval()
    for name in config["loops"]:
        score = LOOPS[name][0](model)
        ray.train.report({} if score is None else {name: score})


def dataset(rows):
    inputs, target = labelled(rows).tensors
    items = [{"x": x.numpy(), "y": y.item()} for x, y in zip(inputs, target, strict=True)]
    return ray.data.from_items(items, override_num_blocks=3 if rows == ROWS else 1)


class Reports(ray.train.UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        with open(self.path, "a") as file:
            print(json.dumps(metrics[0]), file=file)


def fit(kind, storage, workers, loops):
    trainer = kind(
        all_loops,
        train_loop_config={"loops": loops},
        scaling_config=ScalingConfig(num_workers=workers),
        datasets={name: dataset(rows) for name, rows in {**DATASETS, "train": 137}.items()},
        run_config=RunConfig(storage_path=str(storage), callbacks=[Reports(storage / "reports")]),
    )
    with logged() as warnings:
        trainer.fit()
    reports = map(json.loads, (storage / "reports").read_text().splitlines())
    return {key: value for report in reports for key, value in report.items()}, warnings


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    return {n: fit(SyncValTrainer, tmp_path_factory.mktemp("swap"), n, [*LOOPS]) for n in (2, 3)}


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_reports_what_one_process_gets(runs, name, workers):
    _, reference, tolerance = LOOPS[name]
    assert runs[workers][0][name] == pytest.approx(reference(), rel=tolerance)


def test_none_of_them_gets_a_warning(runs):
    assert [warnings for _, warnings in runs.values()] == [[], []]


def test_training_gives_the_weights_that_it_gives_under_torch_trainer(runs, tmp_path):
    assert runs[2][0]["weights"] == fit(TorchTrainer, tmp_path, 2, [])[0]["weights"]
