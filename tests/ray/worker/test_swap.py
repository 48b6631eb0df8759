"""Hand-written loops with the swap alone, on 2 and 3 workers, against one process."""

import json
import time

import pytest
import ray.data
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import prepare_data_loader, prepare_model
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from ray_syncval import RankError, SyncValTrainer, reduce_metrics
from tests.helpers import labelled, logged, loss_of, network, train_step
from tests.support.scripted import TWO_AT_A_TIME, rank, sweep

pytestmark = pytest.mark.slow
ROWS = labelled(197)


def predictions(model, loader):
    model.eval()
    with torch.no_grad():
        pairs = [(model(inputs), target) for inputs, target in loader]
    return [torch.cat(each) for each in zip(*pairs, strict=True)]


def scores(logits, target):
    return {
        "val_loss": cross_entropy(logits, target).item(),
        "accuracy": (logits.argmax(1) == target).float().mean(),
        "f1": f1_score(target.tolist(), logits.argmax(1).tolist(), average="macro"),
        "auc": roc_auc_score(target.numpy(), logits.softmax(1).numpy(), multi_class="ovr"),
    }


def reference():
    found = scores(*predictions(network(), [ROWS.tensors]))
    return {key: float(value) for key, value in found.items()}


def plateau(loader, *, steps=True, after_step=lambda loss: None):
    """The rates and the losses of epochs that leave the model as it is, but for its last bias."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler, seen = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
    for bias in torch.randn(8, 3, generator=torch.Generator().manual_seed(0)) / 10:
        model[-1].bias.data = bias
        loss = cross_entropy(*predictions(model, loader))
        if steps:
            scheduler.step(loss)
        after_step(loss)
        seen += [optimizer.param_groups[0]["lr"], scheduler.best]
    return seen


def right_loops():
    with logged() as warnings:
        model, loader = prepare_model(network()), prepare_data_loader(DataLoader(ROWS, 32))
        own = scores(*predictions(model, loader))
        agreed = reduce_metrics(own)
        train_loss = 1.5 + 3 * (rank() == 0) * dist.get_world_size()
        ray.train.report({**own, "agreed": agreed, "train_loss": train_loss, "ruled": own["f1"]})
        found = {f"rates{rank()}": plateau(loader), f"f1_{rank()}": own["f1"]}
        barrier = lambda loss: dist.barrier()  # noqa: E731
        alone = plateau(DataLoader(ROWS, 32), steps=rank() == 0, after_step=barrier)
        shared = broadcast_from_rank_zero(None if rank() else nn.Linear(1, 1))
        shared(torch.ones(1)).backward()
        found[f"gradient{rank()}"] = type(shared.bias) is nn.Parameter and shared.bias.grad.item()
    ray.train.report({**found, "alone": None if rank() else alone, f"warnings{rank()}": warnings})
    if rank() == 0:  # It goes on when the others have returned, as to save a model.
        time.sleep(2)


def early_stop():
    model = prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train_step(model, optimizer, *ROWS.tensors)
        ray.train.report({"val_loss": loss_of(model.module, ROWS)})
        if rank() == 1:
            break


LOOPS = {"right": right_loops, "early stop": early_stop}


@pytest.fixture(scope="module", params=[2, 3])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def results(cluster, tmp_path_factory, size):
    scaling = ray.train.ScalingConfig(num_workers=size)
    with logged() as warnings:
        found = sweep(
            tmp_path_factory.mktemp("swap"),
            lambda config: LOOPS[config["loop"]](),
            {"loop": tune.grid_search(list(LOOPS))},
            trainer={"scaling_config": scaling, "reduce": {"ruled": "max"}},
            tuning={"metric": None, "mode": None, "max_concurrent_trials": 1},
        ).fit()
    assert found[0].error is None
    return {"warnings": warnings, **{each.config["loop"]: each for each in found}}


@pytest.fixture(scope="module")
def first(results):
    return results["right"].metrics_dataframe.iloc[0]


@pytest.fixture(scope="module")
def last(results):
    return results["right"].metrics


@pytest.mark.parametrize("prefix", ["", "agreed/"])
def test_a_report_and_reduce_metrics_give_the_scores_of_one_process(first, prefix):
    expected = reference()
    assert {key: first[prefix + key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_a_training_loss_is_not_weighted_and_a_rule_wins(first, last, size):
    assert first["train_loss"] == 4.5
    assert first["ruled"] == max(last[f"f1_{each}"] for each in range(size)) != first["f1"]


def test_a_plateau_gives_every_rank_the_rates_of_one_process(last, size):
    expected = plateau([ROWS.tensors])
    assert 1 > expected[-2] > 2**-7
    for each in range(size):
        assert last[f"rates{each}"] == last["rates0"] == pytest.approx(expected, rel=1e-6)
    assert last["alone"] == pytest.approx(expected, rel=1e-6)


def test_a_broadcast_module_has_gradients(last, size):
    assert [last[f"gradient{each}"] for each in range(size)] == [1.0] * size


def test_right_loops_get_no_warning(results, last, size):
    assert [last[f"warnings{each}"] for each in range(size)] == [[]] * size
    assert [each for each in results["warnings"] if "ignore_warnings" in each] == []


def test_a_rank_that_stops_early_alone_is_named_with_the_fix(results):
    """The trainer's timeout is half an hour."""
    failure = next(iter(results["early stop"].error.worker_failures.values()))
    assert isinstance(failure, RankError) and failure.ranks == (1,)
    assert "Rank 1 has returned" in str(failure) and "reduce_metrics" in str(failure)


def inexact_loop():
    """It ends by stopping early alone, where the others wait for a dataset's next epoch."""
    model, loader = prepare_model(network()), prepare_data_loader(DataLoader(ROWS, 32))
    own = scores(*predictions(model, loader))
    found = {"f1": own["f1"], f"f1_{rank()}": own["f1"], f"best{rank()}": plateau(loader)[-1]}
    for _ in range(2):
        list(ray.train.get_dataset_shard("train").iter_batches())
        ray.train.report(found)
        if rank() == 1:
            break


class Reports(ray.train.UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        self.path.write_text(json.dumps(metrics[0]))


def test_without_exact_validation_values_are_each_ranks_own_and_nothing_hangs(cluster, tmp_path):
    callbacks = [Reports(tmp_path / "report.json")]
    trainer = SyncValTrainer(
        inexact_loop,
        scaling_config=TWO_AT_A_TIME,
        datasets={"train": ray.data.from_items([{"id": each} for each in range(4)])},
        run_config=ray.train.RunConfig(storage_path=str(tmp_path), callbacks=callbacks),
        exact_validation=False,
    )
    with pytest.raises(ray.train.WorkerGroupError, match=r"Rank 1 has returned.*reduce_metrics"):
        trainer.fit()
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["f1"] == (found["f1_0"] + found["f1_1"]) / 2
    assert found["best0"] != found["best1"]
