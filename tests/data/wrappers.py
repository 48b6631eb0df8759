"""Ways in which people wrap a loader, samplers of their own, and a pass that tells its warnings."""

import queue
import threading

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ray_syncval import validate
from tests.helpers import ROWS, logged


def scored(data, metrics=ROWS, **options):
    """The scores, with the rows in order, and this rank's warnings."""
    with logged() as messages:
        scores = validate(nn.Identity(), data, metrics, **options)
    if "rows" in scores:
        scores["rows"] = sorted(scores["rows"])
    return scores, messages


def outcome(ranks, size, job):
    """The scores on which all ranks agree, and the warnings of them all."""
    scores, messages = zip(*ranks.run(size, job), strict=True)
    assert scores == (scores[0],) * size
    return scores[0], [message for each in messages for message in each]


def padded(count, rank, size):
    """Equal shares, filled up with the first rows."""
    return [row % count for row in range(-(-count // size) * size)][rank::size]


class Holder:
    def __init__(self, loader):
        self.__hidden = {"loader": loader}

    def __iter__(self):
        return iter(self.__hidden["loader"])


class Preloading:
    """Fetches its first batch when it is made, and is always one ahead."""

    def __init__(self, loader):
        self.batches = iter(loader)
        self.ahead = next(self.batches, None)

    def __iter__(self):
        while self.ahead is not None:
            batch, self.ahead = self.ahead, next(self.batches, None)
            yield batch


class Threaded:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready = queue.Queue()

        def fill():
            for batch in self.loader:
                ready.put(batch)
            ready.put(None)

        threading.Thread(target=fill, daemon=True).start()
        return iter(ready.get, None)


class Nested(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def one_row_at_a_time(loader):
    for batch in loader:
        yield from zip(*(torch.split(column, 1) for column in batch), strict=True)


WRAPPERS = {
    "holder": Holder,
    "generator": lambda loader: (batch for batch in loader),
    "iterator": iter,
    "map": lambda loader: map(tuple, loader),
    "preloading": Preloading,
    "thread": Threaded,
    "loader in a loader": lambda loader: DataLoader(Nested(loader), None),
    "other batches": one_row_at_a_time,
    "two deep": lambda loader: Holder(Threaded(Holder(loader))),
}
