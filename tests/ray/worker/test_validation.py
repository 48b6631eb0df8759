"""`validate` inside Ray: prepared loaders, the trainer's own pass, and Ray Data."""

import os
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data
import ray.train
import torch
from ray import tune
from ray.train import DataConfig, RunConfig, ScalingConfig
from ray.train.torch import prepare_data_loader, prepare_model
from ray.tune.stopper import TimeoutStopper
from sklearn.metrics import f1_score, log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from ray_syncval import (
    Collect,
    Mean,
    Sum,
    SyncValTrainer,
    load_checkpoint,
    save_checkpoint,
    validate,
)
from ray_syncval._ray.worker.shards import ShardSplit
from tests.support.scripted import error_of, rank, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def labelled_rows():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(101, 4, generator=generator), torch.randint(3, (101,), generator=generator)


def make_loader(config):
    torch.rand(1)  # This must not shift the loop's random numbers.
    return DataLoader(TensorDataset(*labelled_rows()), config["batch_size"], shuffle=True)


def untouched_loop(config):
    errors = {"none": error_of(lambda: ray.train.report({}))}
    torch.manual_seed(rank())
    net = nn.Linear(4, 3)
    model = prepare_model(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.manual_seed(7)
    for _ in range(2):
        inputs, target = (each[rank() :: 2] for each in labelled_rows())
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        own = {"val_loss": 9.0} if rank() else {}  # The exact score takes its place.
        ray.train.report({"weight": net.weight, "bias": net.bias, "draw": torch.rand(1), **own})

    losses = TensorDataset(torch.tensor([10.0, 0, 0, 0, 0]), torch.zeros(5))
    padded = prepare_data_loader(DataLoader(losses, batch_size=1))
    prepared = validate(nn.Identity(), padded, {"loss": nn.L1Loss()})
    ray.train.report({"prepared": prepared["loss"], "errors": errors})
    prepare_model(nn.Linear(1, 1))
    ray.train.report({})


@pytest.fixture(scope="module")
def result(cluster, tmp_path_factory):
    metrics = {"val_loss": nn.CrossEntropyLoss(), "val_f1": MulticlassF1Score(3)}
    return sweep(
        tmp_path_factory.mktemp("validation"),
        untouched_loop,
        {"batch_size": 8},
        trainer={"val_data": make_loader, "val_metrics": metrics},
        tuning={"metric": "val_loss", "mode": "min"},
    ).fit()[0]


def test_the_trainer_adds_exact_scores_to_each_report(result):
    inputs, target = (each.numpy() for each in labelled_rows())
    reports = result.metrics_dataframe.head(2).to_dict("records")
    for report in reports:
        logits = inputs.astype(float) @ np.transpose(report["weight"]) + report["bias"]
        probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        assert report["val_loss"] == pytest.approx(log_loss(target, probabilities), rel=1e-6)
        assert report["val_f1"] == pytest.approx(
            f1_score(target, logits.argmax(1), average="macro")
        )
    assert reports[0]["val_loss"] != reports[1]["val_loss"]


def test_the_trainers_pass_leaves_the_loops_random_numbers_alone(result):
    generator = torch.Generator().manual_seed(7)
    expected = [torch.rand(1, generator=generator).item() for _ in range(2)]
    assert result.metrics_dataframe["draw"].head(2).tolist() == expected


def test_the_padding_of_a_prepared_loader_is_ignored(result):
    assert result.metrics["prepared"] == 2.0


def test_errors_say_what_to_do(result):
    assert "Call prepare_model" in result.metrics["errors"]["none"]
    assert "2 models went through" in str(result.error)
    assert "call ray_syncval.validate" in str(result.error)


def read_id(model, batch):
    return batch["id"], batch["id"]


ROWS = {"rows": Sum(lambda ids, _: len(ids)), "ids": Collect(lambda ids, _: ids, compute=sorted)}


def data_loop():
    def score(data, **options):
        return validate(nn.Identity(), data, ROWS, step=read_id, **options)

    prepare_model(nn.Linear(1, 1))
    train, exact, whole = map(ray.train.get_dataset_shard, ("train", "test", "whole"))
    hidden = (batch for batch in train.iter_torch_batches(batch_size=2))
    ray.train.report(
        {
            f"train_rows_{rank()}": sum(1 for _ in train.iter_rows()),
            "shard": score(exact),
            "batches": score(exact.iter_torch_batches(batch_size=2)),
            "generator": score(iter(exact.iter_torch_batches(batch_size=2)), presharded=True),
            "unsplit": score(whole),
            "equal": score(train),
            "equal_batches": score(train.iter_torch_batches(), presharded=True),
            "hidden": score(hidden, presharded=True),
            "drop_last": error_of(lambda: score(exact.iter_torch_batches(drop_last=True))),
            "unknown": error_of(lambda: ray.train.get_dataset_shard("nothing")),
        }
    )


@pytest.fixture(scope="module")
def data_metrics(cluster, tmp_path_factory):
    rows = ray.data.from_items(
        [{"id": i, "text": str(i)} for i in range(11)], override_num_blocks=4
    )
    ids = ray.data.from_items([{"id": i} for i in range(11)], override_num_blocks=4)
    trainer = SyncValTrainer(
        data_loop,
        scaling_config=ScalingConfig(num_workers=3),
        datasets={"train": ids, "test": ids, "whole": ids, "val": rows},
        dataset_config=DataConfig(datasets_to_split=["train", "test", "val"]),
        exact_datasets=["test"],
        val_data="val",
        val_metrics={"val_mean": Mean(lambda ids, _: ids)},
        val_step=read_id,
        run_config=RunConfig(storage_path=str(tmp_path_factory.mktemp("data"))),
    )
    return trainer.fit().metrics


@pytest.mark.parametrize(
    "form", ["shard", "batches", "generator", "unsplit", "equal", "equal_batches", "hidden"]
)
def test_a_dataset_loses_no_rows(data_metrics, form):
    assert data_metrics[form] == {"rows": 11, "ids": list(range(11))}


def test_a_dataset_named_in_val_data_is_exact_and_training_shards_stay_equal(data_metrics):
    assert data_metrics["val_mean"] == 5.0
    assert [data_metrics[f"train_rows_{worker}"] for worker in range(3)] == [3, 3, 3]


def test_a_read_that_drops_rows_and_an_unknown_name_are_refused(data_metrics):
    assert "drop_last=False" in data_metrics["drop_last"]
    assert "['test', 'train', 'val', 'whole']" in data_metrics["unknown"]


def scaled_loop(config):
    prepare_model(nn.Linear(1, 1))
    ray.train.report({"score": config["score"]})


def test_ray_data_runs_when_trials_could_hold_every_cpu(tmp_path):
    results = sweep(
        tmp_path,
        scaled_loop,
        {"score": tune.grid_search([1, 2])},
        trainer={
            "scaling_config": ScalingConfig(num_workers=2),
            "datasets": {"val": ray.data.range(11).map(lambda row: {"id": 2 * row["id"]})},
            "val_data": "val",
            "val_metrics": {"total": Sum(lambda ids, _: ids)},
            "val_step": read_id,
        },
    ).fit()
    assert [result.metrics["total"] for result in results] == [110, 110]


def test_one_trial_that_leaves_ray_data_no_cpu_gets_a_warning(tmp_path, warnings_given):
    options = {
        "scaling_config": ScalingConfig(num_workers=4),
        "datasets": {"val": ray.data.range(1)},
    }
    sweep(tmp_path, scaled_loop, {}, trainer=options, run={"stop": TimeoutStopper(1e-9)}).fit()
    assert len(warnings_given("can hold every CPU")) == 1


def averaging_loop():
    """It saves a moving average, which never met `prepare_model`, and is scored twice."""
    prepare_model(nn.Linear(4, 3))
    torch.manual_seed(0)
    average = nn.Linear(4, 3)
    for _ in range(2):
        checkpoint = save_checkpoint(model=average)
        ray.train.report({"val": {"own": 1}}, checkpoint)
        assert not os.path.exists(checkpoint.path)


def own_share(config):
    """A stream that one pass uses up."""
    return iter([[each[(slice(3), slice(3, 4))[rank()]] for each in labelled_rows()]])


def test_the_trainer_scores_the_saved_model_on_several_sets(tmp_path):
    inputs, target = labelled_rows()
    trainer = {
        "val_data": {
            "val": DataLoader(TensorDataset(inputs[:11], target[:11]), 4),
            "ood": make_loader,
            "share": own_share,
        },
        "val_metrics": {"loss": nn.CrossEntropyLoss()},
        "val_presharded": {"share": True},
        "val_expected_rows": {"val": 11},
        "val_max_batches": {"ood": 3},
    }
    tuning = {"metric": "val/loss", "mode": "min"}
    results = sweep(
        tmp_path, averaging_loop, {"batch_size": 8}, trainer=trainer, tuning=tuning
    ).fit()
    assert not results.errors
    model = nn.Linear(4, 3)
    load_checkpoint(results[0].checkpoint, model=model)
    probabilities = model(inputs).detach().double().softmax(1)
    val, ood, share = (
        log_loss(target[:n], probabilities[:n], labels=range(3)) for n in (11, 24, 4)
    )
    assert results[0].metrics["val"] == pytest.approx({"own": 1, "loss": val}, rel=1e-6)
    assert results[0].metrics["ood"] == pytest.approx({"loss": ood}, rel=1e-6)
    assert results[0].metrics_dataframe["share/loss"].tolist() == pytest.approx([share] * 2)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_ranks_rows_are_cut_from_either_kind_of_block(table):
    iterator = ray.data.from_blocks([table({"id": range(11)})]).iterator()
    blocks = [(ray.put(table({"id": range(11)})), 11)]
    shard = SimpleNamespace(iterator=iterator, blocks=lambda ranks: blocks)
    options = {"batch_size": 8, "batch_format": "pandas"}
    split = ShardSplit(shard, options, None, type(iterator)._iter_batches, 1, 2)
    assert split.make_even(0)
    assert [batch["id"].to_dict() for batch in split.read()] == [dict(enumerate(range(6, 11)))]
