"""Hand-written validation loops with the swap alone, against one process, on 2 and 3 workers."""

import os
import tempfile
import time
import zlib
from functools import cache, partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray.data
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchmetrics import F1Score

from ray_syncval import RankError, reduce_metrics
from tests.helpers import labelled, logged, loss_of, network, train_step
from tests.support.scripted import Recorder, rank, sweep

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


def gathered_and_trimmed(model, join=lambda parts: torch.stack(parts, 1).flatten(), rows=ROWS):
    own = row_losses(model, loader(rows=rows))
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
    return join(parts)[:rows].mean().item()


def gathered_as_objects(model):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), row_losses(model, loader()))
    return torch.cat(parts).mean().item()


def with_a_loader_for_the_rest(model):
    """As in PyTorch's ImageNet example."""
    rows = labelled(ROWS)
    sampler = DistributedSampler(rows, shuffle=False, drop_last=True)
    total = summed(row_losses(model, DataLoader(rows, 32, sampler=sampler)).sum())
    rest = Subset(rows, range(len(sampler) * dist.get_world_size(), ROWS))
    return (total + row_losses(model, DataLoader(rest, 32)).sum()).item() / ROWS


@torch.no_grad()
def added_as_tensors(model):
    return sum(cross_entropy(model(x), y) for x, y in loader()) / len(loader())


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
    "batch means": (lambda m: batch_means(m, loader()), true_loss, EXACT),
    "tiny batch means": (lambda m: batch_means(m, loader(4)), true_loss, EXACT),
    "added as tensors": (added_as_tensors, true_loss, NEAR),
    "shuffled": (lambda m: batch_means(m, loader(shuffle=True)), true_loss, EXACT),
    "by its length": (by_its_length, true_loss, EXACT),
    "inside each batch": (lambda m: inside_each_batch(m, loader()), true_loss, EXACT),
    "reduced in each batch": (lambda m: reduced_in_each_batch(m, loader()), true_loss, NEAR),
    "FSDP": (sharded, true_loss, EXACT),
    "by a share of the set": (by_a_share_of_the_set, true_loss, NEAR / 10),
    "counted": (lambda m: counted(m, loader()), true_loss, EXACT),
    "counted and reduced": (lambda m: counted(m, loader(), summed), true_loss, EXACT),
    "tiny batches": (lambda m: counted(m, loader(2)), true_loss, EXACT),
    "with a worker": (lambda m: counted(m, loader(num_workers=1)), true_loss, EXACT),
    "gathered and trimmed": (gathered_and_trimmed, true_loss, EXACT),
    "joined and trimmed": (
        lambda m: gathered_and_trimmed(m, torch.cat, 199),
        partial(true_loss, 199),
        EXACT,
    ),
    "with a loader for the rest": (with_a_loader_for_the_rest, true_loss, EXACT),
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
        EXACT,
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


def rays_answers():
    """What Ray promises to any loop."""
    train, val = map(ray.train.get_dataset_shard, ("train", "val"))
    with pytest.raises(KeyError):
        ray.train.get_dataset_shard("unknown")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"rank{rank()}").touch()
        ray.train.report({"step": 0}, Checkpoint(directory) if rank() else None)
        own_files = len(os.listdir(directory))
    barrier()
    shared = broadcast_from_rank_zero(None if rank() else nn.Linear(1, 1))
    shared(torch.ones(1)).backward()
    reported = ray.train.get_all_reported_checkpoints()
    return {
        "rows": sum(1 for _ in train.iter_rows()),
        "unscored rows": sum(len(batch["y"]) for batch in val.iter_batches()),
        "setting": ray.data.DataContext.get_current().get_config("ours"),
        "own files": own_files,
        "reported": [(os.listdir(each.checkpoint.path), each.metrics) for each in reported],
        "gradient": type(shared.bias) is nn.Parameter and shared.bias.grad.item(),
    }


def as_under_torch_trainer():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, {**rays_answers(), "weights": trained_weights()})
    return found


def predictions(model, data):
    model.eval()
    with torch.no_grad():
        pairs = [(model(inputs), target) for inputs, target in data]
    return [torch.cat(each) for each in zip(*pairs, strict=True)]


def scores(logits, target):
    return {
        "val_loss": cross_entropy(logits, target).item(),
        "accuracy": (logits.argmax(1) == target).float().mean(),
        "f1": f1_score(target.tolist(), logits.argmax(1).tolist(), average="macro"),
        "auc": roc_auc_score(target.numpy(), logits.softmax(1).numpy(), multi_class="ovr"),
    }


def reference():
    found = scores(*predictions(network(), [labelled(ROWS).tensors]))
    return {key: float(value) for key, value in found.items()}


