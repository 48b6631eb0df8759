"""One sweep that logs to the real clients of W&B, offline, and MLflow, on a local store."""

import json
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import ray.train
from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.air.integrations.wandb import WandbLoggerCallback

from ray_syncval import log
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.driver.trackers import Tracker
from tests.helpers import logged
from tests.support.scripted import rank, sweep

pytestmark = pytest.mark.slow
LEVELS = [1.0, 2.0]


def loop(config):
    for epoch in range(2):
        for step in range(3):
            log({"train_loss": config["level"] * (3 * epoch + step) + (1, -1)[rank()]})
        ray.train.report({"score": config["level"] + epoch + (8, -8)[rank()]})
    log({"last": config["level"]})


class Broken(MLflowLoggerCallback):
    def setup(self, *args, **kwargs):
        pass

    def log_trial_start(self, trial):
        raise ConnectionError("The tracker is down.")


@pytest.fixture(scope="module")
def tracked(cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("trackers")
    uri = f"sqlite:///{root}/mlflow.db"
    callbacks = [
        WandbLoggerCallback(project="test", mode="offline"),
        MLflowLoggerCallback(uri, experiment_name="test"),
        Broken(),
    ]
    with pytest.MonkeyPatch.context() as patch, logged() as warnings:
        patch.chdir(root)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        results = sweep(
            root,
            loop,
            {"train_loop_config": {"level": tune.grid_search(LEVELS)}},
            trainer={"train_loop_config": {"width": 16, "level": 0}},
            run={"callbacks": callbacks},
        ).fit()
    return root, uri, results, warnings


def wandb_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, config, history = path.read_bytes()[7:], {}, {}
    while len(data) >= 7:  # After the header: a checksum, a length, a kind and a record.
        _, length, kind = struct.unpack_from("<IHB", data)
        record, data = Record.FromString(data[7 : 7 + length] * (kind == 1)), data[7 + length :]
        for item in (*record.run.config.update, *record.config.update):
            config[item.key] = json.loads(item.value_json)
        for item in record.history.item:
            key = item.key or "/".join(item.nested_key)
            history.setdefault(key, []).append(json.loads(item.value_json))
    return config["train_loop_config"], history


def test_each_trial_s_run_in_wandb_has_its_scores_logged_values_and_whole_config(tracked):
    stored = Path(tracked[0]).glob("sweep/*/wandb/offline-run-*/*.wandb")
    runs = [wandb_run(path) for path in stored]
    assert sorted((config["level"], config["width"]) for config, _ in runs) == [(1, 16), (2, 16)]
    for config, history in runs:
        level = config["level"]
        assert history["train_loss"] == [level * step for step in range(6)]
        assert (history["score"], history["last"]) == ([level, level + 1], [level])


def test_each_trial_s_run_in_mlflow_has_them_too(tracked):
    from mlflow import MlflowClient

    client = MlflowClient(tracked[1])
    runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert sorted(float(run.data.params["train_loop_config/level"]) for run in runs) == LEVELS
    for run in runs:
        level = float(run.data.params["train_loop_config/level"])
        found = {
            key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
            for key in ("train_loss", "score", "last")
        }
        assert found == {
            "train_loss": [(step, level * step) for step in range(6)],
            "score": [(1, level), (2, level + 1)],
            "last": [(0, level)],
        }
        assert (run.data.params["train_loop_config/width"], run.info.status) == ("16", "FINISHED")


def test_logged_values_are_no_reports_and_a_tracker_that_fails_costs_no_result(tracked):
    *_, results, warnings = tracked
    assert not results.errors and results.get_best_result().metrics["score"] == 3
    assert [len(result.metrics_dataframe) for result in results] == [2, 2]
    assert sum("The tracker is down." in each for each in warnings) == 1


def test_mlflow_gets_a_long_log_in_few_requests_and_past_a_key_that_it_refuses(
    tmp_path, monkeypatch
):
    from mlflow import MlflowClient
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    series = {"acc@1": [0.5], "loss": [step / 4 for step in range(2500)]}
    points = [
        {"key": k, "step": i, "value": v} for k, each in series.items() for i, v in enumerate(each)
    ]
    (tmp_path / "log-000000.jsonl").write_text("".join(json.dumps(each) + "\n" for each in points))
    trial = mock.Mock(path=tmp_path, config={})
    trial.storage.storage_filesystem = LocalFileSystem()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    tracker = Tracker(MLflowLoggerCallback(uri, experiment_name="long"), {}, Warnings())
    tracker.setup()

    def spy(name):
        real = getattr(SqlAlchemyStore, name)
        return mock.patch.object(SqlAlchemyStore, name, autospec=True, side_effect=real)

    with logged() as warnings, spy("log_metric") as single, spy("log_batch") as batched:
        tracker.on_trial_start(iteration=0, trials=[trial], trial=trial)
        tracker.on_trial_complete(iteration=1, trials=[trial], trial=trial)
        tracker.on_experiment_end(trials=[trial])

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("long").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((each.step, each.value) for each in history) == list(enumerate(series["loss"]))
    assert single.call_count + batched.call_count < 10
    assert len(warnings) == 1 and "acc@1" in warnings[0]


HANGS = """
import threading
from ray.tune import Callback
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.driver.trackers import Tracker

class Hangs(Callback):
    def on_step_begin(self, **info):
        threading.Event().wait()

tracker = Tracker(Hangs(), {}, Warnings(), 0.1)
tracker.on_step_begin(iteration=0, trials=[])
tracker.on_experiment_end(trials=[])
"""


def test_a_tracker_that_hangs_holds_up_neither_the_sweep_s_end_nor_python_s_exit():
    ended = subprocess.run([sys.executable, "-c", HANGS], capture_output=True, timeout=200)
    assert ended.returncode == 0 and b"Hangs is still sending" in ended.stderr
