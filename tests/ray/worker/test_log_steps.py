"""Lining up logged values, and the files that they go to."""

import enum
import json
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem
from torchmetrics import MeanMetric

from ray_syncval import SetupError
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._ray.worker.log import Entry, Snapshot, StepLog, StepTable, loggable
from ray_syncval._results import log_files
from ray_syncval._results.log_files import LogFiles, Point
from tests.helpers import logged


def entries(*values):
    return [Entry("loss", value, None, 0.0) for value in values]


def pairs(points):
    return [(point.step, point.value) for point in points]


def test_a_step_waits_for_every_rank_and_is_corrected_if_one_was_later_still():
    table = StepTable(3, {}, {})
    table.add(0, entries(1, 2), now=10)
    table.add(1, entries(3), now=10)
    assert pairs(table.take(since=9)) == []
    table.add(2, entries(5), now=11)
    assert pairs(table.take(since=9)) == [(0, 3)]
    assert pairs(table.take(since=10)) == [(1, 2)]
    table.add(2, entries(6), now=40)
    assert pairs(table.take_all()) == [(1, 4)]
    table.add(1, entries(7), now=50)
    assert pairs(table.take_all()) == [(2, 7)]


def test_a_rule_that_does_not_fit_keeps_a_value_and_says_so():
    table = StepTable(2, {"loss": "sum"}, {"loss": 5})
    table.add(0, entries("a"), now=0)
    table.add(1, entries("b"), now=0)
    with logged() as warnings:
        assert pairs(table.take_all()) == [(5, "a")]
    assert "'loss'" in warnings[0]


def test_any_number_is_stored_as_one_and_other_objects_are_refused(tmp_path):
    class Foreign:  # As a tensor of TensorFlow or JAX is.
        def __array__(self, dtype=None, copy=None):
            return np.array(0.5)

    phase = enum.Enum("Phase", {"WARM": "warm"}, type=str).WARM  # Not for plain pickle.
    values = [Foreign(), np.float32(2), np.True_, phase, (1, torch.ones(())), 1e300, -math.inf]
    table, files = StepTable(2, {}, {}), LogFiles(LocalFileSystem(), str(tmp_path))
    for rank, last in enumerate((math.nan, 1.0)):
        taken = Snapshot({n: loggable("loss", each) for n, each in enumerate([*values, last])})
        table.add(rank, entries(*map(taken.read, taken.keys)), now=0)
    for point in table.take_all():
        files.add(point)
    files.write({})
    *found, last = pd.read_json(tmp_path / "log-000000.jsonl", lines=True)["value"]
    assert found == [0.5, 2, True, "warm", [1, 1], pytest.approx(1e300), -math.inf]
    assert pd.isna(last)
    for bad in (MeanMetric(), [{(1, 2): 3}], np.array([object()]), lambda: 1):
        with pytest.raises(SetupError, match="'loss' holds a"):
            loggable("loss", bad)


def test_values_that_wait_for_a_rank_are_not_held_as_objects():
    table = StepTable(2, {}, {})
    tracemalloc.start()
    try:
        for _ in range(100):
            table.add(0, entries(*range(200)), now=0)
        assert tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()
    assert sum(1 for _ in table.take_all()) == 20_000


def test_a_store_that_cannot_append_gets_whole_parts_of_bounded_size(monkeypatch, tmp_path):
    monkeypatch.setattr(log_files, "_PART_BYTES", 500)
    store, root = MemoryFileSystem(), f"/{tmp_path.name}/a trial"
    for start in (0, 20):
        files = LogFiles(PyFileSystem(FSSpecHandler(store)), root)
        assert files.next_steps() == ({"précision": start} if start else {})
        for step in range(start, start + 20):
            files.add(Point("précision", step, step / 2, 0.0))
            files.write({"précision": step + 1})
    parts = [store.cat(path) for path in sorted(store.glob(f"{root}/log-*.jsonl"))]
    lines = [json.loads(line) for part in parts for line in part.splitlines()]
    assert [(line["step"], line["value"]) for line in lines] == [(n, n / 2) for n in range(40)]
    assert max(map(len, parts)) < 600


@pytest.mark.parametrize(
    "bad",
    [
        {"bad": 10**400},
        {"bad": [1, -(10**400)]},
        {"bad\ud800": 1},
        {"bad": Fraction(10**400, 3)},
        {"bad": torch.ones(2, device="meta")},
        {"bad": torch.eye(2).to_sparse()},
        {"bad": torch.tensor(1j)},
        {"bad": "\ud800"},
        {"bad": np.longdouble("1e4000")},
        {"bad": np.ones(2, np.longdouble)},
    ],
    ids=range(10),
)
@pytest.mark.parametrize("rules", [{}, {"bad": "sum"}])
def test_a_bad_value_costs_at_most_its_own_call_and_says_so(tmp_path, bad, rules):
    log = StepLog(0, 1, rules, lambda: LogFiles(LocalFileSystem(), str(tmp_path)), RunLayout())
    with logged() as said:
        for step in range(3):
            log.log({"a": step})
            try:
                log.log(bad)
            except SetupError as error:
                said.append(str(error))
            log.log({"z": -step})
            log.before_report()
            log.after_report(any_sent=True)
        log.close(5, failed=False)
    stored = {}
    for line in map(json.loads, (tmp_path / "log-000000.jsonl").read_text().splitlines()):
        stored.setdefault(line["key"], []).append(line["value"])
    assert (stored["a"], stored["z"]) == ([0, 1, 2], [0, -1, -2])
    assert len(stored.get("bad", ())) == 3 or "'bad" in said[0]
