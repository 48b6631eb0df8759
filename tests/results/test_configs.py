"""Configs over folds and seeds, and intervals for scores that are no mean, on stored sweeps."""

import json

import numpy as np
import pandas as pd
import pytest
from pyarrow.fs import LocalFileSystem

from ray_syncval import SetupError, compare
from ray_syncval.__main__ import main
from ray_syncval._api.compare import Comparison
from ray_syncval._results.configs import closing_remark, rank_sweep
from ray_syncval._results.intervals import sums_of
from ray_syncval._results.log_files import LogFiles, Point
from ray_syncval._results.page import draw
from ray_syncval._results.page_data import page_of
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import Goal, flatten
from ray_syncval._results.sweep import Results, TrialResults, ranked_trials

GOAL = Goal("loss", "min")
HARDNESS = [0.0, 0.5, 3.0]


def stored(root, trials):
    """From pairs of a config and its losses by row, a score alone, or None for a failed trial."""
    fs, found = LocalFileSystem(), []
    for number, (config, losses) in enumerate(trials):
        path, history = str(root / str(number)), None
        if losses is not None:
            score = float(np.mean(losses))
            row = {"loss": score, "training_iteration": 1, **flatten(config, "config/")}
            history = pd.DataFrame([row])
            if np.ndim(losses):
                RowWriter(fs, path).write([[StoredScore(None, "loss", score, sums_of(losses))]])
        found.append(TrialResults(path, fs, [], history, f"t{number}", config))
    return ranked_trials(Results(found), GOAL)


def compared(root, trials, over=None):
    return Comparison(rank_sweep(stored(root, trials), GOAL, 0.95, over))


def folds(levels=(0.0, 0.001, 1.0), key="fold"):
    """Each fold has its own rows, which are hard or easy for all configs alike."""
    random = np.random.default_rng(0)
    rows = [random.normal(hardness, 1, 200 + fold) for fold, hardness in enumerate(HARDNESS)]
    return [
        ({"level": level, key: fold}, own + level + random.normal(0, 0.2, len(own)))
        for level in levels
        for fold, own in enumerate(rows)
    ]


@pytest.mark.parametrize("key", ["fold", "seed", "__trial_index__"])
def test_configs_are_ranked_by_their_means_unasked(tmp_path, key):
    trials = folds(key=key)
    result = compared(tmp_path, trials)
    means = {
        level: np.mean([rows.mean() for config, rows in trials if config["level"] == level])
        for level in (0.0, 0.001, 1.0)
    }
    lines = result.table.to_pylist()
    assert {line["config"]["level"]: line["score"] for line in lines} == pytest.approx(means)
    assert result.config == {"level": min(means, key=means.get)}
    assert [(line["repeats"], line["tied"]) for line in lines] == [(3, True), (3, True), (3, False)]
    # The folds differ by 3 and their rows by 1, and neither is an error of a gap.
    assert lines[1]["gap_high"] < 0.15
    assert f"ranked by their mean over {key}" in str(result)


@pytest.mark.parametrize(
    ("key", "over", "lines"),
    [("split", None, 9), ("split", ["split"], 3), ("fold", None, 3), ("fold", [], 9)],
)
def test_the_function_and_the_command_take_over(tmp_path, monkeypatch, capsys, key, over, lines):
    found = Results([each.stored for each in stored(tmp_path, folds(key=key))])
    monkeypatch.setattr("ray_syncval._ray.driver.results.read_results", lambda *_: found)
    assert len(compare(str(tmp_path), "loss", "min", over=over).table) == lines
    options = [
        "--metric=loss",
        "--mode=min",
        "--json",
        *([] if over is None else ["--over", *over]),
    ]
    assert main(["compare", str(tmp_path), *options]) == 0
    assert len(json.loads(capsys.readouterr().out)["table"]) == lines


def test_the_closing_remark_is_about_configs_where_they_repeat(tmp_path):
    trials = folds(levels=(0.0, 1.0, 2.0), key="seed")
    found = Results([each.stored for each in stored(tmp_path, trials)])
    mean = np.mean([rows.mean() for _, rows in trials[:3]])
    assert closing_remark(found, GOAL).startswith(
        f"That is one repeat. The winner is level=0, by its mean over seed, {mean:.6g}. "
        "No other config is tied with it; expect"
    )


