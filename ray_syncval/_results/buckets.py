"""A mean over any number of rows, as sums over a fixed number of buckets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1024
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class RowSums:
    """One score in parts: it is the sum of `totals` over the sum of `weights`."""

    totals: Floats
    weights: Floats
    rows: int
    data: str = ""  # Names the indices that were scored.
    # The shape of a row's target and a checksum of all targets, where they have a fixed shape.
    targets: tuple[str, str] | None = None


def scrambled(indices: NDArray[Any]) -> NDArray[np.uint64]:
    """A 64-bit hash of each index (SplitMix64). Stored sweeps depend on it, so it never changes."""
    bits: NDArray[np.uint64] = indices.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def slots_of(indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where rows are summed until all are known: a low index alone, and any other by its hash."""
    low = (indices >= 0) & (indices < BUCKETS)
    return np.where(low, indices, BUCKETS + _bucket_of(indices))


def to_buckets(slots: NDArray[Any], values: Floats) -> Floats:
    """The sums of `values` by bucket. With only low indices, each row has a bucket of its own."""
    if len(slots) and slots.max() >= BUCKETS:
        slots = np.where(slots < BUCKETS, _bucket_of(slots), slots - BUCKETS)
    return np.asarray(np.bincount(slots, values, BUCKETS), dtype=np.float64)


def _bucket_of(indices: NDArray[Any]) -> NDArray[np.int64]:
    # With `index % BUCKETS`, data sorted by class would put the same mix into every bucket, and
    # resampling the buckets would miss that part of the noise.
    return (scrambled(indices) % np.uint64(BUCKETS)).astype(np.int64)


def sums_of(values: Floats) -> RowSums:
    """One score for each row, in the buckets that a pass would have kept."""
    slots = slots_of(np.arange(len(values), dtype=np.int64))
    return RowSums(to_buckets(slots, values), to_buckets(slots, np.ones(len(values))), len(values))
