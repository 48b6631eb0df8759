"""A small PBT sweep on warm workers, for either framework."""

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from ray_syncval import SyncValTrainer
from tests.support.scripted import ONE_AT_A_TIME

MUTATED = {"lr": 0.008, "batch": 4}


def run_pbt(sweep, loop, metric, mode):
    """For a loop of three reports. After two, the worse trial becomes a clone of the better."""
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {**config, **MUTATED},
        quantile_fraction=0.5,
        synch=True,
    )
    space = {
        "lr": tune.grid_search([0.05, 0.001]),
        "batch": tune.sample_from(lambda config: 3 if config["lr"] == 0.05 else 2),
    }
    trainer = SyncValTrainer(loop, scaling_config=ONE_AT_A_TIME, timeout=100)
    return sweep(trainer, space, metric=metric, mode=mode, scheduler=scheduler, reuse_actors=True)


def assert_trained_as_configured(reports, rate):
    """`rate` is the key under which the loop reports the rate that its optimizer has."""
    assert len(reports) == 6
    assert sorted(report["config"]["lr"] for report in reports).count(MUTATED["lr"]) == 1
    for report in reports:
        assert abs(report[rate] - report["config"]["lr"]) < 1e-8
