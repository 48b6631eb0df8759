"""Which saved report is best, and by which goal: on real directories, with no cluster."""

import math
import shutil

import pandas as pd
import pytest
from pyarrow.fs import LocalFileSystem

from ray_syncval import SyncValError
from ray_syncval._results.record import Record
from ray_syncval._results.selection import Goal
from ray_syncval._results.sweep import Results, SavedReport, TrialResults, best_report, goal_of

MIN, MAX = Goal("score", "min"), Goal("score", "max")


@pytest.fixture
def trial(tmp_path):
    def make(name, scores, unsaved=(), began=0):
        fs = LocalFileSystem()
        rows = [
            {"score": score, "timestamp": began, "training_iteration": step + 1}
            for step, score in enumerate(scores)
        ]
        saved = []
        for step in sorted(set(range(len(rows))) - set(unsaved), reverse=True):
            (path := tmp_path / name / str(step)).mkdir(parents=True)
            saved.append(SavedReport(str(path), fs, rows[step]))
        return TrialResults(str(tmp_path / name), fs, saved, pd.DataFrame(rows))

    return make


def winner(trials, goal):
    best = best_report(Results(trials), goal)
    assert best.report in best.trial.saved and best.score == best.report.metrics["score"]
    return "/".join(best.report.path.split("/")[-2:])


def test_any_report_can_win(trial, warnings_given):
    trials = [trial("a", [0.5, 0.9, 0.1]), trial("b", [0.6, 0.7, 0.8])]
    assert (winner(trials, MAX), winner(trials, MIN)) == ("a/1", "a/2")
    assert warnings_given("") == []


def test_what_is_not_finite_never_wins(trial, warnings_given):
    trials = [trial("a", [math.nan, math.inf, 0.4, -math.inf, 0.9]), trial("b", [math.nan, None])]
    assert (winner(trials, MIN), winner(trials, MAX)) == ("a/2", "a/4")
    assert warnings_given("") == []


@pytest.mark.parametrize("goal", [MIN, MAX])
def test_a_tie_goes_to_the_earlier_report(trial, goal):
    assert winner([trial("late", [1], began=5), trial("early", [1, 1], began=4)], goal) == "early/0"


def test_a_better_score_without_a_checkpoint_gets_a_warning(trial, tmp_path, warnings_given):
    trials = [trial("a", [1, 2, 3], unsaved=[2])]
    assert winner(trials, MAX) == "a/1"
    shutil.rmtree(tmp_path / "a" / "1")
    assert winner(trials, MAX) == "a/0"
    first, second = warnings_given("The best score, 3, has no checkpoint")
    assert "saved score is 2." in first and "saved score is 1." in second


@pytest.mark.parametrize(
    ("scores", "metric", "message"),
    [
        ([1], "score", "No score has one"),
        ([math.nan], "score", "No report has a finite number for 'score'"),
        ([1], "loss", r"No report has 'loss'. The names reported are \['score'\]"),
        ([], "score", "No trial has reported anything"),
    ],
)
def test_no_winner_is_an_error_that_says_why(trial, scores, metric, message):
    found = Results([trial("a", scores, unsaved=[0])], {"timestamp", "training_iteration"})
    with pytest.raises(SyncValError, match=message):
        best_report(found, Goal(metric, "min"))


def test_the_goal_is_the_given_one_then_the_tuned_one_then_the_recorded_one(trial):
    trials, records = [trial("a", [1])], [Record(Goal("loss", "min"), "a", "a/0", {})]
    tuned = Results(trials, (), "score", "max", records)
    assert goal_of(tuned, None, None) == MAX
    assert goal_of(tuned, None, "min") == MIN
    assert goal_of(tuned, "loss", None) == Goal("loss", "min")
    assert goal_of(Results(trials, records=records), None, None) == Goal("loss", "min")


def test_a_goal_is_never_guessed(trial):
    trials = [trial("a", [1])]
    two = [Record(goal, "a", "a/0", {}) for goal in (MAX, Goal("loss", "min"))]
    for found in (Results(trials), Results(trials, records=two)):
        with pytest.raises(SyncValError, match="Say what is best"):
            goal_of(found, None, None)
    with pytest.raises(SyncValError, match="pass mode="):
        goal_of(Results(trials, (), "loss", "min"), "score", None)
