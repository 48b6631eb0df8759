"""Whether a checkpoint holds the weights that were scored."""

import gc
import os
import pickle
import weakref
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ray_syncval._checkpoints.scored import fingerprint, mismatch
from tests.helpers import network


def normed(seed=0):
    return network(nn.BatchNorm1d(8), seed=seed)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def in_two_files(state, directory):
    for half in (0, 1):
        save_file(dict(list(state.items())[half::2]), directory / f"{half}.safetensors")


WRITERS = {
    "flat": lambda state, to: torch.save(state, to / "model.pt"),
    "nested": lambda state, to: torch.save({"a": [{"net": state}], "epoch": 1}, to / "x"),
    "tuple": lambda state, to: torch.save((state, {"lr": 0.1}), to / "checkpoint.pt"),
    "wrapped": lambda state, to: torch.save(prefixed("module._orig_mod.", state), to / "a.bin"),
    "lightning": lambda state, to: torch.save({"s": prefixed("model.", state)}, to / "a.ckpt"),
    "old": lambda state, to: torch.save(state, to / "a.pt", _use_new_zipfile_serialization=False),
    "beside an object": lambda state, to: torch.save([Namespace(a={1}), state], to / "a.pt"),
    "safetensors": in_two_files,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_other_weights_are_noticed_and_the_scored_ones_pass(tmp_path, writer):
    scored = fingerprint(normed())
    (inner := tmp_path / "inner").mkdir()
    WRITERS[writer](normed().state_dict(), inner)
    assert mismatch(scored, tmp_path) is None
    WRITERS[writer](normed(seed=1).state_dict(), inner)
    assert "'0.weight' has other values in 'inner/" in mismatch(scored, tmp_path)


def test_one_value_of_a_buffer_is_enough(tmp_path):
    model = normed()
    scored = fingerprint(model)
    model[1].running_var[5] += 1e-6
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert "'1.running_var'" in mismatch(scored, tmp_path)


def test_a_training_step_on_a_large_layer_is_noticed_in_a_pickled_model(tmp_path):
    model = nn.Sequential(nn.Conv2d(128, 128, 3, bias=False)).to(memory_format=torch.channels_last)
    scored = fingerprint(model)
    torch.save(model.to(memory_format=torch.contiguous_format), tmp_path / "model.pt")
    assert mismatch(scored, tmp_path) is None
    model(torch.randn(1, 128, 3, 3)).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    torch.save(model, tmp_path / "model.pt")
    assert "'0.weight'" in mismatch(scored, tmp_path)


def test_a_moving_average_is_fine_only_beside_the_scored_weights(tmp_path):
    model, average = normed(), AveragedModel(normed(seed=1))
    torch.save(average.state_dict(), tmp_path / "average.pt")
    assert "moving average" in mismatch(fingerprint(model), tmp_path)
    assert mismatch(fingerprint(average), tmp_path) is None
    for state in (model.state_dict(), {"model": normed().half().state_dict()}):
        torch.save(state, tmp_path / "model.pt")
        assert mismatch(fingerprint(model), tmp_path) is None
    os.remove(tmp_path / "average.pt")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert mismatch(fingerprint(average), tmp_path) is not None


def test_tied_weights_are_found_under_either_name(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    save_file({"1.weight": torch.zeros(5, 3)}, tmp_path / "model.safetensors")
    assert mismatch(fingerprint(model), tmp_path) is not None


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_it_is_quiet_about_what_it_cannot_read_or_match(tmp_path):
    other = normed(seed=1)
    for is_zip in (True, False):
        code = RunsCode(tmp_path / "ran")
        torch.save(code, tmp_path / f"{is_zip}.pt", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "code.pkl").write_bytes(pickle.dumps(code, 2))
    torch.save({"adapter": {"0.weight": other[0].weight}}, tmp_path / "adapter.pt")
    torch.save({"half": normed(seed=1).bfloat16().state_dict()}, tmp_path / "half.pt")
    torch.save({"wider": network(nn.Linear(8, 8)).state_dict()}, tmp_path / "wider.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "half.pt").read_bytes()[:500])
    (tmp_path / "cut.safetensors").write_bytes(b"abc")
    assert mismatch(fingerprint(normed()), tmp_path) is None
    assert mismatch(fingerprint(normed()), tmp_path / "absent") is None
    assert not (tmp_path / "ran").exists()


def test_a_fingerprint_does_not_keep_the_model():
    model = normed()
    weight = weakref.ref(model[0].weight)
    scored = fingerprint(model)
    del model
    gc.collect()
    assert scored is not None and weight() is None
    assert fingerprint(nn.Identity()) is None
    assert fingerprint(nn.LazyLinear(2)) is None


def test_wrapped_models_are_checked_and_sharded_ones_are_not(ranks, tmp_path):
    torch.save(normed(seed=1).state_dict(), tmp_path / "model.pt")

    def job(rank):
        wrapped = [torch.compile(DistributedDataParallel(normed(seed))) for seed in (0, 1)]
        quiet = [mismatch(fingerprint(model), tmp_path) is None for model in wrapped]
        return quiet, fingerprint(fully_shard(normed()))

    assert ranks.agreed(2, job) == ([False, True], None)
