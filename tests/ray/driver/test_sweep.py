"""A trainer under Tune: configs, process groups, resources and what the loggers see."""

import json
import os
import struct
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray.air
import ray.data
import ray.train
import torch
import torch.distributed as dist
from ray import tune
from ray.air import session
from ray.train import Checkpoint, CheckpointUploadMode, ScalingConfig
from ray.train.torch import TorchConfig
from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils
from ray.tune.schedulers import ResourceChangingScheduler
from tensorboardX.proto.event_pb2 import Event

from ray_syncval import SyncValTrainer, best_result
from tests.ray.trial.test_lone_fit import Log
from tests.support import scripted
from tests.support.scripted import assert_nothing_left, eventually, note_process, rank, sweep

pytestmark = pytest.mark.usefixtures("cluster")


def loop(config):
    note_process(config)
    eventually(lambda: len(os.listdir(config["pids"])) >= 4, 120)  # Both trials are running.
    own = config["losses"][rank()]
    total = torch.tensor(own)
    dist.all_reduce(total)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.pt").write_text(str(config["losses"]))
        ray.train.report(
            {"loss": own},
            checkpoint=Checkpoint.from_directory(directory),
            checkpoint_upload_mode=CheckpointUploadMode.ASYNC,
            delete_local_checkpoint_after_upload=False,
        )
    facts = {
        "total": total.item(),
        "config": {**config, "table": int(config["table"].sum())},
        "gpus": [str(gpu) for gpu in ray.get_gpu_ids()],
        "trial": [session.get_trial_id(), session.get_trial_name(), session.get_experiment_name()],
        "cwd_is_trial_dir": os.getcwd() == session.get_trial_dir(),
        "resources": session.get_trial_resources().bundles,
        "saved": [each.checkpoint.path for each in ray.train.get_all_reported_checkpoints()],
        "ranked_by": get_train_fn_utils()._settings.tuned_metrics,
        "resumes_from": session.get_checkpoint().path,
    }
    Path(config["facts"], f"{config['losses'][0]}-{rank()}").write_text(json.dumps(facts))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    (root / "pids").mkdir()
    return root


@pytest.fixture(scope="module")
def results(cluster, root):
    """Two trials at once on 2 logical GPUs each. Their ranks report 1 and 9, and 3 and 3."""
    trainer = SyncValTrainer(
        loop,
        train_loop_config={
            "pids": str(root / "pids"),
            "facts": str(root),
            "optimizer": {"lr": 1, "decay": 2},
            "table": np.ones(110 * 2**20, np.uint8),  # Past the size of a Ray actor's definition.
        },
        scaling_config=ScalingConfig(num_workers=2, use_gpu=True),
        torch_config=TorchConfig(backend="gloo"),
        run_config=ray.train.RunConfig(callbacks=[Log(root / "log")]),
    )
    return tune.Tuner(
        trainer,
        param_space={
            "train_loop_config": {"optimizer": {"lr": 5}},
            "losses": tune.grid_search([[1, 9], [3, 3]]),
        },
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(
            storage_path=str(root),
            name="sweep",
            verbose=0,
        ),
    ).fit()


def facts(root, trial, worker):
    return json.loads((root / f"{trial}-{worker}").read_text())


def test_the_trial_with_the_best_mean_wins(results):
    assert not results.errors
    assert [result.metrics["loss"] for result in results] == [5, 3]
    for best in (results.get_best_result(), best_result(results)):
        assert best.config["losses"] == [3, 3]
        assert Path(best.checkpoint.path, "model.pt").read_text() == "[3, 3]"


def tensorboard_values(directory, tag):
    values = []
    for path in Path(directory).glob("events.out.tfevents.*"):
        data = path.read_bytes()
        while data:  # A record is a length, a checksum, an event and another checksum.
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            values += [value.simple_value for value in event.summary.value if value.tag == tag]
    return values


