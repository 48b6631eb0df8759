"""Each value stays in its own row, whose index is right or null, for any form of batch."""

import enum
import random
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from ray_syncval import ByGroup, Collect, SetupError, Sum, Whole, evaluate, save_checkpoint
from ray_syncval._ray.context import current_context
from ray_syncval._tensors.batches import leaves
from ray_syncval._validation import predictions
from ray_syncval._validation.row_sums import RowSumsObserver, gather_scores
from ray_syncval._validation.run import PassOptions, run_validation

Pair = namedtuple("Pair", "id other")
ONE = {"one": Sum(lambda output, target: 1)}


@dataclass(frozen=True)
class Output:
    id: torch.Tensor
    loss: torch.Tensor = None


@pytest.fixture
def predicted(tmp_path_factory):
    checkpoint = save_checkpoint(model=nn.Identity())

    def predict(data, step=lambda _, batch: batch, metrics=ONE):
        where = tmp_path_factory.mktemp("predictions")
        found = evaluate(
            checkpoint, lambda *_: nn.Identity(), data, metrics, step=step, predictions=where
        )
        return pq.read_table(where).to_pylist(), found.metrics

    return predict


def zipped(rows):
    return tuple(zip(*rows, strict=True))


@pytest.mark.parametrize("counts", [(2, 3, 2, 1), (2, 2, 3, 3, 1)])
@pytest.mark.parametrize("nest", [lambda boxes: boxes, lambda boxes: {"boxes": boxes}])
def test_each_image_has_its_own_boxes(predicted, counts, nest):
    boxes = [torch.full((count, 4), float(image)) for image, count in enumerate(counts)]
    data = DataLoader([(torch.rand(3, 2, 2), nest(each)) for each in boxes], 2, collate_fn=zipped)
    lines, _ = predicted(data, lambda _, batch: (list(batch[1]), batch[1]))
    found = {line["index"]: (line["output"], line["target"]) for line in lines}
    assert found == {image: (nest(each.tolist()),) * 2 for image, each in enumerate(boxes)}


def counting(shape, count):
    """Targets in which no two numbers are alike, so that none is its own transpose."""
    return list(torch.arange(count * np.prod(shape)).view(count, *shape))


@pytest.mark.parametrize("count", [36, 37])  # More batches than may wait for a shorter one.
@pytest.mark.parametrize("shape", [(2,), (2, 3, 3), (3, 2)])
@pytest.mark.parametrize(
    ("collate", "wrap"),
    [
        (zipped, lambda loader: loader),
        (zipped, list),
        (
            lambda rows: (torch.stack(zipped(rows)[0]), [y + 0 for _, y in rows]),
            lambda loader: loader,
        ),
    ],
)
def test_targets_as_long_as_their_batch_are_not_transposed(
    predicted, warnings_given, collate, wrap, shape, count
):
    targets = counting(shape, count)
    data = wrap(DataLoader([(torch.rand(5), y) for y in targets], shape[0], collate_fn=collate))
    metrics = {
        "whole": Whole(lambda _, target: target),
        "by": ByGroup(Sum(lambda _, y: sum(map(torch.sum, y))), lambda x, _: [*range(len(x))]),
    }
    lines, scores = predicted(data, lambda _, b: (torch.stack([*b[0]]), b[1]), metrics)
    assert [line["target"] for line in lines] == scores["whole"] == [y.tolist() for y in targets]
    assert scores["by"]["groups"]["1"] == sum(y.sum() for y in targets[1 :: shape[0]])
    assert not warnings_given("unclear-rows")


@pytest.mark.parametrize("collate", [default_collate, lambda rows: default_collate(rows)])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_that_the_collate_transposes_is_put_back(predicted, warnings_given, collate, kind):
    boxes = [y.tolist() for y in counting((4,), 72)]
    lines, _ = predicted(DataLoader([(0.5, kind(box)) for box in boxes], 4, collate_fn=collate))
    assert [list(line["target"].values()) for line in lines] == boxes
    assert not warnings_given("unclear-rows")


@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_two_targets_in_batches_of_two_stay_columns(predicted, wrap):
    def collate(rows):
        texts, starts, ends = zipped(rows)
        return texts, (torch.tensor(starts), torch.tensor(ends))

    data = DataLoader([(f"text {n}", n, n + 50) for n in range(40)], 2, collate_fn=collate)
    found = [line["target"] for line in predicted(wrap(data))[0]]
    assert found == [{"0": n, "1": n + 50} for n in range(40)]


