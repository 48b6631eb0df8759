"""The statistics of `compare`, against simulations with a known truth and against SciPy."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_limits

from ray_syncval import compare
from ray_syncval._base.errors import SetupError, SyncValError


@pytest.fixture(autouse=True)
def _one_thread():
    with threadpool_limits(1):
        yield


def simulations(truth, draws=200):
    """Draws of 125 rows. Rows differ in difficulty by more than the candidates do."""
    for seed in range(draws):
        random = np.random.default_rng(seed)
        own = random.normal(0, 0.5, (len(truth), 125))
        scores = truth[:, None] + random.normal(0, 1, 125) + own
        yield scores, compare(dict(enumerate(scores)), mode="min")


@pytest.mark.slow
def test_the_truly_best_is_tied_in_a_close_race():
    found = [result for _, result in simulations(np.linspace(0, 0.1, 50))]
    assert np.mean([0 in each.tied for each in found]) >= 0.9
    assert np.mean([each.winner == 0 for each in found]) < 0.5


@pytest.mark.slow
def test_expected_removes_the_bias_of_picking_among_equals():
    raw, expected, covered = np.mean(
        [
            (
                scores.mean(1).min() - scores.mean(),
                result.expected - scores.mean(),
                0 in result.tied,
            )
            for scores, result in simulations(np.zeros(50))
        ],
        axis=0,
    )
    assert raw < -0.09
    assert abs(expected) <= abs(raw) / 5
    assert covered >= 0.95  # One test for each pair would give about 0.6.


@pytest.mark.slow
def test_a_clear_winner_stands_alone():
    for scores, result in simulations(np.array([0.0] + [0.5] * 49), draws=40):
        assert result.tied == [0]  # Unpaired intervals would overlap.
        assert result.expected == pytest.approx(scores[0].mean(), abs=1e-3)


@pytest.mark.parametrize(("rows", "mode"), [(500, "min"), (500, "max"), (4000, "min")])
def test_two_candidates_get_scipys_interval(rows, mode):
    random = np.random.default_rng(1)
    a = random.exponential(1, rows)
    # Sorted by class, and the classes favour different candidates.
    b = a + random.normal(0.05, 0.2, rows) + np.repeat([-0.5, 0.5], rows // 2)
    sign = 1 if mode == "min" else -1
    line = compare({"b": sign * b, "a": sign * a}, mode=mode).table.to_pylist()[1]
    low, high = stats.bootstrap(
        (b, a),
        lambda x, y, axis: (x - y).mean(axis),
        paired=True,
        n_resamples=3000,
        batch=500,
        method="percentile",
        rng=random,
    ).confidence_interval
    assert (line["name"], line["gap"]) == ("b", pytest.approx((b - a).mean()))
    assert [line["gap_low"], line["gap_high"]] == pytest.approx([low, high], abs=(high - low) / 12)


def test_identical_candidates_are_tied_and_cost_nothing():
    scores = np.random.default_rng(0).random(100)
    result = compare({"a": scores, "b": list(scores), "worse": scores + 0.01}, mode="min")
    assert (result.winner, result.tied, result.expected) == ("a", ["a", "b"], scores.mean())


def test_scores_that_are_not_finite_never_win_and_huge_ones_spoil_nothing(warnings_given):
    a, b = np.random.default_rng(0).random((2, 100))
    alone = compare({"a": a, "b": b}, mode="min")
    result = compare({"nan": [np.nan, *a[1:]], "inf": a - np.inf, "a": a, "b": b}, mode="min")
    assert (result.tied, result.expected) == (alone.tied, alone.expected)
    assert result.table["score"].to_pylist()[2:] == [None, None]
    assert warnings_given("infinite or missing: 'nan' and 1 more")
    for huge in (a * 1e30, a * 1e200, np.ma.array(a - 1, mask=a > 0.5)):
        assert compare({"a": a, "b": b, "huge": huge}, mode="min").tied == alone.tied
    assert "No other has a score" in str(compare({"a": a, "nan": a * np.nan}, mode="min"))
    with pytest.raises(SyncValError, match="none is best"):
        compare({"a": [np.nan, 1]}, mode="max")


def test_an_expected_score_that_rests_on_a_rivals_worst_row_is_doubted(warnings_given):
    a, b = np.random.default_rng(0).random((2, 100))
    compare({"a": a, "b": b}, mode="min")
    compare({"a": a >= 0, "b": b > 0.01}, mode="max")
    assert not warnings_given("gloomy")
    compare({"a": a, "b": [1e6, *a[1:] - 0.01]}, mode="min")
    assert warnings_given("gloomy")


def test_a_single_candidate_is_expected_to_score_what_it_did(warnings_given):
    result = compare({"only": [1, 2, 6]}, mode="max")
    assert (result.winner, result.tied, result.expected) == ("only", ["only"], 3)
    assert len(warnings_given("With only 3 rows")) == 1 and "With only" not in str(result)


@pytest.mark.parametrize(
    ("given", "reason"),
    [({"a": [1, 2], "b": [2, 3, 4]}, "different data"), ({"a": [1], "b": [2]}, "One row")],
)
def test_rows_that_cannot_be_paired_get_a_leaderboard_only(given, reason):
    result = compare(given, mode="min")
    assert (result.winner, result.tied, result.expected) == ("a", None, None)
    assert reason in result.reason and reason in str(result)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"a": [1, 2]}, {"mode": None}, "pass mode="),
        ({"a": [1, 2]}, {"confidence": 95}, "`confidence` must"),
        ({}, {}, "empty"),
        ({"a": 0.5}, {}, "one number for each row"),
        ({"a": ["x"]}, {}, "one number for each row"),
        ({"a": np.ones((4, 2))}, {}, r"shape is \(4, 2\)"),
    ],
)
def test_bad_input_is_refused(given, options, message):
    with pytest.raises(SetupError, match=message):
        compare(given, **{"mode": "min", **options})


def test_a_mapping_needs_no_ray_or_torch_and_gives_the_same_answer_in_any_process():
    given = {"a": [1, 0, 1, 1] * 20, "b": [1, 1, 0, 1] * 19 + [0] * 4}
    script = (
        "import sys; from ray_syncval import compare\n"
        f"print(compare({given}, mode='max'), {{'ray', 'torch', 'matplotlib'}} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output == f"{compare(given, mode='max')} set()\n"
