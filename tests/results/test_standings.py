"""Which stored rows belong to which report of a trial."""

import numpy as np
import pandas as pd
import pytest
from pyarrow.fs import LocalFileSystem

from ray_syncval._results.intervals import sums_of
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import Goal
from ray_syncval._results.standings import standings_of_sweep, sums_of_trials
from ray_syncval._results.sweep import Results, SavedReport, TrialResults, ranked_trials

FS, GOAL = LocalFileSystem(), Goal("loss", "min")
ROWS = np.eye(4)  # Report n is wrong on row n alone, so all score the same.


def trial(root, stored_names):
    """Of three equal reports only the last has a checkpoint, and so is the best."""
    reports = [
        [StoredScore(name, "loss", 0.25, sums_of(rows))]
        for name, rows in zip(stored_names, ROWS, strict=False)
    ]
    RowWriter(FS, str(root)).write(reports)
    (root / "c").mkdir()
    history = pd.DataFrame({"loss": 0.25, "checkpoint_dir_name": ["a", None, "c"]})
    saved = [SavedReport(str(root / "c"), FS, {"loss": 0.25})]
    return ranked_trials(Results([TrialResults(str(root), FS, saved, history)]), GOAL)


@pytest.mark.parametrize("names", [["a", None, "c"], ["a", None, None], [None, None, None]])
def test_equal_scores_are_told_apart_by_their_checkpoint_or_else_by_their_order(tmp_path, names):
    (found,) = sums_of_trials(trial(tmp_path, names))
    assert list(found.best.totals[:4]) == [0, 0, 1, 0] and len(found.others) == 2


def test_a_best_report_without_rows_never_gets_those_of_an_equal_one(tmp_path):
    assert (
        "cannot be traced" in standings_of_sweep(trial(tmp_path, ["a", None]), GOAL, 0.95).why_not
    )


def test_other_reports_without_rows_are_counted_in_a_warning(tmp_path):
    found = standings_of_sweep(trial(tmp_path, ["a", "c"]), GOAL, 0.95)
    assert found.candidates == 2 and "left out of the candidates (1 of 3)" in found.notes[0]
