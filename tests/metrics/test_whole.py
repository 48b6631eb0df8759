"""`Whole` and `Collect`: all the rows, in dataset order, in little memory."""

import os
import re
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ray_syncval import Collect, SetupError, SyncValError, Whole
from ray_syncval._metrics import rows as row_store
from tests.helpers import logged
from tests.metrics.scoring import LABELS, LOGITS, batches_of, dealt, loader, on_ranks, score

Pair = namedtuple("Pair", "first second")
IN_ORDER = [Collect(lambda _, target: target), Whole(lambda _, target: target)]


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    loss: None = None


def arguments(batches, size=2):
    """What the function of a `Whole` gets. It must be called once."""
    calls = []
    dealt(Whole(lambda *args: calls.append(args)), batches, size)
    (args,) = calls
    return args


@pytest.mark.parametrize("size", [1, 2, 7])
def test_every_rank_gets_the_score_of_all_rows(ranks, size):
    metric = Whole(lambda output, target: {"median": output.median(), "labels": target})
    expected = {"median": np.median(LOGITS.numpy()), "labels": LABELS.tolist()}
    assert on_ranks(ranks, metric, size=size) == (expected, [])


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 23])
@pytest.mark.parametrize(
    "nest",
    [
        lambda x: {"a": x, "b": {"c": x[:, 0].numpy(), "d": None}},
        lambda x: (x, x * 2),
        lambda x: [x, x[:, 0].long()],
        lambda x: Pair(x, (x, None)),
        Output,
        lambda x: [f"{value:.3f}" for value in x[:, 0]],
        lambda x: [{"boxes": torch.ones(int(row[0] > 0) + 30, 4), "id": 1} for row in x],
        lambda x: [row[: 1 + int(row[0] > 0)].repeat(20) for row in x],
    ],
)
def test_nested_outputs_arrive_as_one_batch_of_all_rows_would(nest, batch_size):
    batches = [(rows, nest(x), target) for rows, x, target in batches_of(size=batch_size)]
    output, target = arguments(batches)
    assert repr(output) == repr(nest(LOGITS)) and torch.equal(target, LABELS)


def test_batches_that_are_padded_to_other_lengths_arrive_as_rows():
    batches = [(None, torch.ones(2, length), ("a", "b")) for length in (3, 5)]
    output, target = arguments(batches)
    assert [row.shape for row in output] == [(3,), (3,), (5,), (5,)] and target == list("abab")


def test_a_last_row_that_was_squeezed_is_still_a_row():
    batches = [(rows, x[:, :1].squeeze(), target) for rows, x, target in batches_of(size=2)]
    assert torch.equal(arguments(batches)[0], LOGITS[:, 0])


def test_the_widest_type_is_kept():
    batches = [(None, torch.tensor([x]), np.array([y])) for x, y in [(1, "a"), (0.5, "long")]]
    assert [part.tolist() for part in arguments(batches)] == [[1, 0.5], ["a", "long"]]


@pytest.mark.parametrize("extra", [torch.tensor(0.5), torch.zeros(50), object()])
def test_a_part_without_rows_is_named_and_can_be_left_out(extra):
    batches = [(rows, {"x": x, "extra": extra}, target) for rows, x, target in batches_of()]
    metric = Whole(lambda output, _: output)
    with pytest.raises(SetupError, match=r"output\['extra'\] .* Leave it out with a pair"):
        dealt(metric, batches)
    assert dealt((metric, lambda output, target: (output["x"], target)), batches) == LOGITS.tolist()


def test_batches_with_other_keys_are_refused():
    batches = [(None, {key: torch.ones(1)}, None) for key in "ab"]
    with pytest.raises(SetupError, match="the same keys"):
        arguments(batches)
    assert arguments([batches[0]] * 2)[0]["a"].tolist() == [1, 1]


def test_a_list_that_could_be_rows_or_columns_is_never_guessed_in_silence():
    square = torch.arange(4).view(2, 2)
    with logged() as messages:
        arguments([(None, list(square), square[0])] * 2)
    assert len(messages) == 1 and "unclear-rows" in messages[0]
    told = [(None, list(square), square[0]), (None, [square[0]], square[0, :1])]
    assert [row.tolist() for row in arguments(told, 1)[0]] == [[0, 1], [2, 3], [0, 1]]
    with pytest.raises(SetupError, match="stack rows into one tensor"):
        arguments(told)  # The rank with the first batch had to guess.
    with logged() as messages:
        stacked, _ = arguments([(None, square, square[0])] * 2)
        parts, _ = arguments([(None, tuple(square), square[0])] * 2)
    assert stacked.tolist() == [[0, 1], [2, 3]] * 2 and parts[1].tolist() == [2, 3] * 2
    assert not messages


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=4), min_size=1), st.integers(1, 4)
)
def test_any_batches_of_indices_come_back_sorted(batches, size):
    expected = sorted(row for rows in batches for row in rows)
    for metric in IN_ORDER:
        assert (
            dealt(metric, [(rows, None, torch.tensor(rows)) for rows in batches], size) == expected
        )


