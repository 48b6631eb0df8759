"""Check that presharded data covers each row once."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import warn
from ray_syncval._data import share as counting
from ray_syncval._data.copies import seeded
from ray_syncval._data.plan import as_integers, digest, replaces
from ray_syncval._data.share import WHOLE_LOADER, DataOptions, Gather
from ray_syncval._distributed.groups import Layout
from ray_syncval._tensors.batches import UNREAD, contents, count_rows, raw_bytes
from ray_syncval._tensors.checksums import Sketch, as_bytes, sketch, unlike_first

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


# Shares that each rank cut from a shuffle of its own add up to the right total, and still hold a
# quarter of the rows twice or more. Each rank keeps the lowest of its rows' checksums, so a row
# that two ranks hold is kept by both or by neither.
_KEPT = 512
# About so many values of each row of a tensor are read, evenly spread.
_VALUES = 2048
# Real data has some equal rows. Less than this part of the rows is put down to that.
_SUSPECT = 0.1


class RowSample:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._checksums: list[int] = []

    def add(self, batch: Any) -> None:
        if self._wanted:
            with suppress(Exception):  # A check must not break a pass.
                self._checksums += _whole_rows(batch)
            if len(self._checksums) > 8 * _KEPT:
                self._checksums = self.result()

    def result(self) -> list[int]:
        return sorted(self._checksums)[:_KEPT]


def _whole_rows(batch: Any) -> list[int]:
    """A checksum for each row, or none unless all of the batch's values belong to rows."""
    values = list(contents(batch))
    tensors = [value for value in values if isinstance(value, Tensor)]
    loose = [value for value in values if not isinstance(value, Tensor)]
    count = len(tensors[0]) if tensors else count_rows(batch) or 0
    in_rows = count and not len(loose) % count and all(len(each) == count for each in tensors)
    if not in_rows or not all(each.is_cpu for each in tensors) or UNREAD in loose or not values:
        return []
    sums = [zlib.crc32(b"".join(map(as_bytes, loose[row::count]))) for row in range(count)]
    for tensor in tensors:
        sums = row_checksums(tensor, sums)
    return sums


def row_checksums(tensor: Tensor, starts: Sequence[int]) -> list[int]:
    """Each row's checksum, which goes on from its entry in `starts`."""
    rows = tensor.reshape(len(starts), -1)
    spread = rows[:, :: rows.shape[1] // _VALUES | 1].contiguous()
    data = np.from_dlpack(raw_bytes(spread)).reshape(len(starts), -1)
    return [zlib.crc32(row.data, start) for row, start in zip(data, starts, strict=True)]


def warn_if_shared(samples: Sequence[list[int]]) -> None:
    """Warn if many rows are on several ranks, and hardly any is twice on one."""
    end = min((each[-1] for each in samples if len(each) == _KEPT), default=2**32)
    counts = [Counter(checksum for checksum in each if checksum < end) for each in samples]
    rows, held = sum(each.total() for each in counts), sum(map(len, counts))
    within, across = rows - held, held - len(set(chain.from_iterable(counts)))
    # Rows that are equal by nature fall on one rank too, once in so many times as there are ranks.
    if across >= max(3, _SUSPECT * rows, 4 * len(samples) * within):
        warn(
            "The presharded validation data has the right total, but many rows are on more than "
            "one rank, so others are probably on none. Look for a shuffle or split that is not "
            f"seeded alike on all ranks. {WHOLE_LOADER}",
            name="overlapping-shares",
        )


class Account(NamedTuple):
    """What one rank has read of its own share."""

    first: Sketch
    last: Sketch
    sample: list[int]  # Of its rows' checksums.
    batches: int
    rows: int | None  # By the loader's count where there is one.
    draws: int  # How many loaders with indices lie behind the share.
    repeats: bool
    target_rows: int | None = None  # Where a wrapper stands between the loader and the pass.
    vouched: bool = False  # Whether our own trainer split the data.
    stated_rows: int | None = None  # The length of an IterableDataset.
    hint: str = ""  # Why rows may be missing.
    cut_off: int = 0  # The rows that a wrapper took from its loader's last batch.


def verify_shares(
    accounts: Sequence[Account],
    draws: Sequence[Draw],
    gather: Gather,
    layout: Layout,
    options: DataOptions,
) -> None:
    """Refuse on every rank, or warn on dp_rank 0, unless the shares are seen to be right."""
    total, doubt = counting.total_of(each.rows for each in accounts), None
    may_overlap = False
    if layout.dp_size > 1 and not all(each.vouched for each in accounts):
        comparable = len({each.draws for each in accounts}) == 1
        found = [draw.coverage(gather) for draw in draws] if comparable else []
        total, doubt = _judge(accounts, found, total, options.expected_rows)
        may_overlap = not found or not all(each and each.same_data for each in found)
    counting.check_total(total, doubt, options, layout.dp_rank)
    if layout.dp_rank == 0 and may_overlap:
        warn_if_shared([each.sample for each in accounts])
    if layout.dp_rank == 0 and any(each.repeats for each in accounts):
        counting.warn_of_repeats()


def _judge(
    accounts: Sequence[Account],
    found: Sequence[Coverage | None],
    total: int | None,
    expected: int | None,
) -> tuple[int | None, str | None]:
    """The number of rows, and the warning that they need unless the user expected as many."""
    known = [each for each in found if each is not None]
    all_known = bool(found) and len(known) == len(found)
    if all_known and all(each.complete for each in known):
        cut = sum(each.cut_off for each in accounts)
        return (total - cut, counting.unconfirmed(total - cut)) if total and cut else (total, None)
    scored = counting.total_of(each.target_rows for each in accounts)
    if all_known and scored != total and scored == sum(each.distinct for each in known):
        return scored, counting.unconfirmed(scored)  # The wrapper may have taken the repeats out.
    disjoint = all_known and all(each.total == each.distinct for each in known)
    copied = any(each.copied for each in known) or (not disjoint and _ends_alike(accounts))
    if copied and (total is None or total != expected):
        raise SetupError(
            "presharded=True says that each rank holds its own share, but all ranks read the same "
            f"rows, so each would count {len(accounts)} times. Pass presharded=False. If they are "
            "different rows with equal values, pass their total as expected_rows."
        )
    for each in known:
        # Copies of the whole dataset, in the expected total, may be equal rows of other data.
        if each.counts_twice and (not copied or each.distinct < each.whole):
            raise each.refusal()
    if total is not None and all(each.stated_rows == total for each in accounts):
        return total, None
    shortfall = next(filter(None, (each.shortfall() for each in known)), None)
    hint = next((each.hint for each in accounts if each.hint), "")
    return total, shortfall or counting.unconfirmed(total, hint)


def _ends_alike(accounts: Sequence[Account]) -> bool:
    """Whether the shares begin alike, end alike and are as long."""
    firsts, lasts = [each.first for each in accounts], [each.last for each in accounts]
    as_long = len({(each.batches, each.rows) for each in accounts}) == 1
    return firsts[0].telling and as_long and not unlike_first(firsts) and not unlike_first(lasts)
