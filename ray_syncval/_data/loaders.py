"""Shares of a map-style DataLoader, whose batches are known by their indices."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

from torch.utils.data import DataLoader, default_collate

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.warn import warn
from ray_syncval._data import share as counting
from ray_syncval._data import tracing
from ray_syncval._data.copies import (
    Feed,
    copy_of,
    direct_fetch,
    lasting_copy,
    seeded,
    yields_what_it_collates,
)
from ray_syncval._data.coverage import Account, Draw, RowSample, verify_shares, worker_options
from ray_syncval._data.plan import digest, has_repeats, in_order, plan_of, subsets
from ray_syncval._data.share import SPLIT, DataOptions, Gather, Share, owned, require_same
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._tensors.batches import count_rows
from ray_syncval._tensors.checksums import (
    Sketch,
    Sketcher,
    alike,
    sketch,
    unlike_first,
    warn_if_blind,
)

# Facts in which the ranks may differ.
_ORDER, _NEW = "the order of the sampler", "new"
# Loaders that a pass has found to hold the same rows on all ranks, also past their first batch.
_compared: "WeakSet[DataLoader[Any]]" = WeakSet()


class _LoaderShare(Share):
    def __init__(self, loader: DataLoader[Any], layout: Layout, options: DataOptions) -> None:
        self._loader = loader
        self._layout = layout
        self._dp_rank, self._dp_size = layout.dp_rank, layout.dp_size
        self._options = options
        self._plan = plan_of(loader)
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._batch: Any = None
        # Counted only if the loader does not batch, so that an index may stand for many rows.
        self._target_rows: int | None = 0

    @abstractmethod
    def _numbers(self) -> Iterator[int]:
        """The batches of the plan that this rank loads."""

    def _load(self, count: int, collate: Any) -> Iterator[tuple[int, Any]]:
        if fetch := direct_fetch(self._loader, collate):
            return ((number, fetch(self._plan[number])) for number in self._numbers())
        return self._load_by_copy(count, collate)

    def _load_by_copy(self, count: int, collate: Any) -> Iterator[tuple[int, Any]]:
        loader = lasting_copy(self._loader, collate_fn=collate, **{self._slot: Feed()})
        feed = vars(loader)[self._slot]
        feed.source, feed.count = lambda: map(self._plan.__getitem__, self._numbers()), count
        wanted = self._numbers()
        loaded = 0
        try:
            for batch in loader if count else ():
                number = next(wanted, None)
                loaded += 1
                if number is None or loaded > feed.taken:
                    raise self._strange_loader()
                yield number, batch
        finally:
            feed.source = list  # Or a kept copy would keep the user's loader alive.
        if loaded != count:
            raise self._strange_loader()

    def _strange_loader(self) -> SetupError:
        return SetupError(
            f"{type(self._loader).__name__} does not yield one batch for each that its sampler "
            "names, so its batches cannot be dealt. Pass iter(loader), which is read as a stream: "
            "with presharded=False if every rank has all of it."
        )

    def count(self, target: Any) -> None:
        if not self._plan.batched:
            rows = count_rows(target, self._batch)
            self._target_rows = counting.total_of([self._target_rows, rows])


class DealtLoader(_LoaderShare):
    """Every rank holds the whole loader, and loads some of its batches."""

    def __init__(self, loader: DataLoader[Any], layout: Layout, options: DataOptions) -> None:
        super().__init__(loader, layout, options)
        # Every rank loads these batches, to show that the same indices hold the same rows.
        self._probes: dict[int, Sketch] = {}
        self._borrowed: list[int] = []  # Those of them that another rank scores.
        self._earliest: int | None = None  # The first batch loaded that was not None.

    def facts(self) -> dict[str, str]:
        plan, dataset = self._plan, self._loader.dataset
        rows = plan.units if plan.batch_size else plan.rows()
        return {
            SPLIT: "a whole DataLoader",
            **self._options.facts(),
            "the dataset's length": _length(dataset),
            "the indices of a Subset": "; ".join(subsets(dataset)),
            "the batch size": f"{plan.batch_size}, {plan.dropped} rows dropped",
            "the sampler's rows": digest(rows if isinstance(rows, range) else in_order(rows)),
            _ORDER: digest(plan.units),
            _NEW: "" if self._loader in _compared else "yes",
        }

    def settle(self, facts: Sequence[dict[str, str]], gather: Gather) -> None:
        require_same([{k: v for k, v in each.items() if k not in (_ORDER, _NEW)} for each in facts])
        if len({each.get(_ORDER) for each in facts}) > 1:
            # The same rows, shuffled differently: take the batches that one process would.
            self._plan = gather(lambda: self._plan if self._dp_rank == 0 else None)[0]
        plan = self._plan = self._plan.first(self._options.max_batches)
        self.length = sum(1 for _ in self._owned())
        if self._dp_size > 1 and (count := len(plan)):
            later = (count // 2, count - 1) if any(each.get(_NEW) for each in facts) else ()
            self._probes = dict.fromkeys((0, *later), Sketch())
            self._borrowed = [number for number in self._probes if number not in self._owned()]
        if plan.batched and self._options.expected_rows:
            counting.check_total(len(plan.rows()), None, self._options, self._dp_rank)
        if self._dp_rank == 0 and plan.dropped:
            counting.warn_of_drop_last(plan.dropped, len(plan.units))
        if self._dp_rank == 0 and has_repeats(plan.rows()):
            counting.warn_of_repeats()

    def _owned(self) -> Iterator[int]:
        return owned(len(self._plan), self._dp_rank, self._dp_size)

    def _numbers(self) -> Iterator[int]:
        return chain(self._borrowed, self._owned())

    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]:
        plan, size, loader = self._plan, self._plan.batch_size, self._loader
        may_reorder = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        is_traced = may_reorder and self.follows_rows and yields_what_it_collates(loader)
        collate = partial(tracing.traced, loader.collate_fn) if is_traced else loader.collate_fn
        for number, loaded in self._load(len(self._borrowed) + (self.length or 0), collate):
            batch, trace = loaded if is_traced else (loaded, None)
            self._batch = batch
            if batch is None:
                continue
            if self._earliest is None:
                self._earliest = number
            if number in self._probes:
                self._probes[number] = Sketcher(strict=True).add(batch).result()
                if number in self._borrowed:
                    continue
            if not plan.batched:
                yield BatchPosition((0, number)), batch
                continue
            rows = plan.units[number * size : (number + 1) * size] if size else plan[number]
            if may_reorder and not is_traced:
                trace = tracing.unseen(len(rows))
            yield tracing.position_of((0, number), rows, trace), batch

    def identity(self) -> str | None:
        dataset, rows = self._loader.dataset, self._plan.rows()
        if not isinstance(rows, range):
            rows = in_order(rows)
            rows = range(len(rows)) if rows == list(range(len(rows))) else rows
        return "; ".join([f"{digest(rows)} of {_length(dataset)}", *subsets(dataset)])

    def evidence(self) -> Any:
        return [*map(tuple, self._probes.values())], self._earliest, self._target_rows

    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        probes, earliest, target_rows = zip(*evidence, strict=True)
        if self._probes:
            first = min((each for each in earliest if each is not None), default=0)
            for number, *found in zip(self._probes, *probes, strict=True):
                self._compare(number, first, [Sketch(*each) for each in found], gather)
            _compared.add(self._loader)
        if not self._plan.batched:
            counting.check_total(counting.total_of(target_rows), None, self._options, self._dp_rank)

    def _compare(self, probe: int, first: int, found: list[Sketch], gather: Gather) -> None:
        """`first` stands in for batch 0, if the collate has dropped that."""
        number = probe or first
        name = f"batch {number + 1}" if probe else "the first batch"
        if number != probe or unlike_first(found):
            # Rounding or a random transform would explain that, so look again, with one seed.
            looks = gather(lambda: self._seeded_looks(number))
            found = [each[0] for each in looks]
            if others := unlike_first(found):
                detail = f"on {name_ranks(others)} it holds other values than on rank 0"
                if all(alike(look, each[0]) for each in looks for look in each):
                    raise counting.disagreement(f"the rows of {name}", detail, others)
                if self._dp_rank == 0:
                    warn(
                        f"A validation batch changes each time it is loaded, and {detail} even "
                        "with the same seed. Unless a random transform is the only cause, the "
                        "ranks hold different rows and the score is wrong. Seed the split and the "
                        "transforms.",
                        name="changing-batches",
                    )
        if self._dp_rank == 0 and not probe:
            warn_if_blind(found[0])

    def _seeded_looks(self, number: int) -> list[Sketch]:
        feed = Feed()
        feed.source, feed.count = lambda: [self._plan[number]] * 3, 3
        workers = min(self._loader.num_workers, 1)
        settings = {self._slot: feed, "num_workers": workers, "persistent_workers": False}
        return [sketch(batch) for batch in seeded(copy_of(self._loader, **settings))]


class OwnLoader(_LoaderShare):
    """Each rank holds a loader for its own share, and loads all of it."""

    def __init__(self, loader: DataLoader[Any], layout: Layout, options: DataOptions) -> None:
        super().__init__(loader, layout, options)
        if self._plan.dropped and self._dp_size > 1:
            raise counting.drop_last_error()
        self._plan = self._plan.first(options.max_batches)
        self._first, self._last = Sketcher(), Sketcher()
        self._sample = RowSample(self._dp_size > 1 and options.expected_rows is not None)
        self.length = len(self._plan)

    def facts(self) -> dict[str, str]:
        return {SPLIT: "presharded", **self._options.facts()}

    def _numbers(self) -> Iterator[int]:
        return iter(range(len(self._plan)))

    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]:
        for number, batch in self._load(len(self._plan), self._loader.collate_fn):
            self._batch = batch
            if self._dp_size > 1 and number == 0:
                self._first.add(batch)
            if self._dp_size > 1 and number + 1 == self.length:
                self._last.add(batch)
            self._sample.add(batch)
            if batch is not None:
                yield BatchPosition((self._dp_rank, number)), batch

    def evidence(self) -> Any:
        rows = self._plan.rows()
        count = len(rows) if self._plan.batched else self._target_rows
        ends = self._first.result(), self._last.result()
        return Account(*ends, self._sample.result(), len(self._plan), count, 1, has_repeats(rows))

    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        loader, plan = self._loader, self._plan
        workers = loader.num_workers, loader.worker_init_fn, loader.multiprocessing_context
        takes_lists = plan.batched and loader.batch_sampler is None
        draw = Draw(loader.dataset, plan.rows(), loader, takes_lists, worker_options(*workers))
        verify_shares(evidence, [draw], gather, self._layout, self._options)
        if plan.dropped:
            counting.warn_of_drop_last(plan.dropped, len(plan.units))


def _length(dataset: Any) -> str:
    return str(len(dataset)) if hasattr(dataset, "__len__") else "none"
