"""Shares of a map-style DataLoader: whole batches, dealt by index."""

import copy
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.log import warn_once
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._sharding.base import SPLIT, Gather, Share, disagreement, owned, require_same
from ray_syncval._sharding.plan import Plan, behind_subsets, digest, in_order, plan_of, subsets
from ray_syncval._sharding.sketch import Sketch, alike, sketch, unlike_first, warn_if_blind

_ORDER = "the order of the sampler"
_LENGTH = "the dataset's length"
_TAKEN = "the number of rows in this rank's share"


class _Feed:
    """The sampler of our copy of a loader. It yields whatever the present pass wants."""

    def __init__(self) -> None:
        self.source: Callable[[], Iterable[Any]] = list
        self.count = 0
        self.taken = 0

    def __iter__(self) -> Iterator[Any]:
        self.taken = 0
        for indices in self.source():
            self.taken += 1
            yield indices

    def __len__(self) -> int:
        return self.count


# Copies of loaders with persistent workers, kept so that the workers do persist.
_kept: "weakref.WeakKeyDictionary[Any, tuple[DataLoader[Any], _Feed]]" = weakref.WeakKeyDictionary()


def _copy_of(loader: DataLoader[Any]) -> tuple[DataLoader[Any], _Feed]:
    """A loader with all the settings of the user's, and our sampler."""
    own, feed = copy.copy(loader), _Feed()
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(own).update({slot: feed, "_iterator": None, "in_order": True})
    return own, feed


