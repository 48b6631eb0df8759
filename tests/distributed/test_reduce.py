"""`reduce_metrics` on real ranks."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ray_syncval import SetupError, WeightedBy, reduce_metrics
from ray_syncval._ray.context import current_context
from tests.helpers import logged

BY_ROWS = {"loss": WeightedBy("n"), "n": "sum"}
CASES = {
    "losses 1 and 9": ([{"loss": 1.0}, {"loss": 9.0}], None, {"loss": 5.0}),
    "losses 3 and 3": ([{"loss": 3.0}, {"loss": 3.0}], None, {"loss": 3.0}),
    "uneven shards": ([{"loss": 1, "n": 3}, {"loss": 5, "n": 1}], BY_ROWS, {"loss": 2.0, "n": 4}),
    "a rank without rows": (
        [{"loss": math.nan, "n": 0}, {"loss": 1, "n": 3}, {"loss": 5, "n": 1}],
        BY_ROWS,
        {"loss": 2.0, "n": 4},
    ),
    "opposite order": ([{"a": 1, "b": 100}, {"b": 100, "a": 1}], None, {"a": 1, "b": 100}),
    "a key on rank 1 only": ([{}, {"a": 0.25}], None, {"a": 0.25}),
    "filler with a rule": ([{"a": 0.8}, {"a": 0.0}, {"a": 0.0}], {"a": "rank0"}, {"a": 0.8}),
    "equal values": ([{"epoch": 3, "lr": 0.1}] * 3, None, {"epoch": 3, "lr": 0.1}),
    "NaN on one rank": ([{"a": 1.0}, {"a": math.nan}], None, {"a": math.nan}),
    "tensors and NumPy": (
        [{"a": {"b": torch.ones((), requires_grad=True) * 2}}, {"a": {"b": np.float32(4)}}],
        None,
        {"a": {"b": 3.0}},
    ),
}


@pytest.mark.parametrize(("reports", "rules", "expected"), CASES.values(), ids=CASES)
def test_known_answers(ranks, reports, rules, expected):
    found = ranks.agreed(len(reports), lambda rank: reduce_metrics(reports[rank], rules))
    assert repr(found) == repr(expected)


def test_filler_is_averaged_and_warned_of_once_by_one_rank(ranks):
    def job(rank):
        with logged() as messages:
            results = [reduce_metrics({"acc": 0.0 if rank else 0.8}) for _ in range(2)]
        return results, messages

    (results, messages), (_, others) = ranks.run(2, job)
    assert results == [{"acc": 0.4}] * 2
    assert len(messages) == 1 and '"rank0"' in messages[0]
    assert others == []


@pytest.mark.parametrize("lengths", [(9, 50_000, 9), (50_000, 9, 20_000), (8120, 8140, 8160)])
def test_long_messages_arrive_whole(ranks, lengths):
    found = ranks.agreed(3, lambda rank: reduce_metrics({f"k{rank}": "abc"[rank] * lengths[rank]}))
    assert found == {f"k{rank}": "abc"[rank] * lengths[rank] for rank in range(3)}


def test_rules_may_be_given_in_any_order(ranks):
    def job(rank):
        rules = dict(reversed(BY_ROWS.items())) if rank else BY_ROWS
        return reduce_metrics({"loss": 1 + 4 * rank, "n": 3 - 2 * rank}, rules)

    assert ranks.agreed(2, job) == {"loss": 2.0, "n": 4}


def test_a_usual_call_is_one_collective(ranks):
    def job(rank):
        reduce_metrics({})
        with torch.profiler.profile() as profile:
            reduce_metrics({f"metric_{i}": float(rank + i) for i in range(50)})
        return sum(event.name.startswith("gloo:") for event in profile.events())

    assert ranks.agreed(2, job) == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: reduce_metrics({"a": 1}, {"a": ["sum", "max"][r]}), "different `reduce` rules"),
        (lambda r: reduce_metrics([1] if r else {}), "rank 1: Metrics must be a dict"),
        (lambda r: reduce_metrics({"a": (x for x in "") if r else 1}), "rank 1: TypeError"),
        (lambda r: reduce_metrics({}, timeout=-1 if r else 60), "rank 1: `timeout` must be"),
        (lambda r: reduce_metrics({"loss": 1, "n": r or None}, BY_ROWS), "rank 0 did not report"),
    ],
)
def test_one_rank_s_mistake_is_an_error_on_all(ranks, call, words):
    assert words in ranks.refusal(2, call)


def test_two_threads_that_race_never_mix_their_values(ranks):
    def job(rank):
        reduce_metrics({})
        channel = current_context().connection.channel()
        with ThreadPoolExecutor(2) as threads:
            if rank == 0:  # Its first thread has sent its loss by the time the second is refused.
                first = threads.submit(reduce_metrics, {"loss": 1.0})
                while not channel.waiting:
                    time.sleep(0.01)
                assert threads.submit(reduce_metrics, {"loss": 100.0}).exception()
                dist.barrier()
                errors = [first.exception()]
            else:  # Here the threads come in the other order, and never meet.
                dist.barrier()
                errors = [threads.submit(reduce_metrics, {"loss": 100.0}).exception()]
            # Rank 1's late thread must not be paired with rank 0's next call either.
            errors.append(
                threads.submit(reduce_metrics, {"loss": 1.0 if rank else 7.0}).exception()
            )
        return [type(error) is SetupError and "another thread" in str(error) for error in errors]

    assert ranks.agreed(2, job) == [True, True]


def test_threads_may_take_turns(ranks):
    def job(rank):
        with ThreadPoolExecutor(1) as thread:
            found = [thread.submit(reduce_metrics, {"a": n + 2 * rank}).result() for n in (1, 5)]
        return [*found, reduce_metrics({"a": 8 * rank})]

    assert ranks.agreed(2, job) == [{"a": 2.0}, {"a": 6.0}, {"a": 4.0}]
