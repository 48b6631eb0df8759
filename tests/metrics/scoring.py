"""Uneven data for tests of metrics, and ways to score it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValError, validate
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from tests.helpers import logged

_generator = torch.Generator().manual_seed(3)
LOGITS = torch.randn(23, 3, generator=_generator, dtype=torch.float64)
LABELS = torch.randint(3, (23,), generator=_generator)
LOSSES = (LOGITS.exp().sum(1).log() - LOGITS[range(23), LABELS]).numpy()


def loader(output=LOGITS, target=LABELS, batch_size=4):
    return DataLoader(TensorDataset(output, target), batch_size)


def score(metric, data=None):
    return validate(nn.Identity(), loader() if data is None else data, {"m": metric})["m"]


def on_ranks(ranks, metric, data=None, size=2):
    """The score, which all ranks must agree on, and the messages that any of them logged."""

    def job(rank):
        with logged() as messages:
            return score(metric, data), messages

    scores, messages = zip(*ranks.run(size, job), strict=True)
    assert len(set(map(repr, scores))) == 1
    return scores[0], [message for own in messages for message in own]


def dealt(metric, batches, size=2):
    """The score of (indices, output, target) batches that are dealt to ranks in this process."""
    scorers = [Scorer({"m": metric}, None) for _ in range(size)]
    for number, (rows, *batch) in enumerate(batches):
        scorers[number % size].update(BatchPosition((0, number), rows), *batch)
    states = [each.states(at_root=False) | each.states(at_root=True) for each in scorers]
    return scorers[0].compute(states)["m"]


def said_about(metric, batches):
    with logged() as messages:
        try:
            dealt(metric, batches)
        except SyncValError as error:
            return str(error)
    return " ".join(messages)


def batches_of(output=LOGITS, target=LABELS, size=4):
    rows = range(len(target))
    cuts = [slice(start, start + size) for start in rows[::size]]
    return [(rows[cut], output[cut], target[cut]) for cut in cuts]
