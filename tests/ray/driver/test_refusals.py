"""Set-ups that are refused, with the reason. None of them gets as far as starting a worker."""

import os
import subprocess
import sys

import pytest
import ray.air
import ray.data
import ray.train
from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler
from torch import nn

from ray_syncval import SyncValCallback, SyncValError, SyncValTrainer, best_result
from ray_syncval._ray.scaling import placement_of, trial_scaling
from ray_syncval._ray.trial.trainable import loop_config
from tests.support.scripted import scripted_loop, sweep

LOSS = {"loss": nn.MSELoss()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_data": [1]}, "both `val_data` and `val_metrics`"),
        ({"val_metrics": LOSS}, "both `val_data` and `val_metrics`"),
        ({"val_data": iter([]), "val_metrics": LOSS}, "would use up"),
        ({"val_data": [], "val_metrics": {"loss": nn.MSELoss}}, "is a class"),
        ({"val_data": "val", "val_metrics": LOSS}, "no dataset 'val'"),
        ({"exact_datasets": ["val"]}, "no dataset 'val'"),
        ({"reduce": {"loss": "median"}}, "not a rule"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"scaling_config": 2}, "must be a ray.train.ScalingConfig"),
        ({"scaling_config": ray.air.ScalingConfig(num_workers=tune.choice([1]))}, "Put a dict"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(SyncValError, match=message):
        SyncValTrainer(scripted_loop, **options)


def test_it_is_a_torch_trainer():
    assert isinstance(SyncValTrainer(scripted_loop), ray.train.torch.TorchTrainer)


def test_train_v1_gets_an_error_that_says_what_to_change():
    code = "from ray_syncval import SyncValTrainer; SyncValTrainer(print)"
    env = {**os.environ, "RAY_TRAIN_V2_ENABLED": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "SetupError" in done.stderr and "unset RAY_TRAIN_V2_ENABLED" in done.stderr


def pbt(**mutations):
    return {"scheduler": PopulationBasedTraining(hyperparam_mutations=mutations)}


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {"trainer": {"validation_config": ray.train.ValidationConfig(fn=id)}}, "`val_data`"),
        ({}, {"trainer": {"scaling_config": ScalingConfig(num_workers=(1, 2))}}, "elastic"),
        ({"scaling_config": {"workers": 2}}, {}, "no setting 'workers'"),
        ({"lr": 1, "train_loop_config": {"lr": 2}}, {}, "'lr' is both"),
        ({}, {"tuning": {"scheduler": ResourceChangingScheduler()}}, "its `base_scheduler`"),
        ({"run_config": ray.train.RunConfig()}, {}, "cannot be tuned"),
        ({}, {"tuning": pbt(scaling_config={"num_workers": [1, 2]})}, "PBT .* `scaling_config`"),
        (
            {"scaling_config": {"num_workers": tune.grid_search([1, 2])}},
            {"tuning": pbt(lr=[1, 2])},
            "PBT .* `scaling_config`",
        ),
    ],
)
def test_sweeps_that_cannot_work(tmp_path, space, options, message):
    with pytest.raises(SyncValError, match=message):
        sweep(tmp_path, scripted_loop, space, **options).fit()


@pytest.mark.usefixtures("cluster")
def test_a_search_space_that_would_not_reach_the_loop(tmp_path):
    with pytest.raises(SyncValError, match=r"def train_loop\(config\)"):
        sweep(tmp_path, lambda config=None: None, {"lr": tune.uniform(0, 1)}).fit()


@pytest.mark.usefixtures("cluster")
def test_resources_belong_in_the_scaling_config(tmp_path):
    trainer = tune.with_resources(SyncValTrainer(scripted_loop), {"cpu": 1})
    with pytest.raises(SyncValError, match="scaling_config"):
        tune.run(trainer, storage_path=str(tmp_path))


def test_parameters_that_would_not_reach_the_loop():
    with pytest.raises(SyncValError, match=r"cannot pass arguments.*`train_loop_config`"):
        tune.with_parameters(SyncValTrainer(scripted_loop), table=[1])


def test_merging_leaves_the_trainers_config_alone():
    base = {"optimizer": {"lr": 1}, "epochs": 2}
    assert loop_config(base, {"optimizer": {"lr": 3}}) == {"optimizer": {"lr": 3}, "epochs": 2}
    assert base["optimizer"] == {"lr": 1}


def test_a_dict_of_scaling_settings_is_merged_over_the_trainers():
    base = ScalingConfig(num_workers=2, use_gpu=True, label_selector={"zone": "a"})
    placement = placement_of(trial_scaling(base, {"scaling_config": {"num_workers": 3}}))
    expected = [{}, {"GPU": 1}, {"GPU": 1}, {"GPU": 1}]
    assert placement == tune.PlacementGroupFactory(
        expected, bundle_label_selector=[{"zone": "a"}] * 3
    )


def test_bad_goals_and_sources(tmp_path):
    with pytest.raises(SyncValError, match="'min' or 'max'"):
        SyncValCallback("loss", "lowest")
    with pytest.raises(SyncValError, match="not a dict"):
        best_result({}, "loss", "min")
    with pytest.raises(SyncValError, match="No experiment could be read"):
        best_result(tmp_path / "missing", "loss", "min")
