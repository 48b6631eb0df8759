"""Each kind of failure has its own class, names its ranks and survives pickling."""

import pickle
import time

import pytest
from torch import nn

from ray_syncval import (
    LimitError,
    RankError,
    RankTimeoutError,
    SetupError,
    SyncValError,
    reduce_metrics,
    validate,
)
from tests.helpers import LOSS, class_loader, network
from tests.pool import despite_stalls


@pytest.mark.parametrize(
    "kind", [SyncValError, SetupError, RankError, RankTimeoutError, LimitError]
)
def test_an_error_keeps_its_class_message_and_ranks_when_pickled(kind):
    copy = pickle.loads(pickle.dumps(kind("why", ranks=[3, 1])))
    assert (type(copy), str(copy), copy.ranks) == (kind, "why", (1, 3))
    assert isinstance(copy, SyncValError) and kind("why").ranks == ()


def fails_on_rank_1(rank):
    step = (lambda model, batch: 1 / 0) if rank == 1 else None
    validate(network(), class_loader(24), LOSS, step=step)


def returns_on_rank_2(rank):
    reduce_metrics({})
    if rank == 2:
        validate(network(), class_loader(24), LOSS, step=lambda model, batch: exit())
    validate(network(), class_loader(24), LOSS)


CASES = {
    "raised": (fails_on_rank_1, RankError, (1,)),
    "refused by one rank": (
        lambda rank: validate(network(), class_loader(8), {"loss": nn.L1Loss} if rank else LOSS),
        SetupError,
        (1, 2),
    ),
    "refused by comparing": (
        lambda rank: validate(network(), class_loader(8 + (rank == 2)), LOSS),
        SetupError,
        (2,),
    ),
    "too large": (
        lambda rank: reduce_metrics({"text": "x" * 1000}, max_exchange_bytes=100),
        LimitError,
        (),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_rank_raises_the_same_kind(ranks, case):
    job, kind, at_fault = CASES[case]
    assert [(each.kind, each.ranks) for each in ranks.outcomes(3, job)] == [(kind, at_fault)] * 3


def test_those_who_wait_learn_which_rank_left(doomed):
    outcomes = doomed.outcomes(3, returns_on_rank_2)
    assert [(each.kind, each.ranks) for each in outcomes[:2]] == [(RankError, (2,))] * 2


def test_a_timeout_names_the_absent_rank_then_and_later(doomed):
    def job(rank):
        reduce_metrics({})
        if rank == 1:
            return time.sleep(2)
        found = []
        for _ in range(2):
            with despite_stalls(1), pytest.raises(RankTimeoutError) as caught:
                reduce_metrics({}, timeout=0.5)
            found.append(caught.value.ranks)
        return found

    assert doomed.run(3, job) == [[(1,), (1,)], None, [(1,), (1,)]]