class LoaderShare(Share):
    def __init__(self, loader: DataLoader[Any], rank: int, size: int, presharded: bool) -> None:
        self._loader = loader
        self._rank = rank
        self._presharded = presharded and size > 1
        # The ranks over which the batches are dealt, and this rank's seat among them.
        self._seat, self._seats = (0, 1) if presharded else (rank, size)
        self._plan = plan_of(loader)
        self._first: Sketch = []
        self._last: Sketch = []
        if self._presharded and self._plan.dropped:
            raise SetupError(
                "With presharded=True, drop_last=True would drop other rows at each world size. "
                "Set drop_last=False on the validation loader."
            )

    def facts(self) -> dict[str, str]:
        plan, dataset = self._plan, self._loader.dataset
        rows = plan.rows()
        if self._presharded:
            dataset, rows = behind_subsets(dataset, rows)
        length = str(len(dataset)) if hasattr(dataset, "__len__") else "none"
        if self._presharded:
            return {SPLIT: "presharded", _LENGTH: length, _TAKEN: str(len(rows))}
        return {
            SPLIT: "a whole DataLoader",
            _LENGTH: length,
            "the indices of a Subset": "; ".join(subsets(dataset)),
            "the batch size": f"{plan.batch_size}, {plan.dropped} rows dropped",
            "the sampler's rows": digest(rows if isinstance(rows, range) else in_order(rows)),
            _ORDER: digest(plan.units),
        }

    def settle(self, facts: Sequence[dict[str, str]], gather: Gather) -> None:
        free = (_LENGTH, _TAKEN) if self._presharded else (_ORDER,)
        require_same([{k: v for k, v in each.items() if k not in free} for each in facts])
        if self._presharded:
            self._refuse_padding(facts, gather)
        if len({each.get(_ORDER) for each in facts}) > 1:
            # The same rows, shuffled differently: take the batches that one process would.
            self._plan = gather(lambda: self._plan if self._rank == 0 else None)[0]
        self.length = sum(1 for _ in self._mine())
        if self._plan.dropped and self._rank == 0:
            warn_once(
                f"The validation loader has drop_last=True, so the last {self._plan.dropped} of "
                f"its {len(self._plan.units)} rows are not scored. Set drop_last=False."
            )

    def _refuse_padding(self, facts: Sequence[dict[str, str]], gather: Gather) -> None:
        """Catch shares of one dataset that were made equal by repeating or dropping rows."""
        length, taken = facts[0].get(_LENGTH, ""), facts[0].get(_TAKEN, "")
        if facts.count(facts[0]) != len(facts) or not length.isdigit():
            return
        whole, total = int(length), int(taken) * len(facts)
        if int(taken) >= whole or total == whole or total <= whole - len(facts):
            return
        shares = gather(lambda: behind_subsets(self._loader.dataset, self._plan.rows())[1])
        distinct = len({repr(row) for share in shares for row in share})
        found = f"The ranks' samplers take {total} rows from a dataset of {whole}, so some"
        fix = "Pass a loader over the whole dataset, without presharded."
        if distinct == whole:
            raise SetupError(f"{found} would count twice. {fix}")
        if distinct == total and self._rank == 0:
            warn_once(f"{found} are not scored. {fix}")

    def _mine(self) -> Iterator[int]:
        return owned(len(self._plan), self._seat, self._seats)

    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]:
        plan = self._plan
        # Every rank loads batch 0, to show that the same indices hold the same rows everywhere.
        probe = [0] if self._seat and len(plan) else []
        compared = self._presharded or self._seats > 1
        count = len(probe) + (self.length or 0)

        def numbers() -> Iterator[int]:
            return chain(probe, self._mine())

        loader, feed = _kept.get(self._loader) or _copy_of(self._loader)
        if loader.persistent_workers:
            _kept[self._loader] = loader, feed
        feed.source, feed.count = lambda: map(plan.__getitem__, numbers()), count
        wanted = numbers()
        loaded = 0
        try:
            for batch in loader if count else ():
                number = next(wanted, None)
                loaded += 1
                if number is None or loaded > feed.taken:
                    raise self._strange_loader()
                if compared and number == 0:
                    self._first = sketch(batch)
                if self._presharded and loaded == count:
                    self._last = sketch(batch)
                if loaded > len(probe):
                    yield self._position(plan, number), batch
        finally:
            feed.source = list  # Or a kept copy would keep the user's loader alive.
        if loaded != count:
            raise self._strange_loader()

    def _position(self, plan: Plan, number: int) -> BatchPosition:
        if self._presharded:
            return BatchPosition((self._rank, number))
        if plan.batch_size is None:
            return BatchPosition((0, number), plan[number] if plan.batched else None)
        start = number * plan.batch_size
        return BatchPosition((0, number), plan.units[start : start + plan.batch_size])

    def _strange_loader(self) -> SetupError:
        return SetupError(
            f"{type(self._loader).__name__} does not yield one batch for each that its sampler "
            "names, so its batches cannot be dealt. Pass the plain DataLoader behind it."
        )

    def evidence(self) -> Any:
        return self._first, self._last, self.length

    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        if self._rank == 0 and len(evidence) > 1:
            warn_if_blind(self._first, self.length or 0)
        if self._presharded:
            refuse_copies(evidence)
        elif unlike_first([first for first, _, _ in evidence]):
            # Random transforms would explain that, so look again with the same seed on all ranks.
            looks = gather(self._seeded_looks)
            if not (others := unlike_first([each[0] for each in looks])):
                return
            detail = f"on {name_ranks(others)} it holds other values than on rank 0"
            if all(alike(look, each[0]) for each in looks for look in each):
                raise disagreement("the rows of the first batch", detail, others)
            if self._rank == 0:
                warn_once(
                    f"The first validation batch changes each time it is loaded, and {detail} even "
                    "with the same seed. Unless a random transform is the only cause, the ranks "
                    "hold different rows and the score is wrong. Seed the split and the transforms."
                )

    def _seeded_looks(self) -> list[Sketch]:
        loader, feed = _copy_of(self._loader)
        vars(loader).update(
            num_workers=min(loader.num_workers, 1),
            persistent_workers=False,
            generator=torch.Generator().manual_seed(0),
        )
        feed.source, feed.count = lambda: [self._plan[0]] * 3, 3
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        return [sketch(batch) for batch in loader]


def refuse_copies(evidence: Sequence[Any]) -> None:
    """Refuse shares that begin alike, end alike and are as long: they are copies of the whole."""
    firsts, lasts, counts = map(list, zip(*evidence, strict=True))
    if firsts[0] and len(set(counts)) == 1 and not unlike_first(firsts) and not unlike_first(lasts):
        raise SetupError(
            "presharded=True says that each rank holds its own share, but all ranks read the same "
            f"batches, so each row would count {len(counts)} times. Pass presharded=False."
        )
