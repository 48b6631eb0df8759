"""The page in a real browser, and the tables, with names that look like markup."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from pyarrow.fs import LocalFileSystem
from ray.air._internal.json import SafeFallbackEncoder

from ray_syncval._api.compare import Comparison
from ray_syncval._results.intervals import sums_of
from ray_syncval._results.page import draw
from ray_syncval._results.page_data import page_of
from ray_syncval._results.row_files import RowWriter, StoredScore
from ray_syncval._results.selection import Goal
from ray_syncval._results.standings import Line, standings_of_sweep
from ray_syncval._results.sweep import Results, TrialResults, ranked_trials
from ray_syncval._results.tables import plain, varying_keys

METRIC, VALUE, GROUP = "<b>$\\loss$", "<img src=x>", "</svg><i>é"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], set()
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.add(data)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """500 trials, of which one diverged and one never reported."""
    fs, root, random = LocalFileSystem(), tmp_path_factory.mktemp("page"), np.random.default_rng(0)
    stored = [TrialResults(str(root / "failed"), fs, [], id="failed")]
    for number in range(499):
        lr = 10 ** random.uniform(-5, 0)
        level = 1e9 if number == 7 else (np.log10(lr) + 3) ** 2 / 4
        rows = [random.random(60) + level + 1 / epoch for epoch in (1, 2)]
        reports = [[StoredScore(None, METRIC, each.mean(), sums_of(each))] for each in rows]
        RowWriter(fs, str(root / str(number))).write(reports)
        history = {
            METRIC: [each.mean() for each in rows],
            "training_iteration": [1, 2],
            "config/lr": lr,
            "config/kind": [VALUE, 3, "\x1b[2J"][number % 3],
            "by/min": 0.5,
            f"by/groups/{GROUP}": 0.5,
            f"by/rows/{GROUP}": 60,
        }
        path, name = str(root / str(number)), f"t{number}"
        stored.append(TrialResults(path, fs, [], pd.DataFrame(history), name))
    goal = Goal(METRIC, "min")
    trials = ranked_trials(Results(stored), goal)
    return page_of("<u>sweep", standings_of_sweep(trials, goal, 0.95), trials)


def test_a_browser_shows_every_trial_and_names_stay_text(page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    (file := tmp_path / "page.html").write_text(draw(page), encoding="utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *(f"--{flag}" for flag in flags), file.as_uri()]
    shown = Parsed(subprocess.check_output(command, encoding="utf-8", timeout=120))
    assert (shown.tags.count("tr"), shown.tags.count("svg")) == (501 + 3, 5)
    assert not {"b", "i", "u", "img", "script", "link"} & set(shown.tags)
    assert {METRIC, VALUE, f"{GROUP} (60 rows)", f"gap to the winner in {METRIC}"} <= shown.texts
    assert file.stat().st_size < 2 * 2**20


def test_a_config_reads_the_same_from_a_saved_report_and_from_tunes_log():
    config = {
        "class": HTMLParser,
        "function": shutil.which,
        "object": object(),
        "layers": [(8, HTMLParser), {"p": np.float32(0.5)}],
        "array": np.arange(3),
        "flag": np.True_,
    }
    logged = json.loads(json.dumps({**config, "object": object()}, cls=SafeFallbackEncoder))
    assert varying_keys([Line("a", 0, config=config), Line("b", 0, config=logged)]) == []
    assert plain(logged["layers"]) == "[[8, HTMLParser], {p: 0.5}]"


def test_the_tables_keep_names_as_text(page):
    result = Comparison(page.standings)
    notebook = Parsed(result._repr_html_())
    assert set(notebook.tags) == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {METRIC, VALUE} <= notebook.texts
    assert "\x1b" not in str(result) and "and 480 more" in str(result)
    *_, diverged, failed = result.table.to_pylist()
    assert (diverged["name"], diverged["tied"], diverged["config"]["kind"]) == ("t7", False, "3")
    assert (failed["name"], failed["score"], failed["tied"]) == ("failed", None, False)