def test_a_new_tuple_that_may_be_the_batch_s_rows_is_not_guessed_at_in_silence(
    predicted, warnings_given
):
    data = DataLoader([(torch.rand(5), y) for y in counting((2,), 4)], 2, collate_fn=zipped)
    predicted(data, lambda _, b: (torch.stack(b[0]), tuple(y + 1 for y in b[1])))
    assert len(warnings_given("unclear-rows")) == 1


def test_boxes_that_are_concatenated_are_in_no_row(predicted, warnings_given, monkeypatch):
    monkeypatch.setattr(predictions, "_GROUP_BATCHES", 1)  # The first batches are already written.
    counts = [0, 2, 1, 1, 1, 0, 1, 1, 3, 1, 2, 0]  # Only the first batch has as many as rows.
    rows = [(torch.full((3,), float(n)), torch.rand(count, 4)) for n, count in enumerate(counts)]

    def collate(rows):
        return torch.stack(zipped(rows)[0]), torch.cat(zipped(rows)[1])

    def step(_, batch):
        return batch[0][:, 0], {"id": batch[0][:, 0], "boxes": batch[1], "in": {"x": batch[1]}}

    metrics = {"width": lambda _, target: target["boxes"][:, 2]}
    lines, _ = predicted(DataLoader(rows, 4, collate_fn=collate), step, metrics)
    found = [(line["index"], line["target"], line["width"]) for line in lines]
    assert sorted(found) == [(n, {"id": n}, None) for n in range(12)]
    (message,) = warnings_given("unclear-rows")
    assert "target.boxes, target.in.x, width" in message


def test_padded_rows_that_are_often_empty_keep_their_index(predicted):
    draw = random.Random(1)
    rows = [(row, torch.rand(draw.randint(0, 3))) for row in range(400)]

    def collate(rows):
        ids, histories = zipped(rows)
        return torch.tensor(ids), pad_sequence(histories, batch_first=True)

    lines, _ = predicted(DataLoader(rows, 4, collate_fn=collate), lambda _, b: (b[0], b[0]))
    assert sorted((line["index"], line["output"]) for line in lines) == [(n, n) for n in range(400)]


def test_paths_and_enums_are_stored_and_other_objects_refused_by_name(predicted):
    kinds = list(enum.Enum("Kind", {"CAT": "cat", "DOG": "dog"}))

    def targets(make):
        data = DataLoader([(n, make(n)) for n in range(3)], 2, collate_fn=zipped)
        return [line["target"] for line in sorted(predicted(data)[0], key=itemgetter("output"))]

    assert targets(lambda n: kinds[n % 2]) == ["cat", "dog", "cat"]
    found = targets(lambda n: {"file": Path(f"{n}.png"), "all": np.array([Path("a"), kinds[1]])})
    assert found == [{"file": f"{n}.png", "all": ["a", "dog"]} for n in range(3)]
    with pytest.raises(SetupError, match=r"cannot store target: .* or leave it out"):
        targets(lambda n: object())


def sentences(count=200):
    draw = random.Random(0)
    lengths = [draw.randint(1, 12) for _ in range(count)]
    return [(torch.full((length,), row + 1.0), row % 2) for row, length in enumerate(lengths)]


def by_length(rows, change=0, **padding):
    rows.sort(key=lambda row: -len(row[0]))
    padded = pad_sequence([tokens + change for tokens, _ in rows], **padding)
    return padded, torch.tensor([label for _, label in rows])


@pytest.mark.parametrize(
    ("options", "workers"),
    [({"batch_first": True}, 1), ({"batch_first": True, "padding_side": "left"}, 0), ({}, 0)],
)
def test_rows_that_the_collate_sorts_by_length_keep_their_index(predicted, options, workers):
    def step(_, batch):
        return batch[0].amax(1 if options else 0) - 1, batch[1]

    collate = partial(by_length, **options)
    data = DataLoader(sentences(), 32, collate_fn=collate, num_workers=workers)
    lines, scores = predicted(data, step, {"rows": Collect(lambda output, _: output)})
    assert sorted((line["index"], line["output"]) for line in lines) == [(n, n) for n in range(200)]
    assert scores["rows"] == list(range(200))


