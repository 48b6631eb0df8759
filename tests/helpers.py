"""Small models and data, and references that use none of our code."""

import logging
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ray_syncval import Collect, Mean, Sum
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer

LOSS = {"loss": nn.CrossEntropyLoss()}
# For `numbers`, through nn.Identity: which rows were scored, and how often.
ROWS = {
    "mean": Mean(lambda output, target: output),
    "count": Sum(lambda output, target: len(output)),
    "rows": Collect(lambda output, target: target),
}


def numbers(count):
    """A dataset whose row i has the input i squared and the target i."""
    return TensorDataset(torch.arange(count, dtype=torch.float64) ** 2, torch.arange(count))


def scores_of(rows):
    """What ROWS must give for these rows of `numbers`."""
    rows = list(rows)
    return {"mean": sum(row**2 for row in rows) / len(rows), "count": len(rows), "rows": rows}


class Stream(IterableDataset):
    """The given rows of `numbers`."""

    def __init__(self, rows, by_worker=False):
        self.rows, self.by_worker = rows, by_worker

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = self.rows[worker.id :: worker.num_workers] if self.by_worker else self.rows
        return ((float(row**2), row) for row in rows)


def labelled(count, seed=0):
    """Rows of 4 features, in 3 classes."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (count,), generator=generator))


def class_loader(count, batch_size=4, **options):
    return DataLoader(labelled(count), batch_size, **options)


def network(*middle, seed=0):
    """A classifier for `labelled`, the same for the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def cross_entropy(logits, target):
    """The mean loss, by NumPy in float64."""
    logits, target = logits.detach().cpu().double().numpy(), target.cpu().numpy()
    return float(np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(target)), target]))


def loss_of(model, dataset):
    """The loss of one process that scores the whole dataset as one batch."""
    inputs, target = dataset.tensors
    return cross_entropy(model.eval()(inputs), target)


def train_step(model, optimizer, inputs, target):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), target).backward()
    optimizer.step()


def as_lists(model):
    """A model's saved state, gathered if it is sharded."""
    return {
        name: (value.full_tensor() if hasattr(value, "full_tensor") else value).tolist()
        for name, value in model.state_dict().items()
    }


def on_simulated_ranks(metrics, batches, owners, size):
    """The result of `size` ranks in this process, where `owners[i]` scores batch i."""
    scorers = [Scorer(metrics, None) for _ in range(size)]
    for number, (owner, batch) in enumerate(zip(owners, batches, strict=True)):
        scorers[owner].update(BatchPosition((0, number)), *batch)
    states = [each.states(at_root=False) | each.states(at_root=True) for each in scorers]
    return scorers[0].compute(states)


@contextmanager
def logged():
    """A list that receives the package's log messages."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("ray_syncval")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def assert_close(found, expected, tolerance):
    """Compare numbers in nested dicts and lists. A NaN matches nothing."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_close(found[key], expected[key], tolerance)
    elif isinstance(expected, list | tuple):
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other, tolerance)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, np.asarray(expected), tolerance, tolerance, False)
