"""The callback's record on storage."""

import json
import math

import pytest
from fsspec.implementations.local import LocalFileSystem as Disk
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from ray_syncval import SyncValError
from ray_syncval._results.record import Record, Records
from ray_syncval._results.selection import Goal

GOAL = Goal("val/loss", "min")
# What version 1 wrote. Every later release must read it.
VERSION_1 = {
    "version": 1,
    "metric": "val/loss",
    "mode": "min",
    "trial": "trial",
    "checkpoint": "trial/checkpoint_000001_0a1b2c3d",
    "metrics": {"val/loss": 0.5, "config/optimizer/lr": 0.1},
    "metrics_pickle": "gAR9lIwDdmFslH2UjARsb3NzlEc/4AAAAAAAAHNzLg==",
}


@pytest.fixture
def records(tmp_path):
    return Records(LocalFileSystem(), str(tmp_path), "run")


def stored(tmp_path, fields):
    path = tmp_path / "syncval" / "run" / "min-val_2Floss" / "best-000000.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(fields))


def record(loss):
    metrics = {"val": {"loss": loss}, "other": math.inf, "config": {"kind": int, "shape": (1, 2)}}
    return Record(GOAL, "trial", f"trial/{loss}", metrics)


def test_a_kill_at_any_byte_leaves_the_earlier_record(records, tmp_path):
    records.write(record(2))
    (whole,) = tmp_path.rglob("*.json")
    newer = record(1).encode()
    for length in range(len(newer)):
        whole.with_name("best-000001.json").write_bytes(newer[:length])
        assert records.read(GOAL) == record(2)
    records.write(record(1))
    assert records.read_all() == [record(1)]
    assert [path.name for path in tmp_path.rglob("*.json")] == ["best-000002.json"]


def test_version_1_is_read(records, tmp_path):
    stored(tmp_path, VERSION_1)
    expected = Record(GOAL, "trial", VERSION_1["checkpoint"], {"val": {"loss": 0.5}})
    assert records.read(GOAL) == expected


def test_the_plain_values_stand_in_for_a_pickle_that_no_longer_loads(records, tmp_path):
    stored(tmp_path, {**VERSION_1, "metrics_pickle": "AAAA"})
    metrics = records.read(GOAL).metrics
    assert (metrics["val/loss"], metrics["config"]) == (0.5, {"optimizer": {"lr": 0.1}})


class Lagging(Disk):
    """Lists a directory as it did the first time."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.listings = {}

    def find(self, path, **options):
        return self.listings.setdefault(path, super().find(path, **options))


def lagging(tmp_path):
    return Records(PyFileSystem(FSSpecHandler(Lagging())), str(tmp_path), "run")


def test_a_listing_that_lags_is_read_past_or_given_up_on(records, tmp_path, warnings_given):
    records.write(record(9))
    reader = lagging(tmp_path)
    assert reader.read(GOAL) == record(9)
    records.write(record(8))
    assert reader.read(GOAL) == record(8)
    records.write(record(7))
    records.write(record(6))
    assert reader.read(GOAL) is None
    assert len(warnings_given("names a record that is gone")) == 1


def test_a_writer_whose_listing_lags_leaves_only_its_newest_record(records, tmp_path):
    records.write(record(9))
    writer = lagging(tmp_path)
    for loss in (8, 7, 6, 5):
        writer.write(record(loss))
    assert Records(LocalFileSystem(), str(tmp_path), "run").read(GOAL) == record(5)
    assert [path.name for path in tmp_path.rglob("*.json")] == ["best-000004.json"]


def test_a_later_version_is_refused(records, tmp_path):
    stored(tmp_path, {"version": 2})
    with pytest.raises(SyncValError, match="format version 2"):
        records.read(GOAL)
