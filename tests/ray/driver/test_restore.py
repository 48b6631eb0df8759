"""The driver is killed or interrupted, and the sweep is restored."""

import copy
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)

from ray_syncval import SyncValTrainer, best_result
from tests.support import scripted
from tests.support.scripted import assert_nothing_left, eventually, load, note_process, report

pytestmark = pytest.mark.slow


def loop(config):
    """The first attempt scores 9 at its second report, and stalls after its third."""
    note_process(config)
    stalled = Path(config["pids"]).with_name("stalled")
    repeat = stalled.exists()
    for step in range(scripted.next_step(), 4):
        if step == 3 and not repeat:
            stalled.touch()
            eventually(lambda: False, 200)
        report({"score": 9 if step == 1 and not repeat else config["level"] + step, "step": step})


def drive(address, storage, pids):
    ray.init(address=address)
    space = {"level": tune.grid_search([1, 2]), "pids": pids}
    keep = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="score")
    run = {"checkpoint_config": keep}
    scripted.sweep(storage, loop, space, run=run).fit()


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    "blow",
    [signal.SIGKILL, signal.SIGINT],
    ids=["kill", "ctrl-c"],
)
def test_results_from_before_the_blow_can_still_win(tmp_path, pids, monkeypatch, blow):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")  # The snapshot lags behind the record.
    code = f"import sys, {__name__} as test; test.drive(*sys.argv[1:])"
    address = ray.get_runtime_context().gcs_address
    driver = subprocess.Popen([sys.executable, "-c", code, address, tmp_path, pids])
    try:
        eventually((tmp_path / "stalled").exists, 120)
        driver.send_signal(blow)
        driver.wait(90)
    finally:
        driver.kill()
    assert_nothing_left(pids)
    assert load(best_result(tmp_path / "sweep").checkpoint)["score"] == 9

    trainer = SyncValTrainer(loop, scaling_config=scripted.ONE_AT_A_TIME)
    results = tune.Tuner.restore(str(tmp_path / "sweep"), trainer).fit()
    assert not results.errors
    assert [result.metrics["step"] for result in results] == [3, 3]
    best = best_result(results)
    assert (best.metrics["score"], load(best.checkpoint)) == (9, {"score": 9, "step": 1})
    owner = next(result for result in results if result.path == best.path)
    assert owner.get_best_checkpoint("score", "max").path == best.checkpoint.path
    assert [metrics["score"] for _, metrics in owner.best_checkpoints] == [4, 9]
    assert not list((tmp_path / "sweep").glob(".syncval*"))
    scripted.assert_tune_knows_every_checkpoint(results)
    assert_nothing_left(pids)


@pytest.mark.usefixtures("cluster")
def test_a_restore_deletes_what_a_killed_driver_had_only_evicted(tmp_path):
    run = {"checkpoint_config": tune.CheckpointConfig(num_to_keep=1)}
    (first,) = scripted.sweep(tmp_path, scripted.scripted_loop, {"scores": [1, 2]}, run=run).fit()
    kept = first.checkpoint.path
    # The driver died between the snapshot that forgets the first checkpoint and its deletion.
    shutil.copytree(kept, kept.replace("checkpoint_000001", "checkpoint_000000"))
    trainer = SyncValTrainer(scripted.scripted_loop, scaling_config=scripted.ONE_AT_A_TIME)
    (restored,) = tune.Tuner.restore(str(tmp_path / "sweep"), trainer).fit()
    assert scripted.on_disk(restored) == {kept}


class CtrlC(tune.Callback):
    """Interrupts the sweep as its last trial starts, unless the file `done` says that it has."""

    def __init__(self, done):
        self.done = done

    def on_trial_start(self, iteration, trials, trial, **info):
        if trial.config["level"] == 1 and not self.done.exists():
            self.done.touch()
            os.kill(os.getpid(), signal.SIGINT)


