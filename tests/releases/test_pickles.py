"""Every class that Tune may have pickled, in an error, a callback or a config, opens and works."""

import os
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import ray_syncval
from ray_syncval import SyncValError, reduce_metrics, validate

STORE = """
import pickle, sys, torch, ray_syncval as r
from ray_syncval._extras import MissingExtra  # Both releases have these two paths.
from ray_syncval._ray.uploads import CheckpointNotStored

errors = [getattr(r, name) for name in r.__all__ if name.endswith("Error")]
metrics = {
    "mean": r.Mean(torch.sub, weight=torch.add),
    "sum": r.Sum(torch.sub),
    "collect": r.Collect(torch.sub, compute=max),
}
if hasattr(r, "Whole"):
    metrics |= {"whole": r.Whole(torch.dist), "group": r.ByGroup(r.Sum(torch.sub), key=torch.gt)}
stored = {
    "errors": [kind("why") for kind in (*errors, MissingExtra, CheckpointNotStored)],
    "metrics": metrics,
    "rule": r.WeightedBy("rows"),
    "callback": r.SyncValCallback("loss", "min"),
}
sys.stdout.buffer.write(pickle.dumps(stored))
"""


def python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], timeout=200, **options)


@pytest.mark.slow
def test_an_earlier_releases_objects_work(release):
    env = {**os.environ, "PYTHONPATH": str(release)}
    stored = pickle.loads(python(STORE, cwd=release, env=env))
    assert all(isinstance(e, SyncValError) and str(e) == "why" for e in stored["errors"])
    assert type(stored["callback"]) is ray_syncval.SyncValCallback
    assert reduce_metrics({"a": 2.0, "rows": 3}, reduce={"a": stored["rule"]})["a"] == 2

    metrics = stored["metrics"]
    fresh = {
        "mean": ray_syncval.Mean(torch.sub, weight=torch.add),
        "sum": ray_syncval.Sum(torch.sub),
        "collect": ray_syncval.Collect(torch.sub, compute=max),
        "whole": ray_syncval.Whole(torch.dist),
        "group": ray_syncval.ByGroup(ray_syncval.Sum(torch.sub), key=torch.gt),
    }
    rows = DataLoader([(4.0, 1.0), (1.0, 5.0)], batch_size=2)
    scores = validate(torch.nn.Identity(), rows, metrics)
    assert scores == validate(torch.nn.Identity(), rows, {name: fresh[name] for name in metrics})
    assert (scores["sum"], scores["collect"], scores.get("whole", 5)) == (-1, 3, 5)

    # Stored again, they name nothing private.
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(stored))]
    assert "ray_syncval" in texts
    assert [text for text in texts if str(text).startswith("ray_syncval.")] == []


def test_a_pickle_opens_before_the_package_is_imported():
    code = "import pickle; print(pickle.loads(b'cray_syncval._errors\\nSyncValError\\n.'))"
    assert python(code, text=True).strip() == "<class 'ray_syncval.SyncValError'>"


def test_an_error_has_its_public_name_before_anybody_asks_for_it():
    code = "from ray_syncval._base.errors import RankError; print(RankError.__module__)"
    assert python(code, text=True).strip() == "ray_syncval"
