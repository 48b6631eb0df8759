"""A mean over any number of rows, as sums over a fixed number of buckets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1024  # A power of two.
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
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def _bucket_of(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    # With `index % BUCKETS`, data sorted by class would put the same mix into every bucket, and
    # resampling the buckets would miss that part of the noise.
    return hashes.view(np.int64) & (BUCKETS - 1)


_BUCKET_OF_SLOT = np.concatenate([_bucket_of(scrambled(np.arange(BUCKETS))), np.arange(BUCKETS)])


def slots_of(indices: NDArray[np.int64], hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Where rows are summed until all are known: a low index alone, and any other by its hash."""
    return np.where(indices.view(np.uint64) < BUCKETS, indices, BUCKETS + _bucket_of(hashes))


def buckets_of(slots: NDArray[Any]) -> NDArray[np.int64]:
    """The buckets of all a pass's slots. With only low indices, each row has one of its own."""
    return _BUCKET_OF_SLOT[slots] if slots.max() >= BUCKETS else slots.astype(np.int64)


def summed(buckets: NDArray[np.int64], values: Floats) -> Floats:
    return np.asarray(np.bincount(buckets, values, BUCKETS), dtype=np.float64)


def sums_of(values: Floats) -> RowSums:
    """One score for each row, in the buckets that a pass would have kept."""
    indices = np.arange(len(values), dtype=np.int64)
    buckets = buckets_of(slots_of(indices, scrambled(indices)))
    return RowSums(summed(buckets, values), summed(buckets, np.ones(len(values))), len(values))
