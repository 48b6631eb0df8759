"""Past the size limit every rank gets an error that names the metric. A higher limit lets it by."""

import itertools
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from ray_syncval import Collect, SyncValError, reduce_metrics, validate
from tests.helpers import ROWS, numbers

BULKY = {
    "Collect": Collect(lambda output, _: torch.zeros(len(output), 1000), compute=len),
    "a list state": (CatMetric(), lambda output, _: torch.zeros(len(output), 1000)),
    "a result": Collect(lambda output, _: output, compute=lambda _: "x" * 50_000),
}


def validating(metric):
    return lambda limit: validate(
        nn.Identity(), DataLoader(numbers(8)), {**ROWS, "big": metric}, max_exchange_bytes=limit
    )


CALLS = {name: validating(metric) for name, metric in BULKY.items()}
CALLS["a report"] = lambda limit: reduce_metrics(
    {"a": 1, "big": "x" * 50_000}, max_exchange_bytes=limit
)


@pytest.mark.parametrize("limits", [(20_000, 20_000), (10**6, 20_000)])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_limit_names_the_metric_and_can_be_raised(ranks, call, limits):
    def job(rank):
        with pytest.raises(SyncValError) as caught:
            call(limits[rank])
        return str(caught.value), "big" in call(10**6)

    message, passed = ranks.agreed(2, job)
    assert "20,000 bytes" in message and "'big'" in message and "`max_exchange_bytes`" in message
    assert passed


def test_a_pass_over_the_limit_ends_early(ranks):
    def job(rank):
        endless = ((torch.tensor([rank]), i) for i in itertools.count())
        metrics = {"big": BULKY["Collect"]}
        return validate(nn.Identity(), endless, metrics, presharded=True, max_exchange_bytes=9999)

    assert "'big' is the largest" in ranks.refusal(2, job)


@pytest.mark.parametrize("timeout", [1e7, 1e12, 1e300])
def test_a_timeout_may_be_as_good_as_endless(ranks, timeout):
    def job(rank):
        time.sleep(0.3 * rank)
        return reduce_metrics({"a": rank}, timeout=timeout)

    assert ranks.agreed(2, job) == {"a": 0.5}