def test_loggers_and_callbacks_see_reduced_values(results, root):
    for result, loss in zip(results, (5, 3), strict=True):
        assert pd.read_csv(Path(result.path, "progress.csv"))["loss"].tolist() == [loss]
        assert json.loads(Path(result.path, "result.json").read_text())["loss"] == loss
        assert set(tensorboard_values(result.path, "ray/tune/loss")) == {loss}
    seen = sorted(json.loads(line)[1]["loss"] for line in (root / "log").read_text().splitlines())
    assert seen == [3, 5]


def test_concurrent_trials_have_their_own_process_groups_and_gpus(results, root):
    workers = [facts(root, trial, worker) for trial in (1, 3) for worker in (0, 1)]
    assert [worker["total"] for worker in workers] == [10, 10, 6, 6]
    assert sorted(gpu for worker in workers for gpu in worker["gpus"]) == ["0", "1", "2", "3"]
    assert_nothing_left(root / "pids")
    eventually(lambda: ray.available_resources().get("GPU") == 4)


def test_the_sample_is_merged_over_the_trainers_config(results, root):
    config = facts(root, 1, 1)["config"]
    assert config["optimizer"] == {"lr": 5, "decay": 2}
    assert (config["losses"], config["table"]) == ([1, 9], 110 * 2**20)


def test_the_loop_gets_true_answers_about_its_trial(results, root):
    known, trial_id = facts(root, 3, 1), results[1].metrics["trial_id"]
    assert known["trial"] == [trial_id, f"SyncValTrainer_{trial_id}", "sweep"]
    assert known["cwd_is_trial_dir"]
    assert known["ranked_by"] == ["loss"]
    assert known["resources"] == [{"GPU": 1}, {"GPU": 1}]
    assert known["saved"] == [known["resumes_from"]] == [results[1].checkpoint.path]


def test_each_checkpoint_is_stored_once_under_the_tuners_storage(results, root):
    stored = sorted(str(path.parent) for path in root.rglob("model.pt"))
    assert stored == sorted(result.checkpoint.path for result in results)
    assert all(Path(result.checkpoint.path).parent == Path(result.path) for result in results)
    assert tune.Result.from_path(results[1].path).best_checkpoints[0][1]["loss"] == 3


def count_ranks():
    total = torch.tensor(1)
    dist.all_reduce(total)
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = Checkpoint.from_directory(directory) if rank() == 0 else None
        ray.train.report({"ranks": total, "backend": dist.get_backend()}, checkpoint=checkpoint)


def test_tune_run_over_scaling_configs(tmp_path, warnings_given):
    trainer = SyncValTrainer(
        count_ranks,
        scaling_config=ScalingConfig(num_workers=2, use_gpu=True),
        run_config=ray.train.RunConfig(
            storage_path=str(tmp_path / "unused"),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )
    shapes = [ray.air.ScalingConfig(num_workers=1), ScalingConfig(num_workers=3)]
    analysis = tune.run(
        trainer,
        config={"scaling_config": tune.grid_search(shapes)},
        storage_path=str(tmp_path),
        verbose=0,
    )
    assert [trial.last_result["ranks"] for trial in analysis.trials] == [1, 3]
    assert {trial.last_result["backend"] for trial in analysis.trials} == {"gloo"}
    assert best_result(analysis, "ranks", "max").config["scaling_config"].num_workers == 3
    (warning,) = warnings_given("tune.run ignores")
    assert "storage_path, checkpoint_config" in warning
    assert not (tmp_path / "unused").exists()


def returns(config):
    scripted.scripted_loop(config)
    return {("rank", rank()): config["scores"]}


def test_a_tuner_takes_the_trainers_run_config_and_keeps_what_the_loop_returns(
    tmp_path, warnings_given
):
    worst = ray.train.CheckpointConfig(1, "score", "min")
    trainer = SyncValTrainer(
        returns,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig("mine", str(tmp_path), checkpoint_config=worst),
    )
    (result,) = results = tune.Tuner(trainer, param_space={"scores": [2, 1, 4, 3]}).fit()
    assert results.experiment_path == str(tmp_path / "mine")
    assert sorted(metrics["score"] for _, metrics in result.best_checkpoints) == [1, 3]
    assert result.metrics["return_value"] == {("rank", 0): [2, 1, 4, 3]}
    assert (result.metrics["score"], len(result.metrics_dataframe)) == (3, 4)
    assert warnings_given("") == []

    tune.Tuner(trainer, run_config=(named := tune.RunConfig("tuners")))
    tune.Tuner(trainer, run_config=tune.RunConfig(storage_path=str(tmp_path / "other")))
    stored = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("tuner.pkl")}
    assert stored == {"mine", "tuners", "other/mine"}
    assert named == tune.RunConfig("tuners")


