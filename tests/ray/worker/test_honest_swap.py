"""A loop of the user's own: its scores are exact, or the sweep says that they are not."""

import copy
import tempfile
from functools import cache
from types import SimpleNamespace

import pytest
import ray.data
import ray.train
import torch
from ray import tune
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import prepare_data_loader, prepare_model
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import Mean, SyncValCallback, SyncValTrainer, WeightedBy, best_result, validate
from tests.helpers import logged
from tests.support.scripted import sweep

pytestmark = pytest.mark.slow

METRICS = {"val_loss": nn.CrossEntropyLoss()}
BEST, BEST_BY_ITS_OWN_NUMBER = 1.5, 2.5  # Learning rates.


@cache
def digits():
    inputs, target = load_digits(return_X_y=True)
    return torch.tensor(inputs / 16, dtype=torch.float32), torch.tensor(target)


def val_loader(rows=197):
    return DataLoader(TensorDataset(*(each[-rows:] for each in digits())), 32)


def trained(lr):
    torch.manual_seed(0)
    model = prepare_model(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    rows = TensorDataset(*(each[:1600] for each in digits()))
    for x, y in prepare_data_loader(DataLoader(rows, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def report(scores, model):
    with tempfile.TemporaryDirectory() as directory:
        torch.save(model.state_dict(), f"{directory}/model.pt")
        ray.train.report(scores, Checkpoint.from_directory(directory))


def own_scores(model, rows=197):
    """As in Ray's quick-start: a prepared loader, and a mean of batch means."""
    model.eval()
    with torch.no_grad():
        batches = [(model(x), y) for x, y in prepare_data_loader(val_loader(rows))]
    return {
        "val_loss": sum(nn.functional.cross_entropy(*each) for each in batches) / len(batches),
        "val_acc": sum((x.argmax(1) == y).float().mean() for x, y in batches) / len(batches),
        "rows": sum(len(y) for _, y in batches),
    }


def tutorial_loop(config):
    model = trained(config["lr"])
    report(own_scores(model, config.get("rows", 197)), model)


def true_loss(checkpoint):
    state = torch.load(f"{checkpoint.path}/model.pt")
    inputs, target = val_loader().dataset.tensors
    logits = inputs.double() @ state["module.weight"].double().T + state["module.bias"]
    return log_loss(target, logits.softmax(1))


def run(storage, loop, space, **trainer):
    with logged() as warnings:
        tuning = {"metric": "val_loss", "mode": "min"}
        callbacks = {"callbacks": [SyncValCallback("val_loss", "min")]}
        results = sweep(storage, loop, space, trainer=trainer, tuning=tuning, run=callbacks).fit()
    assert not results.errors
    return SimpleNamespace(results=results, warnings=warnings)


def warnings_of(*arguments):
    with logged() as warnings:
        best_result(*arguments)
    return warnings


RATES = {"lr": tune.grid_search([BEST, BEST_BY_ITS_OWN_NUMBER])}


@pytest.fixture(scope="module")
def swapped(cluster, tmp_path_factory):
    storage = tmp_path_factory.mktemp("swapped")
    return run(storage, tutorial_loop, RATES, reduce={"val_loss": WeightedBy("rows")})


@pytest.fixture(scope="module")
def fixed(cluster, tmp_path_factory):
    storage = tmp_path_factory.mktemp("fixed")
    return run(storage, tutorial_loop, RATES, val_data=val_loader(), val_metrics=METRICS)


def test_the_loops_own_numbers_pick_the_wrong_trial_and_the_driver_says_so_once(swapped):
    picked, other = sorted(swapped.results, key=lambda result: result.metrics["val_loss"])
    assert true_loss(other.checkpoint) < true_loss(picked.checkpoint) - 0.01
    (warning,) = swapped.warnings
    for part in ("In 2 of 2 trials", "198 rows read, 197 in the set", "a last batch of 3 "):
        assert part in warning
    assert "val_data=" in warning and "ignore_warnings=['inexact-validation']" in warning


def test_best_result_says_so_too_also_from_a_path(swapped):
    assert warnings_of(swapped.results) == swapped.warnings
    assert warnings_of(swapped.results.experiment_path) == swapped.warnings


def test_two_arguments_give_the_true_losses_and_the_right_trial(fixed):
    for result in fixed.results:
        assert result.metrics["val_loss"] == pytest.approx(true_loss(result.checkpoint), rel=1e-6)
    assert fixed.results.get_best_result().config["lr"] == BEST
    assert warnings_of(fixed.results) == []


def test_one_message_shows_the_exact_score_beside_the_loops(swapped, fixed):
    (message,) = fixed.warnings
    exact, own = (each.results[0].metrics["val_loss"] for each in (fixed, swapped))
    assert f"'val_loss' is {exact:.6g}, where the loop reported {own:.6g}" in message


def test_whoever_ranks_by_a_key_that_is_still_the_loops_own_is_warned(fixed):
    (warning,) = warnings_of(fixed.results, "val_acc", "max")
    assert "198 rows read" in warning


def varied_loop(config):
    model = trained(BEST)
    average = copy.deepcopy(model.module)
    nn.init.zeros_(average.bias)
    scores = own_scores(model, 128 if config["case"] == "full batches" else 197)
    if config["case"] != "full batches":
        scores = validate(model, prepare_data_loader(val_loader()), METRICS)
    report(scores, average if config["case"] == "saves another" else model)


@pytest.fixture(scope="module")
def varied(cluster, tmp_path_factory):
    cases = tune.grid_search(["full batches", "validate", "saves another"])
    return run(tmp_path_factory.mktemp("varied"), varied_loop, {"case": cases})


def test_full_batches_and_scores_from_validate_get_no_warning(varied):
    assert [warnings_of(varied.results[index], "val_loss", "min") for index in (0, 1)] == [[], []]


def test_a_checkpoint_with_other_weights_than_were_scored_gets_one(varied):
    (warning,) = varied.warnings
    assert "In 1 of 3 trials" in warning and "'unscored-checkpoint'" in warning
    assert warnings_of(varied.results.experiment_path) == [warning]


def shard_loop():
    model = prepare_model(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2):
        model(batch["id"].float()[:, None]).sum().backward()
        optimizer.step()
    with torch.no_grad():
        ids = [b["id"] for b in ray.train.get_dataset_shard("val").iter_torch_batches()]
    report({"mean": torch.cat(ids).float().mean()}, nn.Linear(1, 1))


def fit_on_shards(storage, **options):
    trainer = SyncValTrainer(
        shard_loop,
        scaling_config=ScalingConfig(num_workers=2),
        datasets={
            name: ray.data.from_items([{"id": i} for i in range(11)]) for name in ("train", "val")
        },
        run_config=RunConfig(storage_path=str(storage), name="run"),
        **options,
    )
    with logged() as warnings:
        return trainer.fit().metrics["mean"], warnings


@pytest.mark.usefixtures("cluster")
def test_a_lone_fit_on_a_shard_that_lost_rows_warns_until_its_advice_is_followed(tmp_path):
    _, (warning,) = fit_on_shards(tmp_path)
    assert "'val'" in warning and "10 rows read, 11 in the set" in warning
    assert "'train'" not in warning
    # The loop still reports a checkpoint of another model, and a number under the same name.
    found = fit_on_shards(
        tmp_path,
        val_data="val",
        val_metrics={"mean": Mean(lambda output, target: target)},
        val_step=lambda model, batch: (None, batch["id"]),
        ignore_warnings=["replaced-score", "unscored-checkpoint"],
    )
    assert found == (5.0, [])


@pytest.mark.usefixtures("cluster")
def test_the_warning_can_be_turned_off(tmp_path):
    found = run(tmp_path, tutorial_loop, {"lr": BEST}, ignore_warnings=["inexact-validation"])
    assert found.warnings == warnings_of(found.results) == []
