"""The exchange of a large world, on real ranks: five of them in teams of two make three levels."""

import time
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric

from ray_syncval import (
    LimitError,
    Mean,
    RankTimeoutError,
    SyncValError,
    WeightedBy,
    reduce_metrics,
    validate,
)
from ray_syncval._distributed import channel as connection
from ray_syncval._distributed import channel as tree
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._ray.context import current_context
from tests.distributed.test_faults import kill, score
from tests.helpers import ROWS, numbers, scores_of
from tests.pool import Died

pytestmark = pytest.mark.slow
SIZE = 5
# Rounding at any leader would lose the small ones.
VALUES = [1e30, 0.1, 0.7, -1e30, 1e-3]
TOTAL = float(sum(map(Fraction, VALUES)))


def in_teams(job):
    def run(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connection, "FAN_OUT", 2)
            patch.setattr(connection, "MOST_DIRECT", 2)
            assert current_context().exchange("test").relays
            return job(rank, patch)

    return run


@pytest.mark.parametrize(("size", "fan_out"), [(3, 2), (9, 3), (33, 32), (1025, 32), (100, 7)])
def test_all_members_agree_on_a_team_and_each_rank_has_one_leader(size, fan_out):
    teams = [tree.teams_of(rank, size, fan_out) for rank in range(size)]
    every = {(level, team) for own in teams for level, team in enumerate(own)}
    assert all(teams[rank][level] == team for level, team in every for rank in team)
    assert sorted(rank for _, team in every for rank in team[1:]) == list(range(1, size))
    assert max(len(team) for _, team in every) == fan_out


def test_sums_are_merged_on_the_way_and_keep_their_bits(ranks):
    def job(rank, patch):
        counts, result = {}, Scorer.result

        def counted(self, name, states):
            counts[name] = len(states)
            return result(self, name, states)

        patch.setattr(Scorer, "result", counted)
        values = torch.tensor(VALUES, dtype=torch.float64)
        metrics = {"max": (MaxMetric(), lambda _, x: x.sign()), "mean": Mean(lambda x, _: x)}
        scores = validate(nn.Identity(), DataLoader(TensorDataset(values, values)), metrics)
        assert counts == ({"mean": 1} if rank else {"mean": 1, "max": SIZE})

        patch.setattr("ray_syncval._distributed.reduce.Merge", None)  # It takes each rank's value.
        report = dict.fromkeys(("mean", "sum", "weighted"), VALUES[rank]) | {"n": 2, "same": "a"}
        return scores, reduce_metrics(report, {"sum": "sum", "weighted": WeightedBy("n")})

    assert ranks.agreed(SIZE, in_teams(job)) == (
        {"max": 1.0, "mean": TOTAL / 5},
        {"mean": TOTAL / 5, "sum": TOTAL, "weighted": TOTAL / 5, "n": 2, "same": "a"},
    )


def test_what_is_not_merged_arrives_whole(ranks):
    def job(rank, patch):
        exchange = current_context().exchange("test")
        texts = [str(each) * 3000 * each for each in range(SIZE)]
        assert exchange.all_gather(lambda: texts[rank]) == texts
        return (
            reduce_metrics({"a": [rank, 1]}, {"a": "sum"}),
            reduce_metrics({"a": Fraction(1, 2) if rank == 3 else 1}),  # One team declines.
            score(),
        )

    found = ranks.agreed(SIZE, in_teams(job))
    assert found == ({"a": [10, 5]}, {"a": 0.9}, scores_of(range(12)))


