"""Whether the indices that the ranks drew, each for itself, name every row of a dataset once."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from ray_syncval._base.errors import SetupError
from ray_syncval._sharding.base import Gather
from ray_syncval._sharding.copies import seeded
from ray_syncval._sharding.counting import WHOLE_LOADER
from ray_syncval._sharding.plan import as_integers, digest, replaces
from ray_syncval._sharding.sketch import Sketch, sketch, unlike_first

# How many rows each rank loads to show that it holds the same dataset.
_PROBED = 6
Indices = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class Coverage:
    """What all ranks together drew from datasets of one length."""

    whole: int
    total: int
    distinct: int
    same_data: bool  # Whether the same indices were seen to hold the same rows everywhere.
    copied: bool  # Whether every rank was seen to draw the same rows.
    counts_twice: bool  # Whether rows are repeated by the split, and not by the sampler's design.

    @property
    def complete(self) -> bool:
        return self.same_data and self.total == self.distinct == self.whole

    def refusal(self) -> SetupError:
        return SetupError(
            f"The ranks' samplers take {self.total} rows from a dataset of {self.whole}, of which "
            f"{self.distinct} differ, so some would count twice. That is padding, which makes the "
            f"shares equal, or the shares overlap. {WHOLE_LOADER}"
        )

    def shortfall(self) -> str | None:
        """The warning for rows that no rank drew."""
        if not self.same_data or not self.total == self.distinct < self.whole:
            return None
        return (
            f"The ranks' samplers take {self.total} rows from a dataset of {self.whole}, so some "
            f"are not scored. {WHOLE_LOADER} If they are left out on purpose, pass "
            f"expected_rows={self.total}."
        )


@dataclass(frozen=True)
class Draw:
    """The indices that this rank drew from a map-style dataset."""

    dataset: Any
    rows: Sequence[Any]
    sampler: Any
    takes_lists: bool  # Whether the dataset is indexed with a whole batch.
    workers: dict[str, Any]  # The DataLoader options with which the dataset can be read.

    def coverage(self, gather: Gather) -> Coverage | None:
        """The same on every rank. None if the ranks' datasets are plainly not one."""
        lineages = gather(self._lineage)
        depth = 0
        while all(each[depth:] and each[depth] == lineages[0][depth] for each in lineages):
            depth += 1
        if not depth:
            return None
        dataset, rows = self._behind(len(self._lineage()) - depth)
        whole = len(dataset)
        shares, numeric, on_purpose = zip(*gather(lambda: self._share(rows, whole)), strict=True)
        if all(share is None for share in shares):
            same, sure = self._compare(dataset, _spread(range(whole), _PROBED), gather)
            return Coverage(whole, whole * len(shares), whole, same, sure, False)
        shares = tuple(np.arange(whole) if share is None else share for share in shares)
        own = [np.unique(share) for share in shares]
        drawn, holders = np.unique(np.concatenate(own), return_counts=True)
        shared = drawn[holders > 1]
        probed = sorted({*_spread(shared, _PROBED), *_spread(drawn, _PROBED)})
        same, sure = self._compare(dataset, probed, gather) if all(numeric) else (False, False)
        total, lengths = sum(map(len, shares)), {len(share) for share in shares}
        # Equal shares that cover the dataset and go past it need no other proof.
        padded = len(lengths) == 1 and max(lengths) < len(drawn) == whole < total
        overlap = sure and len(shared) > 0 and (len(drawn) == whole or sum(map(len, own)) == total)
        copied = sure and all(len(each) == len(drawn) for each in own)
        twice = (padded or overlap) and not any(on_purpose)
        return Coverage(whole, total, len(drawn), same, copied, twice)

    def _lineage(self) -> list[str]:
        """The innermost dataset's length, and then the indices of each Subset around it."""
        dataset, found = self.dataset, []
        has_numbers = as_integers(self.rows[:1]) is not None
        while isinstance(dataset, Subset) and has_numbers:
            found.append(digest(dataset.indices))
            dataset = dataset.dataset
        return [str(len(dataset)), *reversed(found)] if hasattr(dataset, "__len__") else []

    def _behind(self, subsets: int) -> tuple[Any, Sequence[Any]]:
        dataset, rows = self.dataset, self.rows
        for _ in range(subsets):
            indices = dataset.indices
            indices = indices.tolist() if hasattr(indices, "tolist") else indices
            dataset, rows = dataset.dataset, [indices[row] for row in rows]
        return dataset, rows

    def _share(self, rows: Sequence[Any], whole: int) -> tuple[Indices | None, bool, bool]:
        """The rows as numbers, or None for all; if they are indices; if repeats are by design."""
        by_design = replaces(self.sampler)
        if (numbers := as_integers(rows)) is None:
            hashes = (hashlib.blake2b(repr(row).encode(), digest_size=8).digest() for row in rows)
            return np.frombuffer(b"".join(hashes), np.int64), False, by_design
        is_all = len(numbers) == whole and np.array_equal(np.sort(numbers), np.arange(whole))
        return None if is_all else numbers, True, by_design

    def _compare(self, dataset: Any, rows: list[int], gather: Gather) -> tuple[bool, bool]:
        """Whether all ranks hold the same in `rows`, and whether that could hardly be chance."""
        looks, varied = zip(*gather(lambda: self._look(dataset, rows)), strict=True)
        same = all(look.telling for look in looks) and not unlike_first(looks)
        return same, same and all(varied)

    def _look(self, dataset: Any, rows: list[int]) -> tuple[Sketch, bool]:
        # A rank may be unable to read the rows of another's share, which is no fault.
        with suppress(Exception):
            batch: list[Any] = [[row] for row in rows] if self.takes_lists else rows
            loader = DataLoader(dataset, batch_sampler=[batch], collate_fn=list, **self.workers)
            [items] = seeded(loader)
            return sketch(items), 2 * len({sketch(item) for item in items}) > max(len(items), 2)
        return Sketch(), False


def _spread(rows: Sequence[int] | Indices, most: int) -> list[int]:
    places = np.linspace(0, len(rows) - 1, min(len(rows), most), dtype=np.int64)
    return [int(rows[place]) for place in places]


def worker_options(count: int, init: Any, context: Any) -> dict[str, Any]:
    if not count:
        return {}
    return {"num_workers": 1, "worker_init_fn": init, "multiprocessing_context": context}