def steady_loop(config):
    """The weights are the list of levels that made them."""
    checkpoint = ray.train.get_checkpoint()
    levels = load(checkpoint)["levels"] if checkpoint else []
    while len(levels) < 4:
        levels = [*levels, config["level"]]
        report({"score": sum(levels), "levels": levels})


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("scheduler", "ends"),
    [
        (ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2), [[1, 1], [9] * 4]),
        (HyperBandScheduler(max_t=4, reduction_factor=2), None),
        (
            PopulationBasedTraining(
                "training_iteration",
                perturbation_interval=3,
                quantile_fraction=0.5,
                custom_explore_fn=lambda config: {"level": config["level"] + 1},
                synch=True,
            ),
            [[9] * 4, [9, 9, 9, 10]],
        ),
    ],
    ids=["asha", "hyperband", "pbt"],
)
def test_a_scheduler_remembers_after_ctrl_c(tmp_path, scheduler, ends, warnings_given):
    def start(name, callbacks):
        space = {"level": tune.grid_search([9, 1])}
        tuning, run = {"scheduler": copy.deepcopy(scheduler)}, {"callbacks": callbacks}
        return scripted.sweep(tmp_path / name, steady_loop, space, tuning=tuning, run=run).fit()

    def weights(results):
        return sorted(load(result.checkpoint)["levels"] for result in results)

    handler = signal.getsignal(signal.SIGINT)
    try:
        interrupted = start("interrupted", [CtrlC(tmp_path / "done")])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sum(result.checkpoint is None for result in interrupted) == 1
    trainer = SyncValTrainer(steady_loop, scaling_config=scripted.ONE_AT_A_TIME)
    results = tune.Tuner.restore(interrupted.experiment_path, trainer).fit()
    assert weights(results) == (ends or weights(start("whole", [])))
    assert warnings_given("") == []


class CtrlCAtAStop(CtrlC):
    def on_trial_start(self, iteration, trials, trial, **info):
        pass

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if result["done"]:
            super().on_trial_start(iteration, trials, trial)


@pytest.mark.usefixtures("cluster")
def test_a_trial_that_is_stopped_just_before_ctrl_c_stays_stopped(tmp_path, warnings_given):
    rule = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=1)
    space, run = {"level": tune.grid_search([9, 1])}, {"callbacks": [CtrlCAtAStop(tmp_path / "x")]}
    tuning = {"scheduler": rule, "max_concurrent_trials": 1}
    handler = signal.getsignal(signal.SIGINT)
    try:
        scripted.sweep(tmp_path, steady_loop, space, tuning=tuning, run=run).fit()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (tmp_path / "x").exists()
    trainer = SyncValTrainer(steady_loop, scaling_config=scripted.ONE_AT_A_TIME)
    results = tune.Tuner.restore(str(tmp_path / "sweep"), trainer).fit()
    ends = {result.metrics["score"]: load(result.checkpoint)["levels"] for result in results}
    assert ends == {36: [9] * 4, 2: [1, 1]} and not results.errors
    assert warnings_given("") == []


def fails_until_mended(config):
    assert config["level"] == 9 or Path(config["mended"]).exists()
    steady_loop(config)


@pytest.mark.usefixtures("cluster")
def test_a_moved_sweeps_scheduler_judges_a_trial_that_is_started_anew(tmp_path, warnings_given):
    space = {"level": tune.grid_search([9, 1]), "mended": str(tmp_path / "mended")}
    tuning = {"scheduler": ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2)}
    first = scripted.sweep(tmp_path, fails_until_mended, space, tuning=tuning).fit()
    assert len(first.errors) == 1
    (tmp_path / "mended").touch()
    moved = shutil.move(first.experiment_path, tmp_path / "moved")
    trainer = SyncValTrainer(fails_until_mended, scaling_config=scripted.ONE_AT_A_TIME)
    results = tune.Tuner.restore(str(moved), trainer, restart_errored=True).fit()
    assert sorted(load(result.checkpoint)["levels"] for result in results) == [[1, 1], [9] * 4]
    assert warnings_given("") == []
