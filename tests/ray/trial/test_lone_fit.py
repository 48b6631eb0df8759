"""`trainer.fit()` without Tune."""

import dataclasses
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray.air
import ray.train
import ray.train.collective
import torch
import torch.distributed as dist
from ray import tune
from ray.air import session
from ray.train import Checkpoint, CheckpointUploadMode, RunConfig, ScalingConfig, UserCallback
from ray.train import report as imported_report
from ray.train.torch import TorchConfig

from ray_syncval import SyncValError, SyncValTrainer, WeightedBy, best_result
from tests.support import scripted
from tests.support.scripted import error_of, rank

pytestmark = pytest.mark.usefixtures("cluster")


class Log(UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        with open(self.path, "a") as file:
            print(json.dumps(metrics), file=file)


def report_files(metrics, **options):
    directory = tempfile.mkdtemp()
    Path(directory, "model.pt").write_text(f"rank {rank()}, loss {metrics['loss']}")
    Path(directory, "shards").mkdir()
    Path(directory, "shards", f"{rank()}.pt").write_text("")
    ray.train.report(metrics, checkpoint=Checkpoint.from_directory(directory), **options)


def loop(config):
    import os

    me = rank()

    for spelling in (ray.train.report, imported_report, session.report, tune.report):
        spelling({"own": (1, 2, 9)[me]})
    ray.train.report({"tensor": torch.tensor(float(me)), "array": np.arange(2), "epoch": 3})
    ray.train.report({"mean": (1, 5, math.nan)[me], "rows": (3, 1, 0)[me]})
    report_files({"loss": math.nan})
    report_files({"loss": 0.4}, checkpoint_upload_mode=CheckpointUploadMode.ASYNC)
    report_files({"loss": 0.9}, checkpoint_dir_name="mine")
    total = torch.tensor(me + 1)
    dist.all_reduce(total)
    ray.train.collective.barrier()
    facts = {
        "total": total,
        "broadcast": ray.train.collective.broadcast_from_rank_zero(f"from {me}"),
        "session": [session.get_world_rank(), session.get_world_size(), session.get_local_rank()],
        "resumes_from": Path(session.get_checkpoint().path).name,
        "saved": len(ray.train.get_all_reported_checkpoints()),
        "env": os.environ["GREETING"],
        "too_large": error_of(lambda: ray.train.report({"a": 1, "words": "x" * 20_000})),
        "not_a_checkpoint": error_of(lambda: ray.train.report({}, "model.pt" if me else None)),
    }
    dist.destroy_process_group()  # Reports must stay reduced after that.
    ray.train.report({f"rank{me}": facts, "loss": me / 10})


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory):
    storage = tmp_path_factory.mktemp("lone")
    result = SyncValTrainer(
        loop,
        train_loop_config={"lr": 0.5},
        scaling_config=ray.air.ScalingConfig(num_workers=3, trainer_resources={"CPU": 0}),
        torch_config=TorchConfig(init_method="tcp"),
        run_config=RunConfig(
            storage_path=str(storage),
            callbacks=[Log(storage / "log")],
            worker_runtime_env={"env_vars": {"GREETING": "hello"}},
        ),
        reduce={"mean": WeightedBy("rows"), "rows": "sum"},
        max_report_bytes=10_000,
    ).fit()
    return result, [json.loads(line) for line in (storage / "log").read_text().splitlines()]


def test_every_spelling_of_report_is_reduced(run):
    assert run[1][:4] == [[{"own": 4.0}] * 3] * 4


def test_ray_receives_plain_values(run):
    assert run[1][4][0] == {"tensor": 1.0, "array": [0, 1], "epoch": 3}


def test_rules_apply(run):
    assert run[1][5][0] == {"mean": 2.0, "rows": 4}


def test_metrics_are_the_checkpoints_and_a_later_report_stands_apart(run):
    assert run[0].metrics["loss"] == 0.9
    assert set(run[0].metrics) == {"loss", "last_report"}
    assert run[0].metrics["last_report"]["loss"] == pytest.approx(0.1)


@pytest.mark.parametrize("worker", range(3))
def test_each_worker_gets_true_answers(run, worker):
    facts = run[0].metrics["last_report"][f"rank{worker}"]
    assert facts["total"] == 6
    assert facts["broadcast"] == "from 0"
    assert facts["session"] == [worker, 3, worker]
    assert (facts["resumes_from"], facts["saved"], facts["env"]) == ("mine", 3, "hello")
    assert "'words'" in facts["too_large"] and "max_report_bytes" in facts["too_large"]
    assert "ranks 1 and 2" in facts["not_a_checkpoint"]


def test_rank_zeros_file_is_stored_and_other_names_survive(run):
    directory = Path(run[0].checkpoint.path)
    assert (directory / "model.pt").read_text() == "rank 0, loss 0.9"
    assert sorted(path.name for path in (directory / "shards").iterdir()) == [
        "0.pt",
        "1.pt",
        "2.pt",
    ]


def test_best_result_takes_everything_from_one_report(run, warnings_given):
    best = best_result(run[0], "loss", "min")
    assert (best.metrics["loss"], best.metrics["training_iteration"]) == (0.4, 8)
    assert best.config == {"lr": 0.5}
    assert Path(best.checkpoint.path, "model.pt").read_text() == "rank 0, loss 0.4"
    assert len(warnings_given("has no checkpoint")) == 1
    assert best_result(run[0].path, "loss", "min").checkpoint.path == best.checkpoint.path
    assert run[0].get_best_checkpoint("loss", "min").path == best.checkpoint.path


def test_best_result_finds_the_latest_checkpoint_where_train_does_not_list_it(run):
    unlisted = [pair for pair in run[0].best_checkpoints if pair[1]["loss"] != 0.9]
    best = best_result(dataclasses.replace(run[0], best_checkpoints=unlisted), "loss", "max")
    assert Path(best.checkpoint.path, "model.pt").read_text() == "rank 0, loss 0.9"


def score_later(checkpoint):
    return {"late": scripted.load(checkpoint)["score"] * 2}


def test_an_elastic_run_with_rays_own_validation(tmp_path):
    result = SyncValTrainer(
        lambda: scripted.report({"score": 3}, validation=True),
        scaling_config=ScalingConfig(num_workers=(2, 2)),
        validation_config=ray.train.ValidationConfig(fn=score_later),
        run_config=RunConfig(storage_path=str(tmp_path)),
    ).fit()
    assert result.metrics == {"score": 3, "late": 6}


def only_rank_zero_reports(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
    if rank() == 0:
        ray.train.report({"loss": 1})
    elif config["then"] == "backward":
        model(torch.ones(1)).backward()


@pytest.mark.parametrize(
    ("then", "message"),
    [
        pytest.param("backward", "rank 1 went on to `backward`", marks=pytest.mark.slow),
        ("return", "rank 1 has returned"),
    ],
)
def test_a_rank_that_does_not_report_is_named(tmp_path, then, message):
    trainer = SyncValTrainer(
        only_rank_zero_reports,
        train_loop_config={"then": then},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path)),
        timeout=60,
    )
    with pytest.raises(ray.train.TrainingFailedError, match=message) as caught:
        trainer.fit()
    assert isinstance(next(iter(caught.value.worker_failures.values())), SyncValError)