def test_sorted_rows_whose_values_are_changed_have_no_index(predicted, warnings_given):
    data = DataLoader(sentences(), 32, collate_fn=partial(by_length, change=0.5, batch_first=True))
    lines, _ = predicted(data, metrics={"rows": Collect(lambda output, _: output[:, 0])})
    assert [line["index"] for line in lines] == [None] * 200
    assert len(warnings_given("row-order")) == 1


def sorting_step(target):
    """As for `pack_padded_sequence`. Its output is each row's true index."""

    def step(_, batch):
        order = (batch["tokens"] > 0).sum(1).argsort(descending=True, stable=True)
        batch.update({key: value[order] for key, value in batch.items()})
        return batch["tokens"][:, 0] - 1, target(batch)

    return step


def keyed(labels, size=32):
    def collate(rows):
        tokens = pad_sequence([sentence for sentence, _ in rows], True)
        ids = tokens[:, 0].long() - 1
        return {"tokens": tokens, "id": ids, "label": labels(ids), "other": ids % 2}

    return DataLoader(sentences(), size, collate_fn=collate)


@pytest.mark.parametrize(
    "target",
    [lambda b: b["id"], lambda b: b["tokens"][:, :5].long(), lambda b: (b["label"], b["id"] + 0)],
)
def test_rows_that_the_step_sorts_keep_their_index(predicted, target):
    metrics = {"rows": Collect(lambda output, _: output)}
    lines, scores = predicted(keyed(lambda ids: ids % 3), sorting_step(target), metrics)
    assert sorted((line["index"], line["output"]) for line in lines) == [(n, n) for n in range(200)]
    assert scores["rows"] == list(range(200))


# In data that is sorted by class, one batch shows the new order, or none does.
@pytest.mark.parametrize("labels", [lambda i: i % 2, lambda i: i >= 110, lambda i: i >= 96])
def test_rows_that_the_step_sorts_have_no_index_if_their_targets_are_alike(
    predicted, monkeypatch, labels
):
    monkeypatch.setattr(predictions, "_GROUP_BATCHES", 1)  # The first batches are already written.
    lines, _ = predicted(keyed(labels), sorting_step(lambda batch: batch["label"].float()))
    assert [line["index"] for line in lines] == [None] * 200


@pytest.mark.parametrize(
    "target",
    [
        lambda y: y.float(),
        lambda y: y[:, None],
        lambda y: y + 7,
        torch.Tensor.tolist,
        lambda y: None,
    ],
)
def test_a_step_that_keeps_the_order_keeps_the_index(predicted, target):
    for labels in (lambda ids: (ids >= 110).long(), lambda ids: 1 - ids % 2):
        lines, _ = predicted(keyed(labels), lambda _, b: (b["id"], target(b["label"])))
        assert [line["index"] for line in lines] == list(range(200))


def grades(ids):
    return torch.tensor(random.Random(1).choices(range(1, 6), k=200))[ids]


WORKED_OUT = [
    (grades, lambda y: y - 1),
    (grades, lambda y: nn.functional.one_hot(y, 6).float()),
    (grades, lambda y: torch.tensor([0, 13, 10, 14, 11, 12])[y]),
    (grades, lambda y: y < 3),
    (lambda ids: (ids * 0.7).sin() + 2, torch.log),
]


@pytest.mark.parametrize("size", [4, 32])
@pytest.mark.parametrize(("labels", "target"), WORKED_OUT)
def test_a_target_that_is_worked_out_shows_whether_the_step_sorts(
    predicted, warnings_given, labels, target, size
):
    data, metrics = keyed(labels, size), {"rows": Collect(lambda output, _: output)}
    lines, scores = predicted(data, lambda _, b: (b["id"], target(b["label"])), metrics)
    assert [line["index"] for line in lines] == scores["rows"] == list(range(200))
    assert not warnings_given("row-order")
    lines, _ = predicted(data, sorting_step(lambda batch: target(batch["label"])), metrics)
    assert [line["index"] for line in lines] == [None] * 200
    assert warnings_given("row-order")


@pytest.mark.parametrize("target", [lambda y: 9 - y, lambda y: (y + 1) % 10])
def test_labels_that_are_renamed_into_each_other_give_no_wrong_index(predicted, target):
    data = DataLoader([(100 + row, row % 10) for row in range(100)], 10)
    lines, _ = predicted(data, lambda _, batch: (batch[0] - 100, target(batch[1])))
    assert all(line["index"] in (line["output"], None) for line in lines)


