"""`compare` and the command, on one real sweep that nobody prepared for them."""

import io
import json
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest
import ray.train
import torch
from moto.server import ThreadedMotoServer
from pyarrow.fs import FileSystem, copy_files
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import (
    ByGroup,
    Mean,
    SyncValCallback,
    SyncValTrainer,
    best_result,
    compare,
    save_checkpoint,
    validate,
)
from ray_syncval.__main__ import main
from tests.support.scripted import ONE_AT_A_TIME

pytestmark = pytest.mark.slow
LEVELS = [0.0, 0.01, 1.0]
EPOCHS = 3


def losses(level, epoch):
    return np.random.default_rng([int(100 * level), epoch]).random(101) + level


def loop(config):
    value = Mean(lambda output, target: output)
    metrics = {"loss": value, "parity": ByGroup(value, lambda output, target: target % 2)}
    for epoch in range(EPOCHS):
        data = TensorDataset(torch.tensor(losses(config["level"], epoch)), torch.arange(101))
        loader = DataLoader(data, 7 + epoch)
        scores = validate(nn.Identity(), loader, metrics)
        unkept = validate(nn.Identity(), loader, {"unkept": Mean(torch.add)}, keep_rows=False)
        report = {**scores, **unkept, "doubled": 2 * scores["loss"]}
        ray.train.report(
            report, None if epoch == 1 and config["level"] else save_checkpoint(e=epoch)
        )


@pytest.fixture(scope="module")
def printed():
    return io.StringIO()


@pytest.fixture(scope="module")
def results(sweep, printed):
    trainer = SyncValTrainer(loop, scaling_config=ONE_AT_A_TIME)
    space = {"level": tune.grid_search(LEVELS)}
    with redirect_stdout(printed):
        return sweep(trainer, space, [SyncValCallback("loss", "min")], reuse_actors=True)[0]


def test_the_callbacks_last_line_has_the_ties_and_the_expected_score(results, printed):
    expected = compare(results).expected
    assert f"2 of 3 trials are tied for best; expect {expected:.4g} on" in printed.getvalue()


def test_a_sweep_gives_what_its_rows_give(results):
    result = compare(results)
    rows = {(level, epoch): losses(level, epoch) for level in LEVELS for epoch in range(EPOCHS)}
    ranked = sorted(rows, key=lambda key: rows[key].mean())
    bests = [next(key for key in ranked if key[0] == level) for level in LEVELS]
    bests.sort(key=ranked.index)
    lines = result.table.to_pylist()
    assert [(line["config"]["level"], line["iteration"] - 1) for line in lines] == bests
    assert [line["score"] for line in lines] == pytest.approx([rows[key].mean() for key in bests])
    assert result.tied == [line["name"] for line in lines[:2]]
    by_hand = compare(rows, mode="min")
    assert result.expected == pytest.approx(by_hand.expected)
    assert result.expected > lines[0]["score"]
    ends = {line["name"]: line["gap_high"] for line in by_hand.table.to_pylist()}
    assert [line["gap_high"] for line in lines] == pytest.approx([ends[str(b)] for b in bests])


@pytest.mark.parametrize("metric", ["doubled", "unkept", "parity/max"])
def test_other_numbers_get_a_leaderboard_and_a_way_out(results, metric):
    result = compare(results, metric, "min")
    assert (result.tied, result.expected, len(result.table)) == (None, None, 3)
    assert "These metrics can be compared: 'loss'." in result.reason


def test_the_command_reads_a_moved_sweep_without_its_checkpoints(results, tmp_path, capsys):
    moved = tmp_path / "déplacé ici"
    shutil.copytree(results.experiment_path, moved, ignore=shutil.ignore_patterns("checkpoint_*"))
    assert main(["compare", f"{moved}/", "--json"]) == 0
    found, result = json.loads(capsys.readouterr().out), compare(results)
    assert (found["tied"], found["expected"]) == (result.tied, result.expected)
    assert [line["checkpoint"] for line in found["table"]] == [None] * 3


def test_the_command_reads_s3(results, capsys):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        # With keys and a region in the URI, the client asks nobody else for them.
        uri = "s3://key:secret@bucket/sweep?scheme=http&region=us-east-1&allow_bucket_creation=true"
        uri += f"&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
        fs, path = FileSystem.from_uri(uri)
        fs.create_dir(path)
        copy_files(results.experiment_path, path, destination_filesystem=fs, use_threads=False)
        assert main(["compare", uri, "--json"]) == 0
    finally:
        server.stop()
    found = json.loads(capsys.readouterr().out)
    assert found["expected"] == compare(results).expected
    saved = [line["checkpoint"] for line in found["table"] if line["checkpoint"]]
    assert saved and all(each.startswith("s3://bucket/sweep/") for each in saved)


def test_the_command_prints_the_best_and_writes_the_page(results, tmp_path, capsys):
    path, best = results.experiment_path, best_result(results)
    assert main(["best", path, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["score"], found["config"]) == (best.metrics["loss"], best.config)
    assert main(["best", path]) == 0
    assert best.checkpoint.path in capsys.readouterr().out
    assert main(["compare", path]) == 0
    assert capsys.readouterr().out == f"{compare(results)}\n"
    assert main(["report", path, "-o", str(tmp_path / "new" / "page.html")]) == 0
    page = (tmp_path / "new" / "page.html").read_text()
    assert "2 of 3 are tied" in page and "0 (51 rows)" in page


@pytest.mark.parametrize("command", ["best", "compare", "report"])
def test_a_bad_path_gets_one_line(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "absent")]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and "absent" in err
