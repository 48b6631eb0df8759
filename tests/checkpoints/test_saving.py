"""`save_checkpoint` and `load_checkpoint` in one process."""

import argparse
import gc
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel

from ray_syncval import SetupError
from ray_syncval._api.checkpoints import load_checkpoint, save_checkpoint
from ray_syncval._checkpoints.pending import discard_pending, is_temporary, model_of
from tests.helpers import as_lists, labelled, network, train_step

ROWS = labelled(11).tensors


def test_a_model_is_one_file_with_the_keys_of_the_bare_model():
    bare = network(nn.BatchNorm1d(8))
    wrapped = network(torch.compile(nn.BatchNorm1d(8)))
    checkpoint = save_checkpoint(model=torch.compile(AveragedModel(nn.DataParallel(wrapped))))
    state = torch.load(f"{checkpoint.path}/model.pt", weights_only=True)
    assert {key: value.tolist() for key, value in state.items()} == as_lists(bare)
    assert state._metadata["1"] == bare.state_dict()._metadata["1"]
    other = network(torch.compile(nn.BatchNorm1d(8)), seed=1)
    assert load_checkpoint(checkpoint, model=other) == {}
    assert as_lists(other) == as_lists(wrapped)


def test_a_part_that_is_named_module_keeps_its_name():
    checkpoint = save_checkpoint(model=nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(torch.load(f"{checkpoint.path}/model.pt")) == ["module.weight"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_or_part_is_saved_like_any_other():
    scripted = torch.jit.script(network(seed=1))
    load_checkpoint(save_checkpoint(model=network(seed=0)), model=scripted)
    other = nn.Sequential(network(seed=2))
    load_checkpoint(save_checkpoint(model=nn.Sequential(scripted)), model=other)
    assert as_lists(other[0]) == as_lists(network(seed=0))


def parts(seed=0, lr=0.1, schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5)):
    model = network(nn.BatchNorm1d(8), seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedule(optimizer),
        "average": AveragedModel(model),
        "scaler": torch.amp.GradScaler("cpu"),
    }


def train(run, steps):
    rates = []
    for _ in range(steps):
        rates.append(run["optimizer"].param_groups[0]["lr"])
        train_step(run["model"], run["optimizer"], *ROWS)
        run["scheduler"].step()
        run["average"].update_parameters(run["model"])
    return rates


def test_a_resumed_run_ends_where_an_unbroken_one_does():
    unbroken, first, second = parts(), parts(), parts(seed=1)
    train(unbroken, 6)
    train(first, 3)
    values = {"epoch": 3, "best": np.float32(0.5), "seen": {"a": [1, None], "b": (2.0, "é")}}
    checkpoint = save_checkpoint(**first, **values, rng=torch.get_rng_state())
    found = load_checkpoint(checkpoint, **second)
    assert torch.equal(found.pop("rng"), torch.get_rng_state())
    assert found == values
    train(second, 3)
    for name in ("model", "average"):
        assert as_lists(second[name]) == as_lists(unbroken[name])


class Average(AveragedModel):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("decay", torch.zeros(()))
        self.head = nn.Linear(1, 1)


def test_a_wrappers_own_state_survives():
    first, second, bare = Average(network()), Average(network(seed=1)), network(seed=2)
    first.update_parameters(network(seed=3))
    first.decay.fill_(0.5)
    checkpoint = save_checkpoint(model=first)
    load_checkpoint(checkpoint, model=torch.compile(second))
    load_checkpoint(checkpoint, model=bare)
    assert as_lists(second) == as_lists(first)
    assert as_lists(bare) == as_lists(network(seed=3))


class FourBit(nn.Linear):
    """As bitsandbytes' Linear4bit, it saves its scales and cannot load them."""

    scale = 1.0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in ("absmax", "quant_state.bitsandbytes__nf4"):
            destination[f"{prefix}weight.{key}"] = torch.tensor([self.scale])


def test_4_bit_layers_load_if_their_scales_are_the_saved_ones():
    saved, loaded = (network(FourBit(8, 8), seed=seed) for seed in (0, 1))
    load_checkpoint(checkpoint := save_checkpoint(model=saved), model=loaded)
    assert as_lists(loaded) == as_lists(saved)
    loaded[1].scale = 2.0
    with pytest.raises(SetupError, match=r"(?s)does not fit.*absmax"):
        load_checkpoint(checkpoint, model=loaded)


def freed():
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"args": argparse.Namespace()}, "'args' is of type Namespace, which torch.load"),
        ({"seen": {"rows": np.ones(2)}}, "'seen.rows' is of type ndarray"),
        ({"fn": lambda: 1}, "'fn' is of type function"),
        ({"models": [nn.Identity()]}, "needs a name of its own"),
        ({"model": nn.Linear(1, 1, device="meta")}, "'weight' is a placeholder"),
        ({"model": {"0.weight": torch.empty(0)}}, "'model.0.weight' is a placeholder"),
        ({"kept": [freed()]}, "'kept.0' is a placeholder"),
        ({"../model": nn.Identity()}, "cannot name an object"),
    ],
)
def test_what_could_not_be_loaded_is_refused_at_the_save(named, message, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(SetupError, match=message):
        save_checkpoint(**named)
    assert not list(tmp_path.glob("syncval*"))


def test_a_load_that_cannot_work_says_why(tmp_path):
    model = network()
    checkpoint = save_checkpoint(model=model, epoch=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for first, objects, message in [
        (checkpoint, {"net": model}, r"no object named 'net'. It has \['model'\]"),
        (save_checkpoint(model=model.state_dict()), {"model": model}, "is a plain value"),
        (checkpoint, {"epoch": 0}, "Plain values are returned"),
        (checkpoint, {"model": nn.Linear(4, 3)}, "In 'model': It does not fit"),
        (checkpoint, {"model": network().to("meta")}, "'0.weight' is a placeholder"),
        (checkpoint, {"model": optimizer}, "cannot load the state of the saved module"),
        (checkpoint, {"model": model, "keep": ["lr"]}, "no setting of an optimizer"),
        (tmp_path, {}, "has no syncval.json"),
        (tmp_path / "absent", {}, "not a directory that exists"),
        (model, {}, "is a Sequential, not a Checkpoint"),
        (None, {"model": model}, "not a training function"),
    ]:
        with pytest.raises(SetupError, match=message):
            load_checkpoint(first, **objects)
    with open(f"{checkpoint.path}/syncval.json", "w") as file:
        json.dump({"version": 3}, file)
    with pytest.raises(SetupError, match=r"format version 3.*Upgrade"):
        load_checkpoint(checkpoint)


def test_a_path_or_uri_serves_as_the_checkpoint(tmp_path, monkeypatch):
    checkpoint = save_checkpoint(epoch=1)
    shutil.copytree(checkpoint.path, tmp_path / "été 1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ("~/été 1/", "été 1", (tmp_path / "été 1").as_uri()):
        assert load_checkpoint(path) == {"epoch": 1}


def test_the_files_go_with_the_checkpoint_and_a_pickled_copy_owns_nothing():
    model = network()
    checkpoint, other = save_checkpoint(model=model), save_checkpoint(net=model)
    assert model_of(checkpoint) is model and model_of(other) is None and model_of(None) is None
    copy = pickle.loads(pickle.dumps(checkpoint))
    assert is_temporary(checkpoint) and not is_temporary(copy) and model_of(copy) is None
    assert os.path.isdir(copy.path)
    del checkpoint
    gc.collect()
    assert not os.path.exists(copy.path) and os.path.isdir(other.path)
    discard_pending()
    with pytest.raises(SetupError, match="Report it"):
        load_checkpoint(other)