def test_a_target_that_matches_a_column_by_chance_moves_no_row(predicted):
    data = DataLoader([(100 + row, 1 - row % 2) for row in range(8)], 2)
    lines, _ = predicted(data, lambda _, batch: (batch[0], batch[0] - 100))
    assert [line["index"] for line in lines] == list(range(8))


@pytest.mark.parametrize("name", ["id", "label"])
def test_compare_pairs_rows_that_the_step_sorts_rightly_or_by_whole_batches(name):
    context, passes = current_context(), []
    exchange, observer = context.exchange("validate"), RowSumsObserver(["row"], passes.append)
    options = PassOptions(sorting_step(lambda batch: batch[name]))
    data, metrics = keyed(lambda ids: ids % 2, 20), {"row": lambda output, _: output}
    run_validation(exchange, context.sources, nn.Identity(), data, metrics, options, [observer])
    (score,) = gather_scores(exchange, passes, [99.5])
    totals = score.sums.totals[score.sums.weights > 0].tolist()
    if name == "id":
        assert totals == list(range(200))
    else:
        assert sorted(totals) == [sum(range(first, first + 20)) for first in range(0, 200, 20)]


@pytest.mark.parametrize("width", [1, 3])
def test_a_squeezed_last_batch_keeps_its_value(predicted, width):
    rows = [(torch.full((width,), float(row)), row % 2) for row in range(5)]
    count = Sum(lambda output, _: len(output))
    metrics = {
        "all": Collect(lambda output, _: output),
        "by": ByGroup(count, lambda _, target: target.squeeze()),
    }
    step = lambda _, batch: (batch[0].squeeze(), batch[1])  # noqa: E731
    lines, scores = predicted(DataLoader(rows, 2), step, metrics)
    expected = [row.squeeze().tolist() for row, _ in rows]
    assert [line["output"] for line in lines] == scores["all"] == expected
    assert scores["by"]["groups"] == {"0": 3, "1": 2}


def test_a_dataclass_and_a_dropped_row(predicted):
    def collate(rows):
        return default_collate([row for row in rows if row[1] != 5])

    data = DataLoader([(torch.tensor([row, -row]), row) for row in range(9)], 4, collate_fn=collate)
    metrics = {"twice": lambda output, _: 2 * output.id}
    lines, _ = predicted(data, lambda _, b: (Output(b[0][:, 0], torch.tensor(0.5)), b[1]), metrics)
    found = [(line["index"], line["output"], line["twice"]) for line in lines]
    assert found == [(row, {"id": row}, 2 * row) for row in range(9) if row != 5]


def with_a_late_key(where, rank):
    def step(_, batch):
        late = {"late": batch / 2} if batch[0] == 8 else {}
        return {"id": batch, **late}, None

    context = current_context()
    writer = predictions.PredictionWriter(where, rank, [None])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictions, "_GROUP_BATCHES", 1)  # The first batches are already written.
        data, options = DataLoader(range(12), 2), PassOptions(step)
        exchange = context.exchange("evaluate")
        run_validation(exchange, context.sources, nn.Identity(), data, ONE, options, [writer])


def test_a_key_that_comes_late_on_one_rank_is_in_every_file(ranks, tmp_path):
    with predictions.claimed(tmp_path) as where:
        ranks.run(2, partial(with_a_late_key, where))
    found = pq.read_table(tmp_path).sort_by("index")["output"].to_pylist()
    assert found == [{"id": row, "late": row / 2 if row in (8, 9) else None} for row in range(12)]


def test_flattened_tokens_are_refused(predicted):
    data = DataLoader([(torch.ones(3), torch.ones(3))] * 4, 2)
    for flat in (lambda x, y: (x.flatten(), y), lambda x, y: (x.flatten(), y.flatten())):
        with pytest.raises(SetupError, match="with the rows first"):
            predicted(data, lambda _, batch, flat=flat: flat(*batch))


def test_an_output_that_hides_its_tensors_is_refused_and_not_stored_as_null(predicted):
    data = DataLoader([(1.0, 0)] * 4, 2)
    with pytest.raises(SetupError, match="as tensors with the rows first"):
        predicted(data, lambda _, batch: (torch.distributions.Normal(batch[0], 1), batch[1]))


