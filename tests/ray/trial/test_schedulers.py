"""Schedulers and searchers. A stop and a pause are each tried on fresh and on warm workers."""

import itertools
import json
from pathlib import Path

import pandas as pd
import pytest
import ray.train
from ray import tune
from ray.tune.schedulers import (
    ASHAScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
)
from ray.tune.search.optuna import OptunaSearch

from ray_syncval import SyncValTrainer, best_result
from tests.support import scripted
from tests.support.scripted import (
    assert_nothing_left,
    assert_tune_knows_every_checkpoint,
    load,
    note_process,
    rank,
    report,
    sweep,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def endless_loop(config):
    note_process(config)
    try:
        for step in itertools.count(scripted.next_step()):
            report({"score": config["level"] + step, "step": step})
    finally:
        Path(config["pids"]).with_name(f"unwound-{config['level']}-{rank()}").write_text(str(step))


STOPPERS = {
    "asha": lambda: ({"scheduler": ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2)}, {}),
    "median": lambda: (
        {
            "scheduler": MedianStoppingRule(
                "training_iteration", grace_period=2, min_samples_required=1
            )
        },
        {"stop": {"training_iteration": 4}},
    ),
    "optuna": lambda: (
        {
            "search_alg": OptunaSearch(points_to_evaluate=[{"level": 100}, {"level": 10}]),
            "num_samples": 2,
        },
        {"stop": lambda _, result: result["score"] in (11, 103)},
    ),
}


@pytest.mark.parametrize(
    ("stopper", "reuse"), [("asha", False), ("median", True), ("optuna", True)]
)
def test_a_poor_trial_is_stopped_on_reduced_scores(tmp_path, pids, stopper, reuse):
    tuning, run = STOPPERS[stopper]()
    search = tuning.get("search_alg")
    results = sweep(
        tmp_path,
        endless_loop,
        {"level": tune.randint(0, 200) if search else tune.grid_search([100, 10]), "pids": pids},
        tuning={**tuning, "reuse_actors": reuse},
        run=run,
    ).fit()
    assert not results.errors
    assert [result.metrics["score"] for result in results] == [103, 11]
    if search:
        assert [trial.value for trial in search._ot_study.trials] == [103, 11]
    assert load(best_result(results).checkpoint)["score"] == 103
    # No worker ran past the decision, and each loop's `finally` ran.
    assert [(tmp_path / f"unwound-10-{worker}").read_text() for worker in (0, 1)] == ["1", "1"]
    assert len(list(Path(pids).iterdir())) == (2 if reuse else 4)
    assert_tune_knows_every_checkpoint(results)
    assert_nothing_left(pids)


def pbt_loop(config):
    """The weights are the list of rates that made them. Scores fall after a peak."""
    note_process(config)
    checkpoint = ray.train.get_checkpoint()
    rates = load(checkpoint)["rates"] if checkpoint else []
    while True:
        rates = [*rates, config["lr"]]
        with open(Path(config["pids"]).with_name(f"rank{rank()}"), "a") as file:
            print(json.dumps(rates), file=file)
        report(
            {"score": sum(rates[: config["peak"]]) - len(rates[config["peak"] :]), "rates": rates}
        )


@pytest.mark.parametrize(("synch", "reuse"), [(False, True), (True, True), (True, False)])
def test_pbt_keeping_one_checkpoint(tmp_path, pids, synch, reuse):
    # The first exploit comes after step 2, or after step 4 if the leader ran alone at first.
    peak = 3 if synch else 5
    steps = peak + (5 if reuse and synch else 1)
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "lr": config["lr"] + 1},
        synch=synch,
    )
    results = sweep(
        tmp_path,
        pbt_loop,
        {"lr": tune.grid_search([64, 1]), "peak": peak, "pids": pids},
        tuning={"scheduler": scheduler, "reuse_actors": reuse},
        run={
            "stop": {"training_iteration": steps},
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=1),
        },
    ).fit()
    assert not results.errors
    seen = [(tmp_path / f"rank{worker}").read_text().splitlines() for worker in (0, 1)]
    assert seen[0] == seen[1]
    histories = [json.loads(line) for line in seen[0]]
    assert [64] * (peak - 1) + [65] in histories  # The donor's weights, with the new rate.
    assert all(len(rates) == 1 or rates[:-1] in histories for rates in histories)

    logged = [rates for result in results for rates in result.metrics_dataframe["rates"]]
    assert sorted(logged) == sorted(histories)
    for result in results:
        assert len(pd.read_csv(Path(result.path, "progress.csv"))) == len(result.metrics_dataframe)

    best = best_result(results)
    assert best.metrics["score"] == load(best.checkpoint)["score"] == 64 * peak + 1
    assert (best.config["lr"], best.metrics["training_iteration"]) == (65, peak)
    assert_tune_knows_every_checkpoint(results)
    assert all(len(scripted.on_disk(result)) <= 3 for result in results)
    assert_nothing_left(pids)


