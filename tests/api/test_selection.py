"""Which report wins, and that its checkpoint is still there."""

import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import ray.train
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import SyncValCallback, SyncValError, SyncValTrainer, best_result, validate
from ray_syncval._ray.driver.results import read_results
from tests.support import scripted
from tests.support.scripted import assert_tune_knows_every_checkpoint, load, scripted_loop, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
A, B = [0.5, 0.875, 0.125], [0.625, 0.75, 0.8125]  # Exact in binary, so that means are too.


def keeping(count, by=None, order="max", callbacks=()):
    return {
        "checkpoint_config": tune.CheckpointConfig(count, by, order),
        "callbacks": list(callbacks),
    }


def assert_second_report_of_a(best):
    assert (best.metrics["score"], best.metrics["training_iteration"]) == (0.875, 2)
    assert best.config == {"scores": A}
    assert load(best.checkpoint) == {"score": 0.875, "step": 1}


def test_the_best_report_wins_and_not_the_last(tmp_path, warnings_given):
    results = sweep(tmp_path, scripted_loop, {"scores": tune.grid_search([A, B])}).fit()
    assert_second_report_of_a(best_result(results.experiment_path))
    assert_second_report_of_a(best_result(results))
    assert results.get_best_result().metrics["score"] == 0.8125
    # With scope="all" Ray picks the right trial, and gives its last report and checkpoint.
    by_ray = results.get_best_result(scope="all")
    assert (by_ray.metrics["score"], load(by_ray.checkpoint)["score"]) == (0.125, 0.125)
    assert_second_report_of_a(best_result(by_ray, "score", "max"))
    assert best_result(results, mode="min").metrics["score"] == 0.125
    assert warnings_given("") == []

    with pytest.raises(SyncValError, match=r"No report has 'scor'.*\['score', 'step'\]"):
        best_result(results, "scor", "max")
    with pytest.raises(SyncValError, match="pass mode="):
        best_result(results, "step")
    shutil.rmtree(best_result(results).checkpoint.path)
    assert best_result(results).metrics["score"] == 0.8125
    assert len(warnings_given("0.875, has no checkpoint")) == 1

    with Path(results[0].path, "result.json").open("a") as log:
        log.write('{"score": 0.')  # As the log of a running trial may end.
    found = read_results(results.experiment_path, None).trials
    assert {each.id: (each.config, each.history["score"].tolist()) for each in found} == {
        result.metrics["trial_id"]: ({"scores": scores}, scores)
        for result, scores in zip(results, (A, B), strict=True)
    }


def test_the_best_is_kept_whatever_the_retention(tmp_path):
    run = keeping(1, "training_iteration")
    space = {"scores": tune.grid_search([A, B])}
    results = sweep(tmp_path / "first", scripted_loop, space, run=run).fit()
    best = best_result(results)
    assert_second_report_of_a(best)
    assert results[0].get_best_checkpoint("score", "max").path == best.checkpoint.path
    assert [len(scripted.on_disk(result)) for result in results] == [2, 1]
    assert_tune_knows_every_checkpoint(results)

    moved = shutil.move(results.experiment_path, tmp_path / "moved")
    assert_second_report_of_a(best_result(moved))
    (record,) = Path(moved).glob("syncval/*/*/*.json")
    assert json.loads(record.read_text())["version"] == 1
    assert str(tmp_path) not in record.read_text()
    for snapshot in Path(moved).glob("experiment_state-*.json"):
        snapshot.write_text(snapshot.read_text()[:100])  # As a kill mid-write leaves it.
    assert_second_report_of_a(best_result(moved))


def test_nan_never_wins_or_evicts(tmp_path):
    space = {"scores": tune.grid_search([[math.nan] * 3, [math.nan, 0.375, 0.875, math.nan]])}
    goals = [SyncValCallback("score", "min"), SyncValCallback("score", "max")]
    results = sweep(tmp_path, scripted_loop, space, run=keeping(1, "score", "min", goals)).fit()
    for mode, score in (("min", 0.375), ("max", 0.875)):
        assert load(best_result(results, "score", mode).checkpoint)["score"] == score
        assert load(results[1].get_best_checkpoint("score", mode))["score"] == score
    with pytest.raises(SyncValError, match="No report has a finite number for 'score'"):
        best_result(results[0], "score", "min")


def interrupted_loop(config):
    """Its first attempt fails after five reports."""
    first = not ray.train.get_checkpoint()
    scripted_loop({"scores": config["scores"][: 5 if first else None]})
    assert not first


def test_a_restore_gives_no_nan_as_best_and_keeps_the_latest_checkpoints(tmp_path):
    space = {"scores": [math.nan, 0.5, 0.25, 0.375, math.nan, 0.75, 0.875]}
    results = sweep(tmp_path, interrupted_loop, space, run=keeping(5)).fit()
    trainer = SyncValTrainer(interrupted_loop, scaling_config=scripted.ONE_AT_A_TIME)
    for (result,) in (results, tune.Tuner.restore(results.experiment_path, trainer).get_results()):
        assert load(result.get_best_checkpoint("score", "min"))["score"] == 0.25
        assert load(result.get_best_checkpoint("score", "max"))["score"] == 0.5
    (resumed,) = tune.Tuner.restore(results.experiment_path, trainer, resume_errored=True).fit()
    assert sorted(metrics["step"] for _, metrics in resumed.best_checkpoints) == [2, 3, 4, 5, 6]


