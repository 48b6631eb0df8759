"""An object that accumulates is never taken for a function. One that only holds state still is."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from ray_syncval import ByGroup, Mean, SetupError, Sum, Whole, validate
from ray_syncval._metrics.scorer import accumulator_for
from tests.helpers import logged
from tests.metrics.scoring import (
    LABELS,
    LOGITS,
    LOSSES,
    batches_of,
    dealt,
    loader,
    on_ranks,
    said_about,
    score,
)


def rows(_, target):
    return len(target)


def losses(output, target):
    return cross_entropy(output, target, reduction="none")


class RunningLoss:
    def __init__(self):
        self.total = self.count = 0

    def __call__(self, output, target):
        self.total += losses(output, target).sum().item()
        self.count += len(target)
        return self.total / self.count


@dataclass(slots=True)
class RunningSlots:
    total: float = 0.0

    def __call__(self, output, target):
        self.total += losses(output, target).sum().item()
        return self.total


class RunningModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(2, dtype=torch.float64))

    def forward(self, output, target):
        self.sums += torch.tensor([losses(output, target).sum(), len(target)])
        return self.sums[:1] / self.sums[1:]


class RootLoss:
    """It returns a value for each row, and its score is not their mean."""

    def __init__(self):
        self.seen = []

    def __call__(self, output, target):
        self.seen.append(losses(output, target) ** 2)
        return self.seen[-1]

    def aggregate(self):
        return torch.cat(self.seen).mean().sqrt()


class Meter:
    def __init__(self):
        self.seen = []

    def update(self, output, target):
        self.seen += losses(output, target).tolist()

    def compute(self):
        return np.mean(self.seen)


class RunningMaximum:
    highest = 0.0

    def __call__(self, output, _):
        self.highest = max(self.highest, output.max().item())
        return self.highest


def running_closure():
    seen = []

    def running(output, target):
        seen.extend(losses(output, target).tolist())
        return np.mean(seen)

    return running


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn: fn,
        lambda fn: Mean(fn, weight=rows),
        Sum,
        lambda fn: Sum(partial(fn)),
        lambda fn: Sum(fn.__call__),
        lambda fn: ByGroup(Sum(fn), lambda _, target: target),
    ],
)
@pytest.mark.parametrize(
    "make", [RunningLoss, RunningSlots, RunningModule, RunningMaximum, running_closure]
)
def test_a_running_score_is_never_taken_in_silence(make, wrap):
    said = said_about(wrap(make()), batches_of())
    assert re.search(r"accumulates? across calls.*Whole\(fn\)", said)


@pytest.mark.parametrize(
    "metric",
    [
        RootLoss(),
        Mean(RootLoss()),
        Sum(RootLoss().__call__),
        Meter(),
        Meter().update,
        Meter().compute,
    ],
)
def test_an_object_with_a_result_of_its_own_is_refused_on_every_rank(ranks, metric):
    message = ranks.refusal(2, lambda rank: score(metric))
    assert "accumulates across calls" in message and "Whole(fn)" in message


def test_the_advice_to_feed_a_new_one_gives_its_result(ranks):
    def fed(output, target):
        metric = RootLoss()
        metric(output, target)
        return [metric.aggregate(), RunningLoss()(output, target)]

    expected = [np.sqrt(np.mean(LOSSES**2)), LOSSES.mean()]
    assert on_ranks(ranks, Whole(fed)) == (pytest.approx(expected), [])


def test_a_wrapped_torchmetric_is_refused_unless_the_mean_is_its_result():
    f1, accuracy = MulticlassF1Score(3), MulticlassAccuracy(3, average="micro")
    with pytest.raises(SetupError, match="Pass the MulticlassF1Score itself"):
        dealt(Mean(f1, weight=rows), batches_of())
    assert dealt(f1, batches_of()) == pytest.approx(MulticlassF1Score(3)(LOGITS, LABELS).item())
    with logged() as messages:
        found = dealt(Mean(accuracy, weight=rows), batches_of())
    assert found == pytest.approx((LOGITS.argmax(1) == LABELS).double().mean().item())
    assert "accumulating-metric" in messages[0]
    assert f1.update_count == accuracy.update_count == 0


def test_a_function_that_feeds_such_an_object_gets_one_warning(ranks):
    metric = RootLoss()
    found, (message,) = on_ranks(ranks, lambda output, target: metric(output, target))
    assert found == pytest.approx(np.mean(LOSSES**2)) and "RootLoss that those calls" in message


def test_such_an_object_that_cannot_be_copied_gets_a_warning():
    metric = RootLoss()
    metric.lock = threading.Lock()
    with logged() as messages:
        score(metric)
    assert len(messages) == 1 and "RootLoss that those calls" in messages[0]


def test_row_values_that_depend_on_earlier_batches_get_a_warning():
    def make():
        bank = []

        def against_bank(output, _):
            bank.append(output.sum())
            return output[:, 0] - sum(bank)

        return against_bank

    alone = make()
    expected = torch.cat([alone(*batch[1:]) for batch in batches_of()]).mean().item()
    with logged() as messages:
        assert score(make()) == pytest.approx(expected)
    assert len(messages) == 1 and "against_bank accumulates" in messages[0]


def test_a_function_that_only_stores_its_batches_gets_no_warning():
    outputs, labels = [], []

    def stores(output, target):
        outputs.append(output)
        labels.extend(target.tolist())
        return losses(output, target)

    def so_far():
        return len(labels)

    with logged() as messages:
        assert score(stores) == pytest.approx(LOSSES.mean())
    assert (messages, labels) == ([], LABELS.tolist()) and torch.equal(torch.cat(outputs), LOGITS)
    assert "so_far accumulates" in said_about(lambda *b: stores(*b) / so_far(), batches_of())


def test_a_count_of_what_is_new_gets_a_warning():
    def make():
        seen = set()

        def new_labels(_, target):
            known = len(seen)
            seen.update(target.tolist())
            return len(seen) - known

        return Sum(new_labels)

    assert "new_labels accumulates" in said_about(make(), batches_of())
    assert score(make()) == 3


def test_a_function_may_read_what_step_leaves_for_it():
    shared = {"calls": 0}

    def step(_, batch):
        shared["loss"] = losses(*batch).sum()
        return batch

    def read(*_):
        shared["calls"] += 1
        return shared["loss"]

    metrics = {"read": Sum(read), "taken": Sum(lambda *_: shared.pop("loss"))}
    with logged() as messages:
        found = validate(nn.Identity(), loader(), metrics, step=step)
    assert not messages
    assert found == pytest.approx(dict.fromkeys(metrics, LOSSES.sum())) and shared["calls"] == 6


class Focal(nn.Module):
    """It counts its calls and caches. Neither is its score."""

    def __init__(self):
        super().__init__()
        self.calls, self.cache, self.lock = 0, {}, threading.Lock()

    def forward(self, output, target):
        self.calls += 1
        gamma = self.cache.setdefault(len(target), torch.full((len(target),), 2))
        return self.compute(losses(output, target), gamma)

    def compute(self, loss, gamma):
        return (1 - (-loss).exp()) ** gamma * loss


def test_a_function_that_counts_and_caches_stays_a_mean_and_sees_each_batch_once():
    focal = Focal()
    with logged() as messages:
        assert score(focal) == pytest.approx(np.mean((1 - np.exp(-LOSSES)) ** 2 * LOSSES))
    assert (focal.calls, list(focal.cache), messages) == (6, [4, 3], [])


def test_a_list_that_another_thread_fills_keeps_every_item():
    items, calls, threads = [], [], ThreadPoolExecutor(1)

    def append_ten():
        threads.submit(lambda: items.extend(range(len(items), len(items) + 10))).result()

    def reads(output, target):
        calls.append(1)
        append_ten()
        return losses(output, target) + 0 * len(items)

    def step(_, batch):
        append_ten()
        return batch

    with threads, logged() as messages:
        found = validate(nn.Identity(), loader(), {"loss": Mean(reads)}, step=step)
    assert found["loss"] == pytest.approx(LOSSES.mean())
    assert (items, len(calls), messages) == (list(range(120)), 6, [])


def test_other_functions_with_state_keep_their_value():
    class Tracked(Meter):
        def __call__(self, output, target):
            self.update(output, target)
            return losses(output, target)

    calls = []

    def in_place(output, _):
        calls.append(1)
        return output.mul_(2).sum()

    with logged() as messages:
        assert score(Tracked()) == pytest.approx(LOSSES.mean())
        assert score(Sum(in_place)) == pytest.approx(2 * LOGITS.sum().item())
        assert score(Sum(lambda *_: calls.append(1) or 1)) == 6
    assert not messages and len(calls) == 12


def test_a_mean_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        for fn in (losses, Focal()):
            held = weakref.ref(accumulator_for(Mean(fn), None))
            assert held() is None
    finally:
        gc.enable()
