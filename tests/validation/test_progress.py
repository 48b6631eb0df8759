"""The progress bar, on a clock that each batch moves on by 4 seconds."""

import sys
from types import SimpleNamespace

import pytest
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import validate
from ray_syncval._validation import loop
from tests.helpers import ROWS, numbers


@pytest.fixture
def shown(monkeypatch, capsys):
    def run(data, terminal=False, **options):
        steps = []
        monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 4.0 * len(steps)))
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
        validate(nn.Identity(), data, ROWS, step=lambda _, b: steps.append(b) or b, **options)
        return capsys.readouterr().err

    return run


def test_a_short_pass_is_silent(shown):
    assert shown(DataLoader(numbers(2))) == ""


def test_it_can_be_turned_off(shown):
    assert shown(DataLoader(numbers(15)), progress=False) == ""


def test_a_log_gets_a_few_whole_lines(shown):
    text = shown(DataLoader(numbers(15)))
    assert text.isascii() and "\r" not in text and text.endswith("\n")
    assert [line.split("| ")[-1].split()[0] for line in text.splitlines()] == [
        "3/15",
        "11/15",
        "15/15",
    ]


def test_a_terminal_gets_one_line_that_is_redrawn(shown):
    text = shown(DataLoader(numbers(15)), terminal=True)
    assert text.count("\n") == 1 and text.count("\r") > 10 and "15/15" in text.split("\r")[-1]


def test_a_stream_shows_its_count(shown):
    assert "4batch [00:16" in shown(iter(DataLoader(numbers(4))))
