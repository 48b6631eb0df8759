"""From a pass on real ranks to stored rows and standings, without a cluster."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pyarrow.fs import LocalFileSystem
from ray.train import Checkpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import Mean, Sum
from ray_syncval._base import storage
from ray_syncval._base.warn import Caveat
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.scores import Scored
from ray_syncval._results.caveats import summarize
from ray_syncval._results.configs import closing_remark
from ray_syncval._results.row_files import RowWriter, StoredScore, read_rows
from ray_syncval._results.selection import Goal
from ray_syncval._results.standings import (
    standings_of_rows,
    standings_of_sweep,
)
from ray_syncval._results.sweep import Results, SavedReport, TrialResults, ranked_trials
from ray_syncval._validation.run import PassOptions, run_validation

FS = LocalFileSystem()
GOAL = Goal("loss", "min")
VALUE = Mean(lambda output, target: output)


def values(seed, rows=101):
    return np.random.default_rng(seed).random(rows)


def loader(scores, batch=7, labels=0):
    targets = torch.arange(len(scores)) + labels
    return DataLoader(TensorDataset(torch.tensor(scores), targets), batch)


def score(kept, data, metrics=None):
    context, metrics = current_context(), metrics or {"loss": VALUE}
    exchange, options = context.exchange("validate"), PassOptions()
    model = nn.Identity()
    observers = kept.observers(model)
    return run_validation(exchange, context.sources, model, data, metrics, options, observers)


def trial(directory, loaders, metrics=None, change=dict):
    kept, history = Scored(FS, str(directory), ["loss"]), []
    for data in loaders:
        history.append(change(score(kept, data, metrics)))
        kept.report(history[-1], history[-1], None)
    kept.close()
    return TrialResults(str(directory), FS, [], pd.DataFrame(history))


def standings(*trials):
    return standings_of_sweep(ranked_trials(Results(list(trials)), GOAL), GOAL, 0.95)


def on_a_rank(directory, rows, rank):
    trial(directory, [loader(values(0, rows), 64)])


@pytest.mark.parametrize("rows", [101, 3001])
def test_the_sums_depend_on_neither_batch_size_nor_world_size(ranks, tmp_path, rows):
    ranks.run(3, partial(on_a_rank, tmp_path / "three", rows))
    trial(tmp_path / "one", [loader(values(0, rows), 50)])
    (one,), (three,) = (read_rows(FS, str(tmp_path / n), "loss").scores for n in ("one", "three"))
    assert three.sums.totals == pytest.approx(one.sums.totals, rel=1e-12)
    assert three.sums.totals.sum() == pytest.approx(values(0, rows).sum())
    assert (three.sums.rows, three.sums.weights.sum()) == (rows, rows)
    assert (three.sums.data, three.sums.targets) == (one.sums.data, one.sums.targets)
    if rows == 101:
        assert list(three.sums.totals[:rows]) == list(values(0))


def several_passes(directory, rank):
    kept = Scored(FS, str(directory), ["b/loss"])
    score(kept, loader(values(0, 2)))  # Never reported, and one rank has no batch.
    scores = score(kept, {"a": loader(values(1)), "b": loader(values(2, 5))})
    kept.report(scores, scores, None)
    kept.report({}, {}, None)
    kept.close()


def test_a_report_takes_each_score_from_its_own_pass(ranks, tmp_path):
    ranks.run(2, partial(several_passes, tmp_path))
    for metric, rows in {"a/loss": values(1), "b/loss": values(2, 5)}.items():
        (stored,) = read_rows(FS, str(tmp_path), metric).scores
        assert list(stored.sums.totals[: len(rows)]) == list(rows)


def test_every_report_is_a_candidate_and_a_long_trial_leaves_few_files(tmp_path):
    found = standings(trial(tmp_path, [loader(values(seed), 101) for seed in range(40)]))
    by_hand = standings_of_rows({seed: values(seed) for seed in range(40)}, GOAL, 0.95)
    assert (found.candidates, found.expected) == (40, pytest.approx(by_hand.expected))
    assert found.expected > found.lines[0].score + 0.02
    assert len(list(tmp_path.glob("syncval/*"))) <= 2


@pytest.mark.parametrize("tuned", ["loss", "renamed"])
def test_the_tuned_metric_is_kept_wherever_it_stands(tmp_path, tuned):
    metrics = {f"m{n}": Mean(lambda output, target, n=n: output + n + 1) for n in range(12)}
    rename = lambda scores: {k.replace(tuned, "loss"): v for k, v in scores.items()}  # noqa: E731
    assert standings(trial(tmp_path, [loader(values(0))], {**metrics, tuned: VALUE}, rename)).tied
    assert len(read_rows(FS, str(tmp_path), "loss").metrics) == (5 if tuned == "loss" else 13)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"loaders": [loader(values(1, 100))]}, "the number of rows"),
        ({"loaders": [loader(values(1), labels=1)]}, "the rows' targets"),
        ({"loaders": [iter(loader(values(1)))]}, "no dataset indices"),
        (
            {"loaders": [DataLoader({"a": (1.0, 0), "b": (2.0, 0)}, sampler=["a", "b"])]},
            "indices are not integers",
        ),
        ({"change": lambda scores: {"loss": round(scores["loss"], 3)}}, "the loop changed it"),
        ({"metrics": {"loss": Sum(lambda o, t: o)}}, "not a mean over rows"),
    ],
)
def test_what_cannot_be_matched_is_never_paired(tmp_path, other, reason):
    trials = [
        trial(tmp_path / "a", [loader(values(0))]),
        trial(tmp_path / "b", **{"loaders": [loader(values(1))], **other}),
    ]
    found = standings(*trials)
    assert (found.tied, found.expected) == (None, None)
    assert [line.interval for line in found.lines] == [None, None]
    fix = "resample=True" if reason == "not a mean over rows" else "evaluate("
    assert reason in found.why_not and fix in found.why_not
    assert closing_remark(Results(trials), GOAL) == ""


@pytest.mark.parametrize("batches", [(4, 16, 64), (24, 50, 1)])
def test_one_number_for_a_batch_gets_intervals_at_any_mix_of_batch_sizes(tmp_path, batches):
    metrics = {"loss": Mean(lambda o, t: o.mean(), weight=lambda o, t: len(t))}
    rows = [values(0, 1500) + (values(n, 1500) + n) / 1000 + (n == 3) / 10 for n in (1, 2, 3)]
    loaders = map(loader, rows, batches)
    found = standings(
        *(trial(tmp_path / str(n), [each], metrics) for n, each in enumerate(loaders))
    )
    by_row = standings_of_rows(dict(enumerate(rows)), GOAL, 0.95)
    for line, exact in zip(found.lines[1:], by_row.lines[1:], strict=True):
        assert line.interval[0] < exact.gap < line.interval[1]
    assert not found.lines[2].tied
    # Where the batches nest, the same rows are paired, and their own noise of 0.0075 cancels.
    assert (np.ptp(found.lines[1].interval) < 1e-4) == (batches == (4, 16, 64))


def test_padded_targets_are_told_apart_by_their_tokens(tmp_path):
    def padded(rows):
        return [nn.utils.rnn.pad_sequence(part, True) for part in zip(*rows, strict=True)]

    def on(name, split, batch):
        lengths = np.random.default_rng(split).integers(1, 30, 40)
        rows = [(torch.rand(length), torch.ones(length)) for length in lengths]
        metrics = {"loss": Mean(lambda output, target: output, weight=lambda o, target: target)}
        return trial(tmp_path / name, [DataLoader(rows, batch, collate_fn=padded)], metrics)

    assert standings(on("a", 0, 3), on("b", 0, 40)).tied
    assert "the rows' weights" in standings(on("c", 0, 3), on("d", 1, 3)).why_not


def test_reports_that_ray_does_not_list_still_count_unless_they_would_have_won(tmp_path):
    stored = trial(tmp_path, [loader(values(seed), 101) for seed in range(6)])
    _, *rest = stored.history.sort_values("loss").index
    stored.history = stored.history.loc[rest[:1]]
    by_hand = standings_of_rows({seed: values(seed) for seed in rest}, GOAL, 0.95)
    found = standings(stored)
    assert (found.candidates, found.expected) == (5, pytest.approx(by_hand.expected))


def test_the_recorded_best_alone_is_not_called_unrivalled(tmp_path):
    stored = trial(tmp_path, [loader(values(0))])
    saved = SavedReport(str(tmp_path / "syncval"), FS, {"loss": stored.history["loss"][0]})
    found = standings(TrialResults(stored.path, FS, [saved]))
    assert (found.tied, found.expected) == (None, None)
    assert "snapshot could not be read" in found.why_not


def test_equal_scores_of_two_passes_keep_their_own_rows_and_none_is_carried_forward(tmp_path):
    kept = Scored(FS, str(tmp_path), ["loss"])
    first, second = (score(kept, loader(np.array(rows)))["loss"] for rows in ([1.0, 0], [0, 1.0]))
    for name in ("fresh", "carried"):
        kept.report({"loss": first, "ema": second}, {"loss": 0.5, "ema": 0.5}, name)
    kept.close()
    for metric, rows in {"loss": [1, 0], "ema": [0, 1]}.items():
        fresh, carried = read_rows(FS, str(tmp_path), metric).scores
        assert list(fresh.sums.totals[:2]) == rows
        assert "carried it forward" in carried.sums


def test_storage_that_fails_costs_only_the_intervals(tmp_path, warnings_given):
    (tmp_path / "syncval").touch()
    found = standings(trial(tmp_path, [loader(values(0))] * 2))
    assert (found.lines[0].score, found.tied) == (pytest.approx(values(0).mean()), None)
    assert len(warnings_given("not stored for `compare`")) == 1
    assert closing_remark(Results([]), GOAL) == ""


def test_storage_that_lets_nobody_delete_loses_nothing(tmp_path, monkeypatch):
    def refuse(fs, path):
        raise PermissionError(path)

    monkeypatch.setattr(storage, "delete", refuse)
    writer = RowWriter(FS, str(tmp_path))
    for value in (1.0, 2.0):
        writer.write([[StoredScore(None, "loss", value, "no rows")]])
    assert [each.score for each in read_rows(FS, str(tmp_path), "loss").scores] == [1, 2]


def test_a_file_that_is_being_written_hides_nothing(tmp_path):
    stored = trial(tmp_path, [loader(values(0))])
    (whole,) = tmp_path.glob("syncval/*")
    whole.with_name(whole.name.replace("1.parquet", "2.parquet")).write_bytes(b"PAR1")
    assert standings(stored).tied == [tmp_path.name]


@pytest.mark.parametrize("from_validate", [False, True])
def test_a_nan_counts_as_exact_only_if_a_pass_gave_it(tmp_path, from_validate):
    scored = Scored(FS, str(tmp_path), [])
    if from_validate:
        scored.note(nn.Identity(), {"loss": np.nan})
    scored.report({}, {"loss": float("nan")}, caveats=[Caveat("inexact-validation", "Padded.")])
    assert len(summarize([(FS, str(tmp_path))])) == (not from_validate)


@pytest.mark.parametrize("by_validate", [False, True])
@pytest.mark.parametrize("swapped_at", [None, 0, 2])
def test_a_checkpoint_of_other_weights_is_noticed_at_any_report(tmp_path, swapped_at, by_validate):
    scored, model = Scored(FS, str(tmp_path), []), nn.Linear(3, 3)
    (saved := tmp_path / "saved").mkdir()
    for epoch in range(4):
        nn.init.normal_(model.weight)
        scored.note(model, {"loss": 0.5} if by_validate else None)
        if epoch == swapped_at:
            nn.init.normal_(model.weight)
        torch.save(model.state_dict(), saved / "model.pt")
        scored.report({}, {"loss": 0.5}, None, Checkpoint.from_directory(saved))
        scored.await_check()
    found = summarize([(FS, str(tmp_path))])
    assert ["unscored-checkpoint" in each for each in found] == [True] * (swapped_at is not None)