def test_an_empty_over_ranks_trials_and_any_key_can_be_named(tmp_path):
    assert len(compared(tmp_path / "a", folds(), ()).table) == 9
    trials = [({"train_loop_config": config}, rows) for config, rows in folds(key="split")]
    assert len(compared(tmp_path / "b", trials).table) == 9
    result = compared(tmp_path / "c", trials, "split")
    assert len(result.table) == 3 and list(result.config["train_loop_config"]) == ["level"]
    with pytest.raises(SetupError, match="names 'splits', but the configs' keys are"):
        compared(tmp_path / "d", trials, ["splits"])


def test_a_nested_key_can_be_named_by_its_last_part(tmp_path):
    trials = [({"data": config}, rows) for config, rows in folds(levels=(0.0, 1.0))]
    assert compared(tmp_path, trials, "fold").config == {"data": {"level": 0.0}}


@pytest.mark.parametrize("key", ["fold", "cv_fold", "kfold", "valFold", "scaffold", "folder"])
def test_only_the_word_fold_makes_a_key_s_values_pair_up(tmp_path, key):
    """No two configs share a value: folds are then missing, and anything else pairs in turn."""
    trials = [({"lr": n % 2, key: n}, n % 2 + n / 100) for n in range(6)]
    result = compared(tmp_path, trials, key)
    if key in ("scaffold", "folder"):
        assert result.table["score"].to_pylist() == pytest.approx([0.02, 1.03])
        assert len(result.tied) == 1 and "but not that of rows" in str(result)
    else:
        assert result.reason.startswith("No config has a score for every repeat")


def test_a_random_search_that_draws_anew_for_each_fold_is_not_won_by_a_fold(tmp_path):
    levels = np.array([[0.3, 0.4, 0.5], [0.2, 0.41, 0.6], [0.0, 0.42, 0.7]]).tolist()
    trials = [({"lr": x, "fold": n}, x + HARDNESS[n]) for n in range(3) for x in levels[n]]
    result = compared(tmp_path, trials)
    assert result.config == {"lr": 0.0} and "constant_grid_search" in result.reason


def test_a_rival_s_diverged_seed_does_not_spoil_what_to_expect(tmp_path):
    scores = {0.1: [0.50, 0.52, 0.54], 0.2: [0.60, 0.61, 0.62], 0.3: [0.55, 1e6, 0.56]}
    trials = [({"lr": lr, "seed": n}, scores[lr][n]) for lr in scores for n in range(3)]
    assert 0.52 <= compared(tmp_path, trials).expected < 0.56


def test_a_seed_that_is_only_sampled_makes_no_repeats(tmp_path):
    trials = [({"lr": number / 7, "seed": number % 2}, 1.0 + number) for number in range(6)]
    result = compared(tmp_path, trials)
    assert len(result.table) == 6 and result.config == {"lr": 0, "seed": 0}


def test_seeds_drawn_at_random_and_identical_trials_are_repeats(tmp_path):
    trials = [({"lr": n % 2, "seed": 100 + n}, n % 2 + n / 100) for n in range(6)]
    assert compared(tmp_path / "a", trials).table["score"].to_pylist() == pytest.approx(
        [0.02, 1.03]
    )
    trials = [({"lr": config["lr"]}, score) for config, score in trials]
    result = compared(tmp_path / "b", trials)
    assert (result.table["repeats"].to_pylist(), len(result.tied)) == ([3, 3], 1)
    assert "but not that of rows" in str(result)


@pytest.mark.parametrize("seeded", [False, True])
def test_a_config_that_a_random_search_drew_less_often_can_win(tmp_path, seeded):
    sizes = [16, 32, 16, 32, 16]
    trials = [({"size": size, "seed": n * seeded}, n / 100 - size) for n, size in enumerate(sizes)]
    assert compared(tmp_path, trials).config["size"] == 32


def test_functions_that_print_alike_are_different_configs(tmp_path):
    kinds = [lambda x: x, lambda x: -x]
    trials = [({"f": f, "fold": k}, k + n) for n, f in enumerate(kinds) for k in range(2)]
    result = compared(tmp_path, trials)
    assert result.table["score"].to_pylist() == [0.5, 1.5] and result.config == {"f": kinds[0]}


@pytest.mark.parametrize("lost", ["failed", "never started"])
@pytest.mark.parametrize("level", [-0.2, 0.5])
def test_a_config_does_not_win_by_skipping_the_hard_fold(tmp_path, lost, level):
    trials = folds((0.0, 0.1, level))
    config, _ = trials.pop()
    result = compared(tmp_path, trials + [(config, None)] * (lost == "failed"))
    lines = result.table.to_pylist()
    assert [(line["config"]["level"], line["repeats"]) for line in lines] == [
        (0.0, 3),
        (0.1, 3),
        (level, 2),
    ]
    assert lines[2]["gap"] == pytest.approx(level, abs=0.05) and "2 of 3" in str(result)