def test_a_sweep_larger_than_the_cluster_queues(tmp_path, pids):
    results = sweep(
        tmp_path,
        scripted.scripted_loop,
        {"scores": tune.grid_search([[1, 0], [2, 0], [3, 0]]), "pids": pids},
        tuning={"reuse_actors": False},
        run={"stop": {"training_iteration": 1}},
    ).fit()
    assert [result.metrics["score"] for result in results] == [1, 2, 3]
    assert [len(scripted.on_disk(result)) for result in results] == [1, 1, 1]
    assert len(os.listdir(pids)) == 6  # Without reuse_actors, every trial gets fresh processes.
    assert len({result.metrics["pid"] for result in results}) == 1  # But for its controller.
    assert_nothing_left(pids)


def leaves_an_artifact(config):
    try:
        scripted.report({"score": 1})
    finally:
        Path("notes").write_text(session.get_trial_id())
        if config["clashes"]:  # Then it cannot be stored, which is not the next trial's fault.
            Path(config["root"], "sweep", Path.cwd().name, "notes").mkdir(exist_ok=True)


def test_a_stopped_trial_s_artifacts_are_stored_before_its_actor_is_passed_on(tmp_path):
    run = {"stop": {"training_iteration": 1}, "sync_config": tune.SyncConfig(sync_artifacts=True)}
    space = {"clashes": tune.grid_search([False, True, False]), "root": str(tmp_path)}
    first, *_ = results = sweep(tmp_path, leaves_an_artifact, space, run=run).fit()
    assert Path(first.path, "notes").read_text() == first.metrics["trial_id"]
    assert not results.errors


def live_splitters():
    actors = ray._private.state.actors().values()
    return sum(a["ActorClassName"] == "SplitCoordinator" and a["State"] == "ALIVE" for a in actors)


def outlives_the_last_splitter(config):
    list(ray.train.get_dataset_shard("train").iter_rows())
    eventually(lambda: live_splitters() <= config["before"] + 1, 10)
    scripted.report({"score": 1}, save=False)


def test_a_trial_s_data_actors_end_before_its_actor_does(tmp_path):
    results = sweep(
        tmp_path,
        outlives_the_last_splitter,
        {"before": live_splitters()},
        trainer={"datasets": {"train": ray.data.range(4)}},
        tuning={"num_samples": 3, "reuse_actors": False},
    ).fit()
    assert not results.errors and len({result.metrics["pid"] for result in results}) == 1


@pytest.mark.parametrize("log_to_file", [True, False], ids=["log files", "a resizing scheduler"])
def test_settings_under_which_tune_cannot_pass_an_actor_on(tmp_path, log_to_file):
    scheduler = None if log_to_file else ResourceChangingScheduler(None, None)
    tuning = {"num_samples": 2, "reuse_actors": False, "scheduler": scheduler}
    run = {"log_to_file": log_to_file, "sync_config": tune.SyncConfig(sync_artifacts=True)}
    results = sweep(tmp_path, scripted.scripted_loop, {"scores": [1]}, tuning=tuning, run=run).fit()
    logs = [path.read_text() for path in tmp_path.glob("sweep/*/stderr")]
    assert not results.errors and len(logs) == 2 * log_to_file and "Error" not in "".join(logs)


