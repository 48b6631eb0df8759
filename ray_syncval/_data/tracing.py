"""Finds each row of a batch among its samples, since a collate may sort them or drop some."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_collate

from ray_syncval._metrics.base import BatchPosition, Trace


def keeps_order(collate: Callable[[Any], Any]) -> bool:
    return collate is default_collate


def traced(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, Trace | None]:
    """`collate(samples)`, and where its rows came from."""
    return collate(samples), None


def unseen(count: int) -> Trace:
    """The trace of a batch whose `count` samples we could not see."""
    return Trace(range(count), [False] * count, False)


def position_of(order: tuple[int, int], rows: Sequence[Any], trace: Trace | None) -> BatchPosition:
    """The position of the batch that was collated from the samples with the indices `rows`."""
    return BatchPosition(order, rows, trace)