def test_a_sweep_that_has_only_begun_its_second_fold_is_not_won_by_a_fold(tmp_path):
    trials = [({"size": size, "fold": 0}, 3.0 + size) for size in range(3)]
    result = compared(tmp_path, [*trials, ({"size": 0, "fold": 1}, 1.0)])
    assert result.config == {"size": 0} and result.table["repeats"].to_pylist() == [2, 1, 1]
    trials += [({"size": size, "fold": 1}, 2.0) for size in (0, 1)]
    result = compared(tmp_path, [*trials, ({"size": -9, "fold": 0}, -9.0)])
    assert "2 repeats at 95% confidence" in str(result) and "all others" not in str(result)


def test_a_config_whose_rivals_lack_a_repeat_is_no_clear_winner(tmp_path):
    assert "No other has every repeat" in str(compared(tmp_path, folds((1.0, 0.0))[:4]))


def test_with_no_whole_config_the_folds_that_each_has_are_allowed_for(tmp_path):
    trials = [each for number, each in enumerate(folds((0.0, 0.4, 0.8))) if number not in (0, 5, 7)]
    result = compared(tmp_path, trials, "fold")
    assert [line["level"] for line in result.table["config"].to_pylist()] == [0.0, 0.4, 0.8]
    assert result.reason.startswith("No config has a score for every repeat, so each score")


@pytest.mark.parametrize(
    ("trials", "over", "how"),
    [
        ([({"lr": 0}, 1.0), ({"lr": 1}, 2.0)], None, "val_metrics={'loss': <your metric>}"),
        ([({"lr": 0}, np.ones(1)), ({"lr": 1}, np.zeros(1))], None, "Score more"),
        ([({"fold": 0}, 1.0), ({"fold": 1}, 2.0)], "fold", "Run two or more configs"),
    ],
)
def test_a_leaderboard_without_intervals_says_how_to_get_them(tmp_path, trials, over, how):
    lines = str(compared(tmp_path, trials, over)).splitlines()
    assert lines[-1].startswith("No intervals.") and how in lines[-1]


def test_the_page_keeps_the_names_of_repeats_and_configs_as_text(tmp_path):
    given = [({"<b>": f"<i>{c['level']}", "fold": f"<u>{c['fold']}"}, rows) for c, rows in folds()]
    trials = stored(tmp_path, given)
    html = draw(page_of("sweep", rank_sweep(trials, GOAL, 0.95), trials))
    assert not any(tag in html for tag in ("<b>", "<i>", "<u>"))
    assert ">&lt;b&gt;=&lt;i&gt;0.001</text>" in html and ">fold=&lt;u&gt;2</td>" in html


def test_the_page_has_repeats_beneath_their_config_and_the_tied_values(tmp_path):
    trials = stored(tmp_path, folds())
    html = draw(page_of("sweep", rank_sweep(trials, GOAL, 0.95), trials))
    assert html.count('<tr class="repeat">') == 9 and html.count(">fold=2<") == 3
    assert ">0, 0.001</td>" in html and ">0, 0.001, 1</td>" in html


def test_the_winner_s_logged_curve_follows_its_lineage(tmp_path):
    """After its first report, the winner goes on from the donor's second."""
    fs, trials = LocalFileSystem(), []
    clocks = {"winner": [(0, 9), (21, 31)], "donor": [(0, 10), (10, 21), (21, 33)]}
    for name, losses in {"winner": [9, 1], "donor": [5, 4, 3]}.items():
        starts, ends = np.array(clocks[name], float).T
        times = 100 * np.arange(1, len(losses) + 1)
        history = {"time_this_iter_s": ends - starts, "time_total_s": ends, "timestamp": times}
        history |= {"loss": losses, "training_iteration": np.ceil(ends / 11)}
        trials.append(TrialResults(str(tmp_path / name), fs, [], pd.DataFrame(history), name, {}))
        files = LogFiles(fs, trials[-1].path)
        for step in range(2 * len(losses)):
            files.add(Point("train", step, losses[step // 2], 50 * (step + 1) + 0.5))
        files.write({})
    ranked = ranked_trials(Results(trials), GOAL)
    curves = page_of("pbt", rank_sweep(ranked, GOAL, 0.95), ranked).logged["train"]
    assert [each.stretches for each in curves] == [
        [list(enumerate(values))] for values in ([5, 5, 4, 4, 1, 1], [5, 5, 4, 4, 3, 3])
    ]