def only_id(cell):
    """What is concatenated over the batch is left out, unless each batch is one row."""
    assert set(cell.get("flat", ())) <= {cell["id"]}
    return cell["id"]


# How a step may return its rows' ids, and how to read the id in one line of the predictions.
FORMS = [
    (lambda ids: ids, lambda cell: cell),
    (lambda ids: ids.numpy(), lambda cell: cell),
    (lambda ids: ids[:, None].squeeze(), lambda cell: cell),
    (lambda ids: ids[:, None].repeat(1, 3).squeeze(), lambda cell: cell[2]),
    (lambda ids: [str(row) for row in ids.tolist()], int),
    (lambda ids: tuple(ids.tolist()), lambda cell: cell),
    (lambda ids: (ids, ids[:, None].float()), lambda cell: cell["0"]),
    (lambda ids: Pair(ids, None), lambda cell: cell["0"]),
    (lambda ids: Output(ids, ids.sum()), lambda cell: cell["id"]),
    (lambda ids: {"a": {"id": ids}, "text": "constant"}, lambda cell: cell["a"]["id"]),
    (lambda ids: [Output(row) for row in ids], lambda cell: cell["id"]),
    (lambda ids: tuple({"b": row.repeat(row % 3 + 1, 4)} for row in ids), lambda c: c["b"][0][0]),
    (lambda ids: [Path(str(row)) for row in ids.tolist()], int),
    (lambda ids: {"id": ids, "flat": ids.repeat_interleave(ids % 3 * 2)}, only_id),
    (lambda ids: list(zip(ids, map(str, ids), strict=True)), lambda cell: cell["0"]),
]


@pytest.mark.parametrize("seed", [0, 1, 2, 14])
def test_any_form_of_batch(predicted, seed):
    draw = random.Random(seed)
    for _ in range(40):
        (output, read_output), (target, read_target) = draw.choices(FORMS, k=2)
        count, size = draw.randint(7, 20), draw.randint(1, 6)
        dropped = set(draw.sample(range(count), draw.choice([0, 2])))
        sorts, hides, shuffles = (draw.random() < 0.4 for _ in range(3))
        rows = [([row + 100] * draw.randint(2, 5), draw.randint(0, 1)) for row in range(count)]

        def collate(rows, dropped=dropped, sorts=sorts, hides=hides):
            rows = [row for row in rows if row[0][0] - 100 not in dropped]
            rows = sorted(rows, key=lambda row: len(row[0]) * sorts)
            tokens = [torch.tensor(row[0]) + 1000 * hides for row in rows]
            labels = torch.tensor([row[1] for row in rows])
            return (pad_sequence(tokens, True), labels) if rows else None

        def step(_, batch, output=output, target=target):
            ids = batch[0][:, 0] % 100
            return output(ids), target(ids)

        order = draw.sample(range(count), count) if shuffles else None
        lines, _ = predicted(DataLoader(rows, size, sampler=order, collate_fn=collate), step)
        ids = [read_output(line["output"]) for line in lines]
        assert sorted(ids) == sorted(set(range(count)) - dropped)
        for row, line in zip(ids, lines, strict=True):
            assert read_target(line["target"]) == row
            assert line["index"] == row or (hides and line["index"] is None)


@pytest.mark.parametrize("seed", [0, 3])
def test_any_form_of_sample(predicted, seed):
    draw = random.Random(seed)
    for _ in range(25):
        count, size, width = draw.randint(5, 40), draw.randint(1, 4), draw.randint(2, 4)
        values = counting((width,), count)
        nest = draw.choice([lambda y: y, torch.Tensor.tolist, torch.Tensor.numpy, lambda y: (*y,)])
        collate = draw.choice([default_collate, zipped, lambda rows: default_collate(rows[::-1])])
        rows = [(torch.full((5,), row + 0.5), nest(y)) for row, y in enumerate(values)]
        step = lambda _, batch: (torch.stack([*batch[0]])[:, 0], batch[1])  # noqa: E731
        lines, _ = predicted(DataLoader(rows, size, collate_fn=collate), step)
        found = {line["index"]: list(leaves(line["target"])) for line in lines}
        assert found == {row: y.tolist() for row, y in enumerate(values)}