def plateau(data, *, steps=True, after_step=lambda loss: None):
    """The rates and the losses of epochs that leave the model as it is, but for its last bias."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler, seen = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
    for bias in torch.randn(8, 3, generator=torch.Generator().manual_seed(0)) / 10:
        model[-1].bias.data = bias
        loss = cross_entropy(*predictions(model, data))
        if steps:
            scheduler.step(loss)
        after_step(loss)
        seen += [optimizer.param_groups[0]["lr"], scheduler.best]
    return seen


def right_loops():
    with logged() as warnings:
        ray.train.report({"unchanged": repr(as_under_torch_trainer())})
        model = prepare_model(network()).eval()
        for name, (loop, *_) in LOOPS.items():
            score = loop(model)
            ray.train.report({} if score is None else {name: score})
        own = scores(*predictions(model, loader()))
        agreed = reduce_metrics(own)
        train_loss = 1.5 + 3 * (rank() == 0) * dist.get_world_size()
        ray.train.report({**own, "agreed": agreed, "train_loss": train_loss, "ruled": own["f1"]})
        found = {f"rates{rank()}": plateau(loader()), f"f1_{rank()}": own["f1"]}
        whole = DataLoader(labelled(ROWS), 32)
        alone = plateau(whole, steps=rank() == 0, after_step=lambda loss: dist.barrier())
    ray.train.report({**found, "alone": None if rank() else alone, f"warnings{rank()}": warnings})
    if rank() == 0:  # It goes on when the others have returned, as to save a model.
        time.sleep(2)


def early_stop():
    model = prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train_step(model, optimizer, *labelled(ROWS).tensors)
        ray.train.report({"epoch": 0})
        if rank() == 1:
            break


def dataset(rows):
    inputs, target = labelled(rows).tensors
    items = [{"x": x.numpy(), "y": y.item()} for x, y in zip(inputs, target, strict=True)]
    return ray.data.from_items(items, override_num_blocks=3 if rows == ROWS else 1)


def trainer_options(workers):
    datasets = {name: dataset(rows) for name, rows in {**DATASETS, "train": 137}.items()}
    return {"scaling_config": ScalingConfig(num_workers=workers), "datasets": datasets}


@pytest.fixture(scope="module")
def setting(cluster):
    ray.data.DataContext.get_current().set_config("ours", "from the driver")
    yield
    ray.data.DataContext.get_current().remove_config("ours")


def swept(storage, size):
    """One sweep has all the loops, and `found` has the keys of all their reports."""
    recorder = Recorder()
    with logged() as warnings:
        right, stopped = sweep(
            storage,
            lambda config: early_stop() if config["stops"] else right_loops(),
            {"stops": tune.grid_search([False, True])},
            trainer={**trainer_options(size), "reduce": {"ruled": "max"}},
            tuning={"metric": None, "mode": None, "max_concurrent_trials": 1},
            run={"callbacks": [recorder]},
        ).fit()
    assert right.error is None
    found = {key: value for report in recorder.reports for key, value in report.items()}
    return SimpleNamespace(size=size, found=found, warnings=warnings, error=stopped.error)


@pytest.fixture(scope="module")
def runs(setting, tmp_path_factory):
    return cache(lambda size: swept(tmp_path_factory.mktemp("swap"), size))


@pytest.fixture(scope="module", params=[2, 3])
def run(runs, request):
    return runs(request.param)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_reports_what_one_process_gets(run, name):
    _, expected, tolerance = LOOPS[name]
    assert run.found[name] == pytest.approx(expected(), rel=tolerance)


def test_a_report_and_reduce_metrics_give_the_scores_of_one_process(run):
    expected = reference()
    for found in (run.found, run.found["agreed"]):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_a_training_loss_is_not_weighted_and_a_rule_wins(run):
    found = run.found
    assert found["train_loss"] == 4.5
    assert found["ruled"] == max(found[f"f1_{each}"] for each in range(run.size)) != found["f1"]


def test_a_plateau_gives_every_rank_the_rates_of_one_process(run):
    found, expected = run.found, plateau([labelled(ROWS).tensors])
    assert 1 > expected[-2] > 2**-7
    for each in range(run.size):
        assert found[f"rates{each}"] == found["rates0"] == pytest.approx(expected, rel=1e-6)
    assert found["alone"] == pytest.approx(expected, rel=1e-6)


def test_right_loops_get_no_warning(run):
    assert [run.found[f"warnings{each}"] for each in range(run.size)] == [[]] * run.size
    assert [each for each in run.warnings if "ignore_warnings" in each] == []


def test_a_rank_that_stops_early_alone_is_named_with_the_fix(run):
    """The trainer's timeout is half an hour."""
    failure = next(iter(run.error.worker_failures.values()))
    assert isinstance(failure, RankError) and failure.ranks == (1,)
    assert "Rank 1 has returned" in str(failure) and "reduce_metrics" in str(failure)


def test_the_weights_and_rays_answers_are_those_under_torch_trainer(runs, tmp_path):
    def loop():
        (tmp_path / f"{rank()}.txt").write_text(repr(as_under_torch_trainer()))

    TorchTrainer(loop, run_config=RunConfig(storage_path=str(tmp_path)), **trainer_options(2)).fit()
    assert runs(2).found["unchanged"] == (tmp_path / "0.txt").read_text()
