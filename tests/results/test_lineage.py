"""The page for a real sweep of PBT, whose clones adopt their donors' iterations."""

import json
import tempfile
from pathlib import Path

import pytest
import ray.train
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from ray_syncval import log
from ray_syncval.__main__ import main
from ray_syncval._api.compare import read_sweep
from ray_syncval._results.configs import rank_sweep
from ray_syncval._results.page_data import page_of
from ray_syncval._results.selection import Goal
from ray_syncval._results.sweep import ranked_trials
from tests.support.scripted import sweep

pytestmark = pytest.mark.slow


def loop(config):
    """Its checkpoint is the list of the rates that led to it, which is the true lineage."""
    rates = []
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            rates = json.loads(Path(directory, "rates").read_text())
    while len(rates) < 6:
        rates.append(config["rate"])
        for step in range(20):
            log({"train_loss": 1 / (sum(rates) + step / 20)})
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "rates").write_text(json.dumps(rates))
            report = {"score": sum(rates), "rates": json.dumps(rates)}
            ray.train.report(report, ray.train.Checkpoint.from_directory(directory))


@pytest.mark.usefixtures("cluster")
def test_the_winner_s_lineage_has_the_config_in_force_at_each_step(tmp_path):
    pbt = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        synch=True,
        custom_explore_fn=lambda config: {**config, "rate": 3 * config["rate"]},
    )
    space = {"rate": tune.grid_search([1.0, 2.0])}
    results = sweep(tmp_path, loop, space, tuning={"scheduler": pbt}).fit()
    goal = Goal("score", "max")
    trials = ranked_trials(read_sweep(results), goal)
    page = page_of("pbt", rank_sweep(trials, goal, 0.95), trials)

    rates = json.loads(results.get_best_result().metrics["rates"])
    assert len(set(rates)) > 1
    steps = [(step, stage.config["rate"]) for stage in page.lineage for step, _ in stage.points]
    assert steps == list(enumerate(rates, 1))
    for stretch in (stretch for curve in page.curves for stretch in curve.stretches):
        steps = [step for step, _ in stretch]
        assert steps == sorted(set(steps))
    assert list(page.logged) == ["train_loss"] and len(page.logged["train_loss"]) == 2
    assert main(["report", results.experiment_path, "-o", str(tmp_path / "page.html")]) == 0
    assert "The winner's lineage" in (tmp_path / "page.html").read_text()
