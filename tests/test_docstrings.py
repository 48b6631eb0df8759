"""Each public name has an example in its docstring, and the example runs."""

import doctest
import inspect
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ray_syncval

# The names whose examples need Ray's `results`, or start workers.
ON_A_CLUSTER = {"SyncValTrainer", "best_result", "compare", "evaluate", "log"}


def run_example(module, name, **scope):
    public = import_module(module)
    value = getattr(public, name)
    scope = {
        "Path": Path,
        "torch": torch,
        "nn": nn,
        "DataLoader": DataLoader,
        "model": nn.Identity(),
        "loader": DataLoader([(1.0, 0.0), (2.0, 0.0), (3.0, 0.0)], batch_size=2),
        **{each: getattr(ray_syncval, each) for each in ray_syncval.__all__},
        **{each: getattr(public, each) for each in public.__all__},
        **scope,
    }
    text = inspect.cleandoc(value.__doc__)
    test = doctest.DocTestParser().get_doctest(text, scope, name, None, 0)
    assert test.examples, f"{name} has no example."
    report = []
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    assert not doctest.DocTestRunner(optionflags=flags).run(test, out=report.append).failed, (
        "".join(report)
    )


def rays_names():
    import ray.train
    from ray import tune

    return {"ray": ray, "tune": tune, "ScalingConfig": ray.train.ScalingConfig}


@pytest.mark.parametrize("name", sorted(set(ray_syncval.__all__) - ON_A_CLUSTER))
def test_in_one_process(name):
    run_example("ray_syncval", name, **rays_names())


def scaled_loop(config):
    import ray.train

    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, config["lr"] / 2)
    loader = DataLoader([(torch.ones(1), torch.zeros(1))] * 3, batch_size=2)
    scores = ray_syncval.validate(model, loader, {"val_loss": nn.L1Loss()})
    ray.train.report(scores, ray_syncval.save_checkpoint(model=model))


@pytest.fixture(scope="module")
def results(sweep):
    space = {"lr": rays_names()["tune"].grid_search([0.5, 1.0])}
    trainer = ray_syncval.SyncValTrainer(scaled_loop)
    return sweep(trainer, space, metric="val_loss", mode="min", reuse_actors=True)[0]


@pytest.mark.parametrize("name", sorted(ON_A_CLUSTER & set(ray_syncval.__all__)))
def test_on_a_cluster(name, results, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run_example("ray_syncval", name, results=results, **rays_names())


@pytest.mark.parametrize("name", ["SyncValTensorflowTrainer", "validate"])
def test_tensorflow(name):
    import tensorflow as tf
    import tf_keras as keras

    scope = {"tf": tf, "keras": keras, "train_loop": scaled_loop}
    run_example("ray_syncval.tensorflow", name, **scope, **rays_names())


def test_transformers(tmp_path):
    import transformers as hf

    def silent_trainer(*args, **kwargs):
        trainer = hf.Trainer(*args, **kwargs)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    config = hf.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    run_example(
        "ray_syncval.transformers",
        "with_exact_evaluation",
        Trainer=silent_trainer,
        model=hf.GPT2LMHeadModel(config),
        arguments=hf.TrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True),
        rows=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}],
    )


def test_lightning():
    from lightning.pytorch import Trainer

    run_example("ray_syncval.lightning", "with_exact_validation", Trainer=Trainer)
