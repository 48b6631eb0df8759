"""Which report is best, and which rank uploads which file."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.fs import LocalFileSystem

from ray_syncval._results import checkpoint_files as files
from ray_syncval._results.selection import Goal


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats()), st.sampled_from(["min", "max"]))
def test_the_first_best_finite_score_wins(scores, mode):
    goal = Goal("val/loss", mode)
    best = goal.best((goal.score({"val": {"loss": s}}), index) for index, s in enumerate(scores))
    masked = np.where(np.isfinite(scores), scores, np.nan)
    if np.isnan(masked).all():
        assert best is None
    else:
        index = (np.nanargmin if mode == "min" else np.nanargmax)(masked)
        assert best == (scores[index], index)


@pytest.mark.parametrize("value", [None, "0.5", [0.5], math.nan, math.inf])
def test_only_a_finite_number_is_a_score(value):
    assert Goal("loss", "min").score({"loss": value}) is None


def test_each_file_has_one_uploader():
    listings = [None, ["model.pt", "a/", "a/1"], ["model.pt", "a/", "a/2"]]
    owned = [files.owned_by(rank, listings) for rank in range(3)]
    assert owned == [[], ["a/", "a/1", "model.pt"], ["a/2"]]


def test_only_our_own_directories_have_an_index():
    assert files.index_of(files.directory_name(12, "0a1b2c3d", "epoch/3")) == 12
    assert [files.index_of(name) for name in ("checkpoint_000012", "best")] == [None, None]


def test_a_checkpoint_written_in_place_is_not_emptied(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    fs = LocalFileSystem()
    files.upload(fs, str(tmp_path), files.contents(fs, str(tmp_path)), fs, str(tmp_path))
    assert (tmp_path / "model.pt").read_text() == "weights"