def two_epochs(config):
    checkpoint = ray.train.get_checkpoint()
    rates = load(checkpoint)["rates"] if checkpoint else []
    for each in ray.train.get_all_reported_checkpoints()[-1:]:  # Its own, or its donor's.
        assert each.metrics == {"score": sum(rates), "rates": rates}
    while len(rates) < 2:
        rates = [*rates, config["lr"]]
        report({"score": sum(rates), "rates": rates})


@pytest.mark.parametrize("synch", [False, True], ids=["async", "sync"])
def test_a_trial_that_is_replaced_after_its_last_epoch_gives_its_own_result(tmp_path, synch):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2 if synch else 1,  # Else the leader has offered nothing yet.
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {"lr": config["lr"] + 1},
        synch=synch,
    )
    results = sweep(
        tmp_path,
        two_epochs,
        {"lr": tune.grid_search([64, 1])},
        tuning={"scheduler": scheduler},
        run={"checkpoint_config": tune.CheckpointConfig(num_to_keep=1)},
    ).fit()
    assert not results.errors
    assert Path(results.experiment_path, "pbt_global.txt").exists()  # It did exploit.
    restored = tune.Tuner.restore(results.experiment_path, SyncValTrainer(two_epochs))
    for grid in (results, restored.get_results()):
        for mode, lr in (("max", 64), ("min", 1)):
            best = grid.get_best_result(mode=mode)
            assert (best.config, best.metrics["score"]) == ({"lr": lr}, 2 * lr)
            assert load(best.checkpoint)["rates"] == [lr, lr]
        assert sorted(grid.get_dataframe()["config/lr"]) == [1, 64]


def test_asynchronous_pbt_moves_on_when_scores_fall_and_the_leader_waits(tmp_path, pids):
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, quantile_fraction=0.5, custom_explore_fn=dict
    )

    def is_over(_, result):
        return len(result["rates"]) == 3 or len((tmp_path / "rank0").read_text().splitlines()) > 12

    results = sweep(
        tmp_path,
        pbt_loop,
        {"lr": tune.grid_search([1, 64]), "peak": 1, "pids": pids},
        tuning={"scheduler": scheduler},
        run={"stop": is_over},
    ).fit()
    assert [load(result.checkpoint)["rates"] for result in results] == [[64] * 3] * 2
    assert_tune_knows_every_checkpoint(results)


def leader_runs_on(config):
    """The leader offers its 4th checkpoint, and has made 3 worse ones before that is copied."""
    signals = Path(config["pids"]).parent
    for step in itertools.count(scripted.next_step()):
        if config["role"] == "follower" and step == 3:  # PBT would pause it for a pending leader.
            scripted.eventually((signals / "leader-0").exists, 120)
        if config["role"] == "follower" and step == 7:
            scripted.eventually((signals / "leader-moved-on").exists, 120)
        if config["role"] == "leader" and step == 3:
            scripted.eventually((signals / "follower-3").exists, 120)
        if config["role"] == "leader" and step == 7:
            (signals / "leader-moved-on").touch()
            scripted.eventually((signals / "clone-4").exists, 120)
        report({"score": 0 if config["role"] == "follower" else 100 - step, "step": step})
        (signals / f"{config['role']}-{step}").touch()


def test_an_exploit_finds_a_checkpoint_that_retention_would_have_deleted(tmp_path, pids):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=4,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "role": "clone"},
    )
    results = sweep(
        tmp_path,
        leader_runs_on,
        {"role": tune.grid_search(["leader", "follower"]), "pids": pids},
        trainer={"scaling_config": scripted.TWO_AT_A_TIME},
        tuning={"scheduler": scheduler},
        run={
            "stop": lambda _, result: result["score"] == 93,
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=1),
        },
    ).fit()
    assert not results.errors
    assert (tmp_path / "clone-4").exists() and not (tmp_path / "clone-3").exists()
    assert_tune_knows_every_checkpoint(results)


def frequent_reports(config):
    for epoch in range(1, 5):
        for batch in range(3):
            ray.train.report({"train_loss": batch})
        report({"score": config["level"], "epoch": epoch})
    ray.train.report({"test_loss": 7})


def test_tunes_error_about_a_missing_metric_points_to_log(tmp_path):
    with pytest.raises(tune.TuneError, match="did not include the specified metric") as caught:
        sweep(tmp_path, frequent_reports, {"level": 1}).fit()
    assert "ray_syncval.log(" in str(caught.value).splitlines()[-1]


def test_training_loss_can_be_reported_between_scores(tmp_path, monkeypatch, warnings_given):
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    scheduler = ASHAScheduler(time_attr="epoch", max_t=5, grace_period=2, reduction_factor=2)
    space = {"level": tune.grid_search([9, 1])}
    results = sweep(tmp_path, frequent_reports, space, tuning={"scheduler": scheduler}).fit()
    assert [result.metrics["epoch"] for result in results] == [4, 2]
    # Nothing tells which weights the last report is of, so it stands apart from the checkpoint's.
    best = results.get_best_result().metrics
    assert "test_loss" not in best and best["last_report"] == {"test_loss": 7}
    assert results[1].metrics_dataframe["score"].isna().tolist() == [True, True, True, False] * 2
    assert load(best_result(results).checkpoint) == {"score": 9, "epoch": 1}
    assert warnings_given("") == []


