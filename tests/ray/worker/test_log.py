"""`log` in real trials."""

import json
import math
import time
from pathlib import Path

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import SetupError, SyncValTrainer, WeightedBy, log
from ray_syncval._ray.worker import log as log_collector
from tests.support.scripted import error_of, eventually, rank, sweep


def stored(directory):
    """Each key's values, by step."""
    values = {}
    for path in sorted(Path(directory).glob("log-*.jsonl")):
        for line in map(json.loads, path.read_text().splitlines()):
            assert line["version"] == 1
            values.setdefault(line["key"], []).append((line["step"], line["value"]))
    return values


def logging_loop(config):
    log_collector._PATIENCE_S, log_collector._WRITE_EVERY_S = math.inf, 0.5
    directory = ray.train.get_context().get_storage().experiment_fs_path
    model = ray.train.torch.prepare_model(nn.Linear(1, 1))
    flag = Path(config["flag"])
    if rank() == 1:
        eventually(flag.exists)  # So rank 0's calls cannot have waited for this rank's.
    loss = torch.zeros(1, requires_grad=True) + 0
    for step in range(3):
        loss += 1 + 2 * rank()  # In place, after the last value was logged.
        log({"loss": loss, "by": {"rows": (3, 1)[rank()], "mean": (1.0, 5.0)[rank()]}})
        if rank() == 0:
            log({"lr": 0.1 * step, "phase": "warm-up"})
    flag.touch()
    # Patience runs out only while no rank owes a value, or a late one's steps would come twice.
    eventually(lambda: len(stored(directory).get("loss", ())) == 3)
    log_collector._PATIENCE_S = 0.5
    live = eventually(lambda: (found := stored(directory)) and "lr" in found and found)
    log_collector._PATIENCE_S = math.inf
    dist.barrier()
    for step in range(2 + rank()):
        log({"uneven": 10.0 * step + rank()})
    errors = [
        error_of(lambda bad=bad: log(bad)) for bad in (1, {"x": torch.ones(9999)}, {"by/mean": 1})
    ]
    ray.train.report({"live": sorted(live), "errors": errors})
    at_report = stored(directory)["uneven"]
    log({"uneven": 100.0 + rank()})
    ray.train.report({"live": sorted(live), "errors": errors, "at_report": at_report})
    if rank() == 1:
        time.sleep(0.5)
        log({"last": model.module.in_features})


@pytest.fixture(scope="module")
def result(cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("log")
    trainer = {
        "reduce": {"by": {"mean": WeightedBy("rows"), "rows": "sum"}},
        "val_data": DataLoader([(torch.ones(1), torch.ones(1))]),
        "val_metrics": {"score": nn.L1Loss()},
    }
    (result,) = sweep(root, logging_loop, {"flag": str(root / "flag")}, trainer=trainer).fit()
    assert not result.error
    return result


def test_a_keys_nth_value_is_reduced_over_the_ranks_that_logged_it(result):
    assert stored(result.path) == {
        "loss": [(0, 2), (1, 4), (2, 6)],
        "by/rows": [(0, 4), (1, 4), (2, 4)],
        "by/mean": [(0, 2), (1, 2), (2, 2)],
        "lr": [(0, 0), (1, 0.1), (2, 0.2)],
        "phase": [(step, "warm-up") for step in range(3)],
        "uneven": [(0, 0.5), (1, 10.5), (2, 21), (3, 100.5)],
        "last": [(0, 1)],
    }


def test_it_is_no_iteration_and_starts_no_validation(result):
    history = result.metrics_dataframe
    assert history["training_iteration"].tolist() == [1, 2]
    assert "loss" not in history and "score" in Path(result.path, "progress.csv").read_text()


def test_values_show_before_any_report_and_all_are_there_after_one(result):
    assert {"loss", "lr"} <= set(result.metrics["live"])
    assert result.metrics["at_report"] == [(0, 0.5), (1, 10.5), (2, 21)]


def test_tensorboard_reads_them_on_their_own_steps(result):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{result.path}/log").Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [(0, 2), (1, 4), (2, 6)]


def test_bad_input_is_refused_at_the_call(result):
    kind, size, weight = result.metrics["errors"]
    assert "takes a dict" in kind and "8,192 bytes" in size and "log both in one call" in weight
    with pytest.raises(SetupError, match="only in the training function"):
        log({"loss": 1})


def failing_loop(config):
    again = Path(config["flag"] + str(rank()))
    for step in range(3000):  # More than a rank holds back.
        log({"step": step + 2.0 * rank()})
    if not again.exists():
        again.touch()
        if rank() == 1:
            eventually(Path(config["flag"] + "0").exists)  # Rank 0 has logged all of its own.
            raise ValueError("The first attempt fails.")
        time.sleep(60)


@pytest.mark.usefixtures("cluster")
def test_a_failure_loses_nothing_and_a_restart_goes_on_counting(tmp_path):
    retry = ray.train.FailureConfig(max_failures=1)
    result = SyncValTrainer(
        failing_loop,
        train_loop_config={"flag": str(tmp_path / "flag")},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path), failure_config=retry),
    ).fit()
    assert stored(result.path) == {"step": [(step, step % 3000 + 1) for step in range(6000)]}