def test_ranks_that_share_a_batch_count_once(ranks):
    def job(rank, patch):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return reduce_metrics({"n": 1 + rank // 2}, {"n": "sum"}, data_parallel=mesh["dp"])

    assert ranks.agreed(4, in_teams(job)) == {"n": 3}


def failing_pass(odd):
    def step(model, batch):
        return 1 / 0 if odd else batch

    return validate(nn.Identity(), DataLoader(numbers(SIZE)), ROWS, step=step)


MISTAKES = {
    "rank {}: ZeroDivisionError": failing_pass,
    "rank {}: Metrics must be a dict": lambda odd: reduce_metrics([] if odd else {"a": 1}),
    "rank {}: reduce_metrics": lambda odd: reduce_metrics({"a": 1}) if odd else score(),
    "rank {}: {{'a': 'max'}}": lambda odd: reduce_metrics({"a": 1}, {"a": "max" if odd else "sum"}),
    "rank {}: dict": lambda odd: reduce_metrics({"a": {"b": 1} if odd else 1}),
    "rank {} did not report": lambda odd: reduce_metrics(
        {"a": 1.0, "n": None if odd else 1}, {"a": WeightedBy("n")}
    ),
}


def test_a_mistake_on_any_rank_is_named_on_all_and_the_group_lives_on(ranks):
    def job(rank, patch):
        messages = []
        for words, call in MISTAKES.items():
            for culprit in range(SIZE):
                with pytest.raises(SyncValError) as caught:
                    call(rank == culprit)
                assert words.format(culprit) in str(caught.value)
                messages.append(str(caught.value))
        return messages, score()

    assert ranks.agreed(SIZE, in_teams(job))[1] == scores_of(range(12))


@pytest.mark.parametrize("limit", [5_000, 15_000, 45_000])
def test_one_rank_s_size_limit_holds_for_all_messages_together(ranks, limit):
    def job(rank, patch):
        report = {"a": 1, "big": "x" * 10_000}
        with pytest.raises(LimitError, match=f"{limit:,} bytes, and 'big'"):
            reduce_metrics(report, max_exchange_bytes=limit if rank == 3 else None)
        return reduce_metrics(report, max_exchange_bytes=55_000) == report

    assert ranks.agreed(SIZE, in_teams(job))


@pytest.mark.parametrize("absent", [0, 2, 3])
def test_only_the_absent_rank_is_named_and_not_those_that_wait_for_it(doomed, absent):
    def job(rank, patch):
        score()
        dist.barrier()
        return None if rank == absent else reduce_metrics({"a": rank}, timeout=1)

    outcomes = doomed.outcomes(SIZE, in_teams(job))
    del outcomes[absent]
    assert {(each.kind, each.ranks) for each in outcomes} == {(RankTimeoutError, (absent,))}


@pytest.mark.parametrize(("victim", "merging"), [(3, False), (2, False), (2, True), (0, True)])
def test_a_rank_that_dies_is_named_long_before_the_timeout(doomed, victim, merging):
    def job(rank, patch):
        score()
        dist.barrier()
        if rank == victim:
            patch.setattr(tree, "_joined", lambda *_: kill()) if merging else kill()
        return reduce_metrics({"a": rank})

    outcomes = doomed.outcomes(SIZE, in_teams(job))
    assert outcomes.pop(victim) == Died(-9)
    for each in outcomes:
        assert f"rank {victim} " in each.message and "exited or was killed" in each.message


def test_a_leader_that_is_interrupted_while_it_merges_is_named(doomed):
    def interrupt(*_):
        raise KeyboardInterrupt

    def job(rank, patch):
        if rank != 2:
            return reduce_metrics({"a": rank})
        patch.setattr("ray_syncval._distributed.reduce.tally", interrupt)
        with pytest.raises(KeyboardInterrupt):
            reduce_metrics({"a": rank})

    outcomes = doomed.outcomes(SIZE, in_teams(job))
    del outcomes[2]
    assert all("rank 2 was interrupted by KeyboardInterrupt" in each.message for each in outcomes)


def test_a_slow_leader_is_waited_for(ranks):
    def job(rank, patch):
        score()
        time.sleep(0.3 * (rank == 2))
        return score()

    assert ranks.agreed(SIZE, in_teams(job)) == scores_of(range(12))
