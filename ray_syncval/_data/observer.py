"""Sees the DataLoaders that are read in this process, of whichever library and however wrapped.

A pass finds the loaders behind a stream in this way, and a worker the loop's own validation.
"""

import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ray_syncval._base.libraries import replaced
from ray_syncval._data.coverage import Draw, row_checksums, worker_options
from ray_syncval._data.plan import (
    batches_rows,
    dropped_by,
    generators_of,
    has_repeats,
    place_kept,
    replaces,
)
from ray_syncval._data.share import total_of
from ray_syncval._tensors.batches import UNREAD, contents, count_rows, plain
from ray_syncval._tensors.checksums import Sketch, alike, as_bytes, sketch


class Observer(Protocol):
    """Stands between a loader's iterator and its sampler, and between it and its reader."""

    def begin(self, iterator: Any, loader: Any) -> None:
        """A read is about to begin. Persistent workers come with the same iterator each time."""

    def next_index(self, iterator: Any, draw: Callable[[], Any]) -> Any: ...

    def next_batch(self, iterator: Any, fetch: Callable[[], Any]) -> Any: ...


def observing(observer: Observer) -> AbstractContextManager[None]:
    """Every DataLoader's iterator is built on one class, which this changes for a block."""
    base: Any = _BaseDataLoaderIter

    def beginning(method: Any) -> Any:
        def begin(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            observer.begin(iterator, loader)
            method(iterator, loader, *args, **kwargs)

        return begin

    draw, fetch = base._next_index, base.__next__
    return replaced(
        base,
        __init__=beginning(base.__init__),
        _reset=beginning(base._reset),
        _next_index=lambda iterator: observer.next_index(iterator, partial(draw, iterator)),
        __next__=lambda iterator: observer.next_batch(iterator, partial(fetch, iterator)),
    )


# For each open `left_alone`, whether it is lossless.
blocks_left_alone: list[bool] = []
# The batch samplers of a framework's own loaders, whose batches stay as they are in any block.
samplers_left_alone: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextmanager
def left_alone(*, lossless: bool = False) -> Iterator[None]:
    """A block whose reads are not the loop's own validation, and so keep their batches.

    If `lossless`, the shards of a Ray Dataset hold all of its rows, as they do in a pass.
    """
    blocks_left_alone.append(lossless)
    try:
        yield
    finally:
        blocks_left_alone.pop()


# So many different rows do not add up alike by chance.
_VARIETY = 64


class Replays:
    """Compares the first two workers' rows, in any order. Workers take turns, batch by batch."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._count = 0
        self._firsts: list[Sketch] = []
        self._sums = [0, 0]
        self._seen: set[int] = set()

    def add(self, batch: Any) -> None:
        worker = self._count % self.workers
        self._count += 1
        if worker > 1:
            return
        if len(self._firsts) < 2:
            self._firsts.append(sketch(batch))
        with suppress(Exception):  # A check must not break a pass.
            checksums = _row_checksums(batch)
            self._sums[worker] += sum(checksums)
            if len(self._seen) < _VARIETY:
                self._seen.update(checksums)

    def found(self, ended: bool) -> bool:
        if len(self._firsts) < 2:
            return False
        begin_alike = self._firsts[0].telling and alike(*self._firsts)
        if not ended:
            return begin_alike
        # A few kinds of row, as with labels alone, can add up alike by chance.
        varied = len(self._seen) >= min(_VARIETY, max(4, 2 * self._count // self.workers))
        same_rows = self._count % self.workers == 0 and self._sums[0] == self._sums[1]
        return same_rows and (begin_alike or varied)


def _row_checksums(batch: Any) -> list[int]:
    """One for each row of the tensors that are as long as each other, and for each loose value."""
    loose: list[int] = []
    by_length: dict[int, list[int]] = {}
    for value in contents(batch):
        if not isinstance(value, Tensor):
            loose += [] if value is UNREAD else [zlib.crc32(as_bytes(value))]
        elif value.is_cpu and value.numel():
            count = len(value) if value.ndim else 1
            by_length[count] = row_checksums(value, by_length.get(count, [0] * count))
    return loose + [checksum for rows in by_length.values() for checksum in rows]


# A stream that opens one loader after another is not followed further, or all would stay in memory.
_MOST_READS = 16


class LoaderFacts(NamedTuple):
    """What the loaders behind a stream tell of it."""

    draws: Sequence[Draw] = ()
    rows: int | None = None
    room: int = 0  # The rows that the stream would have if all its batches were full.
    dropped: int | None = 0  # By drop_last. None if it is set, and the count is not known.
    replaying_workers: int = 0
    repeats: bool = False
    last_rows: int | None = None  # Of the last batch, as its loader gave it.


class Read:
    """One run through one DataLoader."""

    def __init__(self, iterator: Any) -> None:
        self.batches: int = iterator._num_yielded
        self.ended = False
        self.last_rows: int | None = None
        # The batches that it, or its workers, had asked the sampler for before we saw it.
        self._missed: int = getattr(iterator, "_send_idx", self.batches)
        self.dataset = iterator._dataset
        self.indexed = not isinstance(self.dataset, IterableDataset)
        self.sampler = iterator._index_sampler
        self._collates: bool = iterator._auto_collation
        self._batched = self._collates or batches_rows(self.sampler)
        count = iterator._num_workers
        self._workers = worker_options(count, getattr(iterator, "_worker_init_fn", None), None)
        self.replays = Replays(0 if self.indexed else count)
        self._drawn: list[Any] = []

    def note_indices(self, indices: Any) -> None:
        if self.indexed:
            self._drawn.append(list(indices) if isinstance(indices, list) else indices)

    def note_batch(self, batch: Any) -> None:
        self.batches += 1
        self.last_rows = count_rows(batch)
        if self.replays.workers > 1:
            self.replays.add(batch)

    def close(self) -> None:
        """Make up for the indices that were drawn before the pass, if the sampler repeats them."""
        seen = self._drawn = plain(self._drawn)
        if self.indexed and self._missed:
            with suppress(Exception), place_kept(self.sampler):
                again = [plain(each) for each in islice(self.sampler, self._missed + len(seen))]
                if again[self._missed :] == seen:
                    self._drawn, self._missed = again, 0

    def draw(self, batches: int | None = None) -> Draw | None:
        """The indices behind the batches that the loader gave, or its first so many."""
        if not self.indexed or self._missed or len(self._drawn) < self.batches:
            return None
        takes_lists = self._batched and not self._collates
        return Draw(self.dataset, self._seen(batches), self.sampler, takes_lists, self._workers)

    def _seen(self, batches: int | None) -> list[Any]:
        drawn = self._drawn[: self.batches][:batches]
        return [row for batch in drawn for row in batch] if self._batched else drawn

    def draws_as(self, other: "Read") -> bool:
        return self is other or self._seen(None) == other._seen(None)

    def repeats(self, batches: int | None) -> bool:
        return has_repeats(self._seen(batches)) or (self._missed > 0 and replaces(self.sampler))

    def rows(self, batches: int | None = None) -> int | None:
        draw = self.draw(batches)
        return len(draw.rows) if draw and self._batched else None

    def largest_batch(self) -> int:
        return max(map(len, self._drawn), default=0) if self._batched else 0

    def replays_reach(self, batches: int) -> bool:
        """Whether workers replay, and a stream of so many batches keeps more than one's."""
        return self.replays.found(self.ended) and batches * self.replays.workers != self.batches


class InnerLoaders:
    """The reads made for a stream: in this thread while `inside` is set, and in new threads."""

    def __init__(self) -> None:
        self.inside = False
        self._reads: list[Read] = []
        self._current: weakref.WeakKeyDictionary[Any, Read] = weakref.WeakKeyDictionary()
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self._ours = threading.current_thread()
        self._older: set[threading.Thread] = set()

    @property
    def reads(self) -> list[Read]:
        return self._reads if len(self._reads) <= _MOST_READS else []

    def behind(self, batches: int, rows: int | None, cut: bool) -> LoaderFacts:
        """Sum up, for a stream of so many batches and rows that the pass may have `cut` short."""
        sources = self._sources(batches, rows, cut)
        # A wrapper that makes other batches still passes on what its loaders drop or replay.
        suspects = sources or self.reads
        most = batches if cut else None
        replaying = [read.replays.workers for read in suspects if read.replays_reach(batches)]
        dropped = total_of(dropped_by(read.sampler) for read in suspects if read.ended)
        repeats = any(read.repeats(most) for read in suspects)
        found = LoaderFacts((), None, 0, dropped, max(replaying, default=0), repeats)
        draws = [draw for read in sources if (draw := read.draw(most))]
        if not sources or len(draws) < len(sources):
            return found._replace(dropped=None if dropped else dropped)
        counted = total_of(read.rows(most) for read in sources)
        room = batches * max(read.largest_batch() for read in sources)
        return found._replace(draws=draws, rows=counted, room=room, last_rows=sources[-1].last_rows)

    def _sources(self, batches: int, rows: int | None, cut: bool) -> list[Read]:
        """The reads that account for all of a stream's batches, or else for all of its rows."""
        indexed = [read for read in self.reads if read.indexed]
        for reads in (indexed, [read for read in self.reads if not read.indexed]):
            # A prefetcher that was cut short has read ahead.
            ahead = cut and len(reads) == 1 and reads[0].batches > batches
            if fitting := [read for read in reads if ahead or read.batches == batches]:
                # Of loaders that are read side by side, any may be the one that is scored.
                first = max(fitting, key=lambda read: read.ended)
                return [first] if all(first.draws_as(read) for read in fitting) else []
            if reads and sum(read.batches for read in reads) == batches:
                return reads
        return indexed if rows and total_of(read.rows() for read in indexed) == rows else []

    @contextmanager
    def patched(self) -> Iterator[None]:
        self._older = set(threading.enumerate())
        try:
            with observing(self):
                yield
        finally:
            for read in self.reads:
                self._note_generators(read.sampler)
                read.close()
            for generator, state in self._generators.values():
                generator.set_state(state)

    def _concerns_us(self) -> bool:
        # A loader's worker, forked during the pass, has this patch too.
        if torch.utils.data.get_worker_info() is not None:
            return False
        thread = threading.current_thread()
        return self.inside if thread is self._ours else thread not in self._older

    def begin(self, iterator: Any, loader: Any) -> None:
        self._current.pop(iterator, None)
        if self._concerns_us():
            self._note_generators(loader)

    def next_index(self, iterator: Any, draw: Callable[[], Any]) -> Any:
        indices = draw()
        if read := self._read_of(iterator):
            read.note_indices(indices)
        return indices

    def next_batch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        if (read := self._read_of(iterator)) is None:
            return fetch()
        try:
            batch = fetch()
        except StopIteration:
            read.ended = True
            raise
        read.note_batch(batch)
        return batch

    def _note_generators(self, holder: Any) -> None:
        for generator in generators_of(holder):
            self._generators.setdefault(id(generator), (generator, generator.get_state()))

    def _read_of(self, iterator: Any) -> Read | None:
        read = self._current.get(iterator)
        if read is None and len(self._reads) <= _MOST_READS and self._concerns_us():
            read = self._current[iterator] = Read(iterator)
            self._reads.append(read)
        return read