def uneven_loop(config):
    for step in range(scripted.next_step(), config["steps"]):
        if config["exit"] and step == config["steps"] - 2:
            assert config["exit"] == "ends"
            return
        report({"score": step, "step": step})


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("exits", "steps", "clock", "interval"),
    [
        (["fails", None, "ends"], 5, "training_iteration", 2),
        ([None, "ends"], 3, "time_total_s", 1e-6),
    ],
)
def test_synchronous_pbt_does_not_wait_for_a_trial_that_is_gone(
    tmp_path, exits, steps, clock, interval
):
    scheduler = PopulationBasedTraining(
        clock,
        perturbation_interval=interval,
        quantile_fraction=0,
        custom_explore_fn=dict,
        synch=True,
    )
    space = {"exit": tune.grid_search(exits), "steps": steps}
    results = sweep(tmp_path, uneven_loop, space, tuning={"scheduler": scheduler}).fit()
    assert len(results.errors) == exits.count("fails")
    for result in results:
        assert load(result.checkpoint)["step"] == steps - (3 if result.config["exit"] else 1)


def pbt_loop_that_fails_at_rate_2(config):
    checkpoint = ray.train.get_checkpoint()
    rates = load(checkpoint)["rates"] if checkpoint else []
    while True:
        if config["lr"] == 2 and rates:
            raise MemoryError
        rates = [*rates, config["lr"]]
        report({"score": sum(rates), "rates": rates})


@pytest.mark.timeout(180)
def test_synchronous_pbt_still_exploits_once_its_first_trial_has_failed(tmp_path):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "lr": config["lr"] + 1},
        synch=True,
    )
    results = sweep(
        tmp_path,
        pbt_loop_that_fails_at_rate_2,
        {"lr": tune.grid_search([2, 64, 1])},
        tuning={"scheduler": scheduler},
        run={"stop": {"training_iteration": 4}},
    ).fit()
    assert [result.config["lr"] for result in results if result.error] == [2]
    ends = sorted(load(result.checkpoint)["rates"] for result in results if not result.error)
    assert ends[0] == [64] * 4
    assert (ends[1][:2], ends[1][-1]) == ([64, 64], 65)  # The donor's weights, with the new rate.
    assert_tune_knows_every_checkpoint(results)


def pbt_loop_that_fails_at_rate_0(config):
    assert config["lr"]
    checkpoint = ray.train.get_checkpoint()
    rates = load(checkpoint)["rates"] if checkpoint else []
    while True:
        rates = [*rates, config["lr"]]
        report({"score": sum(rates), "rates": rates})


@pytest.mark.timeout(180)
def test_a_failure_of_the_last_trial_gives_no_other_a_head_start_in_synchronous_pbt(tmp_path):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "lr": config["lr"] + 1},
        synch=True,
    )
    results = sweep(
        tmp_path,
        pbt_loop_that_fails_at_rate_0,
        {"lr": tune.grid_search([60, 100, 0])},
        tuning={"scheduler": scheduler, "reuse_actors": True},
        run={"stop": {"training_iteration": 3}},
    ).fit()
    # In each round the loser takes the winner's weights and its rate plus 1, and wins the next.
    ends = [load(result.checkpoint)["rates"] for result in results if not result.error]
    assert ends == [[100, 101, 101], [100, 101, 102]]
    policy = Path(results.experiment_path, f"pbt_policy_{results[1].metrics['trial_id']}.txt")
    replay = PopulationBasedTrainingReplay(str(policy))
    assert replay.config["lr"] == 100
    assert [(step, config["lr"]) for step, config in replay._policy] == [(1, 101), (2, 102)]


def pbt_loop_that_fails_once(config):
    checkpoint = ray.train.get_checkpoint()
    rates = load(checkpoint)["rates"] if checkpoint else []
    while True:
        failed = Path(config["failed"])
        if (config["lr"], len(rates), rank()) == (100, 2, 0) and not failed.exists():
            failed.touch()
            raise MemoryError
        rates = [*rates, config["lr"]]
        report({"score": sum(rates), "rates": rates})


def test_a_retried_trial_stays_in_its_round_of_synchronous_pbt(tmp_path):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {**config, "lr": config["lr"] - 1},
        synch=True,
    )
    results = sweep(
        tmp_path,
        pbt_loop_that_fails_once,
        {"lr": tune.grid_search([60, 100]), "failed": str(tmp_path / "failed")},
        tuning={"scheduler": scheduler},
        run={"stop": {"training_iteration": 5}, "failure_config": tune.FailureConfig(1)},
    ).fit()
    assert (tmp_path / "failed").exists()
    # Compared after three epochs with the other's four, the leader would have been replaced.
    ends = sorted(load(result.checkpoint)["rates"] for result in results)
    assert ends == [[100] * 4 + [99], [100] * 5]
