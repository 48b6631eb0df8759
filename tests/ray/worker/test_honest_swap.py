"""A sweep over a loop of the user's own: the swap alone picks the right trial."""

import copy
import tempfile
from functools import cache
from types import SimpleNamespace

import pytest
import ray.data
import ray.train
import torch
from ray import tune
from ray.train import Checkpoint
from ray.train.torch import prepare_data_loader, prepare_model
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, log_loss
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValCallback, best_result, validate
from tests.helpers import logged
from tests.support.scripted import rank, sweep

pytestmark = pytest.mark.slow

METRICS = {"val_loss": nn.CrossEntropyLoss()}
BEST, BEST_BY_PADDED_BATCHES = 1.5, 2.5  # Learning rates.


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


RATES = {"lr": tune.grid_search([BEST, BEST_BY_PADDED_BATCHES])}


@pytest.fixture(scope="module")
def swapped(cluster, tmp_path_factory):
    return run(tmp_path_factory.mktemp("swapped"), tutorial_loop, RATES)


@pytest.fixture(scope="module")
def fixed(cluster, tmp_path_factory):
    """The loop's own validation is left as it is, and the trainer's gives one of its keys."""
    options = {"val_data": val_loader(), "val_metrics": METRICS, "exact_validation": False}
    return run(tmp_path_factory.mktemp("fixed"), tutorial_loop, RATES, **options)


def test_the_swap_alone_picks_the_right_trial_and_gives_no_warning(swapped):
    for result in swapped.results:
        assert result.metrics["val_loss"] == pytest.approx(true_loss(result.checkpoint), rel=5e-3)
    assert swapped.results.get_best_result().config["lr"] == BEST
    assert swapped.warnings == warnings_of(swapped.results) == []


def test_two_arguments_give_the_true_losses_and_the_right_trial(fixed):
    for result in fixed.results:
        assert result.metrics["val_loss"] == pytest.approx(true_loss(result.checkpoint), rel=1e-6)
    assert fixed.results.get_best_result().config["lr"] == BEST
    assert warnings_of(fixed.results) == []


def test_one_message_shows_the_exact_score_beside_the_loops(fixed):
    (message,) = fixed.warnings
    assert f"'val_loss' is {fixed.results[0].metrics['val_loss']:.6g}, where the loop" in message


def test_whoever_ranks_by_a_key_from_padded_batches_is_warned_also_from_a_path(fixed):
    assert fixed.results[0].metrics["rows"] == 99
    (warning,) = warnings_of(fixed.results, "val_acc", "max")
    assert "In 2 of 2 trials" in warning and "198 rows read, 197 in the set" in warning
    assert "ignore_warnings=['inexact-validation']" in warning
    assert warnings_of(fixed.results.experiment_path, "val_acc", "max") == [warning]


def shard_loop():
    model = prepare_model(nn.Linear(1, 1)).eval()

    def rows_in(name, size):
        batches = ray.train.get_dataset_shard(name).iter_torch_batches(batch_size=size)
        with torch.no_grad():
            return sum(len(model(batch["id"].float()[:, None])) for batch in batches)

    ray.train.report({"val_loss": 9, "even": rows_in("val", 4), "single": rows_in("val", 1)})


def varied_loop(config):
    if config["case"] == "dataset":
        return shard_loop()
    model = trained(BEST)
    average = copy.deepcopy(model.module)
    nn.init.zeros_(average.bias)
    scores = own_scores(model, 128 if config["case"] == "full batches" else 197)
    if config["case"] != "full batches":
        scores = validate(model, prepare_data_loader(val_loader()), METRICS)
    return report(scores, average if config["case"] == "saves another" else model)


@pytest.fixture(scope="module")
def varied(cluster, tmp_path_factory):
    cases = tune.grid_search(["full batches", "validate", "saves another", "dataset"])
    options = {
        "datasets": {"val": ray.data.range(11, override_num_blocks=2).map_batches(lambda b: b)},
        "reduce": {"even": "sum", "single": "sum"},
    }
    return run(tmp_path_factory.mktemp("varied"), varied_loop, {"case": cases}, **options)


def test_scores_of_the_weights_that_are_saved_get_no_warning(varied):
    assert [warnings_of(varied.results[index], "val_loss", "min") for index in (0, 1)] == [[], []]


def test_a_checkpoint_with_other_weights_than_were_scored_gets_one(varied):
    (warning,) = [each for each in varied.warnings if "'unscored-checkpoint'" in each]
    assert "In 1 of 4 trials" in warning
    assert warning in warnings_of(varied.results.experiment_path)


def test_a_dataset_that_is_computed_loses_no_row_or_the_sweep_says_so(varied):
    assert [varied.results[3].metrics[name] for name in ("even", "single")] == [11, 10]
    (warning,) = [each for each in varied.warnings if "inexact-validation" in each]
    assert "'val'" in warning and "larger batches" in warning


def inexact_loop():
    """It ends by stopping early alone, where the others wait for a dataset's next epoch."""
    model = trained(BEST).eval()
    with torch.no_grad():
        pairs = [(y, model(x).argmax(1)) for x, y in prepare_data_loader(val_loader())]
    f1 = f1_score(*map(torch.cat, zip(*pairs, strict=True)), average="macro")
    scheduler = ReduceLROnPlateau(torch.optim.SGD(model.parameters(), 1.0))
    scheduler.step(f1)
    for _ in range(2):
        list(ray.train.get_dataset_shard("train").iter_batches())
        report({"score": f1, f"own{rank()}": [f1, scheduler.best]}, model)
        if rank() == 1:
            break


@pytest.mark.usefixtures("cluster")
def test_without_exact_validation_values_are_each_ranks_own_and_nothing_hangs(tmp_path):
    trainer = {
        "datasets": {"train": ray.data.from_items([{"id": each} for each in range(4)])},
        "exact_validation": False,
        "ignore_warnings": ["inexact-validation"],
    }
    with logged() as warnings:
        (result,) = results = sweep(tmp_path, inexact_loop, {}, trainer=trainer).fit()
    assert "Rank 1 has returned" in str(result.error) and "reduce_metrics" in str(result.error)
    (first, best), (second, other) = result.metrics["own0"], result.metrics["own1"]
    assert result.metrics["score"] == (first + second) / 2
    assert best == first != second == other
    assert [each for each in warnings + warnings_of(results) if "inexact" in each] == []