def test_a_score_without_a_checkpoint_is_never_paired_with_other_weights(
    tmp_path, warnings_given, capsys
):
    space = {"scores": tune.grid_search([[0.5, 0.625, 0.875], [0.25, 0.75, 0.125]]), "unsaved": [2]}
    goals = [SyncValCallback("score", "max"), SyncValCallback("step", "min")]
    results = sweep(
        tmp_path / "a\x1b[2J", scripted_loop, space, run=keeping(1, callbacks=goals)
    ).fit()
    trainer = SyncValTrainer(scripted_loop)
    for grid in (results, tune.Tuner.restore(results.experiment_path, trainer).get_results()):
        for mode, score in (("max", 0.75), ("min", 0.625)):  # The best of the two results.
            result = grid.get_best_result(mode=mode)
            assert load(result.checkpoint) == {"score": score, "step": 1}
            assert (result.metrics["score"], result.metrics["step"]) == (score, 1)
            assert result.metrics_dataframe["score"].tolist() == result.config["scores"]
        assert grid.get_best_result().metrics["last_report"] == {"score": 0.125, "step": 2}
        assert grid.get_best_result(scope="all").metrics["score"] == 0.625
    assert warnings_given("") == warnings_given("0.875, has no checkpoint")
    assert len(warnings_given("`get_best_result` gives a saved report")) == 1
    best = best_result(results)
    assert best.metrics["score"] == load(best.checkpoint)["score"] == 0.75
    assert load(best_result(results, "step").checkpoint)["step"] == 0
    printed = capsys.readouterr().out
    assert (
        f"Best score: 0.75, from trial {best.metrics['trial_id']} at iteration 2. "
        f"Checkpoint: {best.checkpoint.path}".replace("\x1b", r"\x1b")
    ) in printed


def validating_loop(config):
    rows = DataLoader([(config["error"] + row / 8, 0.0) for row in range(40)], batch_size=4)
    scores = validate(nn.Identity(), rows, {"score": nn.L1Loss()})
    with tempfile.TemporaryDirectory() as directory:
        ray.train.report(scores, ray.train.Checkpoint.from_directory(directory))


def test_the_last_line_counts_the_ties(tmp_path, capsys):
    run = {"callbacks": [SyncValCallback("score", "min")]}
    space = {"error": tune.grid_search([1.0, 1.0, 50.0])}
    sweep(tmp_path, validating_loop, space, tuning={"mode": "min"}, run=run).fit()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Best "))
    assert line.startswith("Best score: 3.4375,")
    assert re.search(r"2 of 3 trials are tied for best; expect 3\.\d+ on fresh data\. Check", line)


class Counter(tune.Callback):
    most = 0
    first_snapshot = None

    def on_step_end(self, iteration, trials, **info):
        self.most = max(self.most, *(len(scripted.on_disk(trial)) for trial in trials))
        if snapshots := list(Path(trials[0].path).parent.glob("experiment_state-*.json")):
            if self.first_snapshot is None:
                link = snapshots[0].with_name("first")
                link.hardlink_to(snapshots[0])
                self.first_snapshot = link, link.read_bytes()
            for trial in tune.ExperimentAnalysis(str(snapshots[0])).trials:
                assert trial.checkpoint is None or Path(trial.checkpoint.path).exists()


def test_storage_stays_bounded_and_the_snapshot_names_nothing_deleted(tmp_path):
    counter = Counter()
    run = keeping(2, "score", callbacks=[counter, SyncValCallback("score", "min")])
    results = sweep(tmp_path, scripted_loop, {"scores": [*range(39), 5.5]}, run=run).fit()
    assert 2 < counter.most <= 2 + 6
    kept = sorted(metrics["score"] for _, metrics in results[0].best_checkpoints)
    assert kept == [0, 5.5, 37, 38]
    # It was replaced and never written into, so no kill could have left half of it.
    link, content = counter.first_snapshot
    (snapshot,) = link.parent.glob("experiment_state-*.json")
    assert link.read_bytes() == content != snapshot.read_bytes()
    assert not list(link.parent.glob(".syncval*"))
    assert_tune_knows_every_checkpoint(results)


def plain_function(config):
    for score in config["scores"]:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "score").write_text(str(score))
            tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(directory))


def test_the_callback_with_another_trainable_and_a_name_used_twice(
    tmp_path, warnings_given, monkeypatch
):
    monkeypatch.setattr("ray.tune.utils.date_str", lambda: "2030-01-01_00-00-00")  # In one second.

    def run(scores):
        config = keeping(1, callbacks=[SyncValCallback("score", "max")])
        return tune.Tuner(
            plain_function,
            param_space={"scores": scores},
            run_config=tune.RunConfig("same", str(tmp_path), verbose=0, **config),
        ).fit()

    assert Path(best_result(run(A)).checkpoint.path, "score").read_text() == "0.875"
    assert len(warnings_given("were not reduced")) == 1
    assert best_result(run(B)).metrics["score"] == 0.8125  # Not the earlier run's record.
    assert best_result(tmp_path / "same").metrics["score"] == 0.8125
    restored = tune.Tuner.restore(str(tmp_path / "same"), plain_function).fit()
    assert best_result(restored).metrics["score"] == 0.8125  # Its metric is known from the record.
    assert len(list((tmp_path / "same" / "syncval").iterdir())) == 2