def test_the_order_holds_across_chunks(monkeypatch):
    monkeypatch.setattr(row_store, "_CHUNK_BATCHES", 3)
    monkeypatch.setattr(row_store, "_DEVICE_BYTES", 500)
    rows = np.random.default_rng(0).permutation(300).reshape(-1, 4).tolist()
    for metric in IN_ORDER:
        assert dealt(metric, [(r, None, torch.tensor(r)) for r in rows]) == list(range(300))


def without_row_5(shift=0, **options):
    def collate(rows):
        return default_collate([(x + shift, y + shift) for x, y in rows if y != 5])

    return DataLoader(TensorDataset(*[torch.arange(12)] * 2), collate_fn=collate, **options)


@pytest.mark.parametrize("metric", IN_ORDER)
def test_dataset_order_is_kept_when_a_collate_drops_rows_or_one_warning_says_so(ranks, metric):
    expected = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    blocks = without_row_5(batch_sampler=[[9, 10, 11], [3, 4, 5], [0, 1, 2], [6, 7, 8]])
    assert on_ranks(ranks, metric, blocks) == (expected, [])
    mixed = [[9, 5, 1], [3, 4, 10], [0, 11, 2], [6, 7, 8]]
    assert on_ranks(ranks, metric, without_row_5(batch_sampler=mixed)) == (expected, [])
    found, (message,) = on_ranks(ranks, metric, without_row_5(100, batch_sampler=mixed))
    assert sorted(found) == [100 + row for row in expected] and "row-order" in message
    assert on_ranks(ranks, metric, without_row_5(batch_size=3)) == (expected, [])


@pytest.mark.parametrize(
    "items",
    [
        lambda output, target: list(zip(output, target, strict=True)),
        lambda output, target: [
            {"x": x, "y": (int(y), y)} for x, y in zip(output, target, strict=True)
        ],
        lambda output, target: [x[:y] for x, y in zip(output, target, strict=True)],
        lambda output, _: output,
        lambda output, _: output.numpy(),
    ],
)
def test_collect_hands_compute_the_items_as_they_were_returned(items):
    found = dealt(Collect(items, compute=repr), batches_of(size=2))
    assert found == repr(list(items(LOGITS, LABELS)))


def test_compute_is_called_once_with_a_real_list_however_long():
    calls = []

    def fails(items):
        calls.append((type(items), len(items)))
        raise KeyError("mine")

    with pytest.raises(SyncValError, match="mine"):
        dealt(Collect(lambda output, _: output, compute=fails), [(None, torch.ones(100_001, 2), 0)])
    assert calls == [(list, 100_001)]


def test_a_function_that_takes_the_truth_first_gets_a_warning():
    def bias(y_true, y_pred):
        return (y_pred[..., :1].flatten() - y_true).mean()

    data = loader(LOGITS[:, :1], LOGITS[:, 1:2])
    expected = float(bias(LOGITS[:, 1:2], LOGITS[:, :1]))
    with logged() as messages:
        assert score(Whole(lambda output, target: bias(target, output)), data) == expected
        assert score((Whole(bias), lambda output, target: (target, output)), data) == expected
        assert not messages
        score(Whole(bias), data)
    assert "fn(target, output)" in messages[0]


def peak_growth(action):
    """How far this process's resident memory rises during `action()`, in bytes."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = peak()
    action()
    return peak() - before


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("metric", "rows", "width", "most"),
    [
        (Whole(lambda output, _: len(output)), 2_000_000, 1, 4),
        (Whole(lambda output, _: len(output)), 50_000, 128, 4),
        (Collect(lambda output, _: output, compute=len), 50_000, 128, 4),
        # A Python float and its place in the list take 40 bytes, for 12 bytes of data.
        (Collect(lambda output, _: output[:, 0], compute=len), 2_000_000, 1, 5),
    ],
)
def test_the_memory_on_rank_0_is_a_small_multiple_of_the_data(doomed, metric, rows, width, most):
    def job(rank):
        output, target = torch.ones(rows, width), torch.arange(rows)
        data = list(zip(output.split(1000), target.split(1000), strict=True))
        score(metric, data[:2])
        found = []
        growth = peak_growth(lambda: found.append(score(metric, data)))
        return found[0], growth / (output.nbytes + target.nbytes)

    found, multiple = doomed.run(2, job)[0]
    assert found == rows and 0.5 < multiple < most
