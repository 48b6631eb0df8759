"""Several sets in one call, skipped batches, and observers."""

from itertools import chain

import pytest
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

from ray_syncval import SetupError, validate
from ray_syncval._ray.context import current_context
from ray_syncval._validation.run import PassOptions, run_validation
from tests.helpers import ROWS, numbers, scores_of


def test_each_set_gets_its_own_scores_and_options(ranks):
    def job(rank):
        own = Subset(numbers(7), range(rank, 7, 3))
        sets = {"val": DataLoader(numbers(11), 2), "ood": DataLoader(own, 2)}
        sets["quick"] = sets["val"]
        found = validate(
            nn.Identity(),
            dict(reversed(sets.items())) if rank else sets,
            ROWS,
            presharded={"ood": True},
            expected_rows={"val": 11, "ood": 7},
            max_batches={"quick": 2},
        )
        found["ood"]["rows"].sort()
        return list(found), found

    expected = {"val": range(11), "ood": range(7), "quick": range(4)}
    found = ranks.run(3, job)
    assert found[0][0] == list(expected)
    assert [scores for _, scores in found] == [{k: scores_of(v) for k, v in expected.items()}] * 3


@pytest.mark.parametrize(
    ("on_rank_1", "words"),
    [
        ({"data": {"a": DataLoader(numbers(4))}}, "different sets"),
        ({"data": DataLoader(numbers(4))}, "rank 1: one set"),
        ({"data": {}}, "must hold sets"),
        ({"data": {"a": DataLoader(numbers(4)), "b": 3}}, "In the set 'b'"),
        ({"expected_rows": {"c": 4}}, "names the set 'c'"),
        ({"max_batches": {"b": 0}}, "`max_batches` must be"),
        ({"ignore_warnings": 3}, "`ignore_warnings` takes"),
        ({"data_parallel": "dp"}, "`data_parallel` must be"),
    ],
)
def test_a_bad_option_on_one_rank_fails_on_all(ranks, on_rank_1, words):
    def job(rank):
        given = {"data": dict.fromkeys("ab", DataLoader(numbers(4)))} | (on_rank_1 if rank else {})
        return validate(nn.Identity(), metrics=ROWS, **given)

    assert words in ranks.refusal(2, job)


def test_a_step_or_a_collate_that_returns_none_skips_the_batch(ranks):
    def collate(rows):
        return None if rows[0][1] == 2 else default_collate(rows)

    def job(rank):
        loader = DataLoader(numbers(9), 2, collate_fn=collate)
        return validate(nn.Identity(), loader, ROWS, step=lambda _, b: None if 4 in b[1] else b)

    assert ranks.agreed(2, job) == scores_of([0, 1, 6, 7, 8])


def test_skipping_every_batch_gives_no_score():
    with pytest.raises(SetupError, match="returned None for every batch"):
        validate(nn.Identity(), DataLoader(numbers(3)), ROWS, step=lambda model, batch: None)


class Recorder:
    def __init__(self):
        self.seen = {}

    def start(self, scorer, share):
        self.rows = []

    def batch(self, position, output, target):
        self.rows += target.tolist()

    def finish(self, exchange, name, scores):
        self.seen[name] = sorted(chain(*exchange.all_gather(lambda: self.rows))), scores["count"]


def test_an_observer_sees_each_scored_batch_once(ranks):
    def job(rank):
        context, recorder = current_context(), Recorder()
        sets = {"a": DataLoader(numbers(5), 2), "b": DataLoader(numbers(1))}
        options = PassOptions(step=lambda _, batch: None if 2 in batch[1] else batch)
        exchange = context.exchange("validate")
        run_validation(exchange, context.sources, nn.Identity(), sets, ROWS, options, [recorder])
        return recorder.seen

    assert ranks.agreed(2, job) == {"a": ([0, 1, 4], 3), "b": ([0], 1)}