class TwoAndThenWaits(tune.search.Searcher):
    def __init__(self):
        super().__init__()
        self.left, self.ended = [{"waits": True}, {"waits": False}], 0

    def suggest(self, trial_id):
        return self.left.pop() if self.left else self.FINISHED if self.ended == 2 else None

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.ended += 1


def outlives_the_other_trial(config):
    note_process(config)
    eventually(lambda: len(os.listdir(config["pids"])) == 4)
    if config["waits"]:
        eventually(lambda: ray.available_resources().get("CPU") == 2, 30)
    scripted.report({"score": 1})


def test_an_actor_that_no_trial_waits_for_gives_its_resources_back(tmp_path, pids):
    results = sweep(
        tmp_path,
        outlives_the_other_trial,
        {"pids": pids},
        trainer={"scaling_config": scripted.TWO_AT_A_TIME},
        tuning={"reuse_actors": False, "search_alg": TwoAndThenWaits(), "num_samples": 3},
    ).fit()
    assert [result.metrics.get("score") for result in results] == [1, 1]


class StopsTheOther(tune.schedulers.FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        tune_controller.stop_trial(tune_controller.get_trials()[0])
        return self.CONTINUE


def waits_for_the_last_trial(config):
    note_process(config)
    eventually(lambda: len(os.listdir(config["pids"])) >= (4 if config["number"] else 6), 30)
    Path(config["pids"]).with_name(f"went_on{config['number']}").touch()
    scripted.report({"score": 2})


def test_an_actor_is_not_passed_on_in_the_middle_of_a_step(tmp_path, pids):
    results = sweep(
        tmp_path,
        waits_for_the_last_trial,
        {"pids": pids, "number": tune.grid_search([0, 1, 2])},
        trainer={"scaling_config": scripted.TWO_AT_A_TIME},
        tuning={"reuse_actors": False, "scheduler": StopsTheOther()},
    ).fit()
    assert not results.errors and results[2].metrics["score"] == 2
    eventually((tmp_path / "went_on0").exists, 10)  # The third started before the first gave up.


def test_an_actor_is_not_passed_to_another_trainable(tmp_path):
    scaling = scripted.ONE_AT_A_TIME
    trainer = SyncValTrainer(lambda: ray.train.report({"score": 1}), scaling_config=scaling)
    same_shape = tune.PlacementGroupFactory([{}, *[{"CPU": 1, "slot": 1}] * 2])
    other = tune.with_resources(lambda config: {"score": 2}, same_shape)
    experiments = [
        tune.Experiment(name, each, storage_path=str(tmp_path))
        for name, each in (("trainer", trainer), ("other", other))
    ]
    trials = tune.run_experiments(experiments, verbose=0)
    assert [trial.last_result["score"] for trial in trials] == [1, 2]


def double_in_a_task(value):
    return ray.get(ray.remote(lambda: 2 * value).remote(), timeout=60)


class StartsTask(ray.train.UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        self.path.write_text(str(double_in_a_task(metrics[0]["score"])))


def test_tasks_of_a_loop_and_of_a_callback_run(tmp_path):
    run_config = ray.train.RunConfig(callbacks=[StartsTask(tmp_path / "doubled")])
    results = sweep(
        tmp_path,
        lambda: ray.train.report({"score": double_in_a_task(3)}),
        {},
        trainer={"run_config": run_config},
    ).fit()
    assert (results[0].metrics["score"], (tmp_path / "doubled").read_text()) == (6, "12")


def test_wasteful_and_impossible_shapes_get_one_message_each(tmp_path, warnings_given):
    scaling = ScalingConfig(num_workers=1, use_gpu=True, resources_per_worker={"GPU": 8})
    sweep(
        tmp_path,
        count_ranks,
        {},
        trainer={"scaling_config": scaling},
        tuning={"num_samples": 3, "time_budget_s": 1},
    ).fit()
    assert len(warnings_given("ScalingConfig(num_workers=8, use_gpu=True)")) == 1
    assert len(warnings_given("can never fit")) == 1
