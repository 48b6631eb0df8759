"""Shares of data that can only be read from start to end."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError, by_rank, name_ranks, odd_ranks
from ray_syncval._base.warn import warn
from ray_syncval._data import share as counting
from ray_syncval._data.copies import lasting_copy, yields_what_it_collates
from ray_syncval._data.coverage import Account, RowSample, verify_shares
from ray_syncval._data.observer import InnerLoaders, LoaderFacts
from ray_syncval._data.share import SPLIT, DataOptions, Gather, Origin, Share, Sources, owned, owner
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._tensors.batches import count_rows
from ray_syncval._tensors.checksums import Sketch, Sketcher, sketch, unlike_first, warn_if_blind

# "dealt": every rank reads all batches and scores some. "own": it scores all that it reads.
# "root": every rank could read everything, but in no fixed order, so rank 0 scores it alone.
Mode = Literal["dealt", "own", "root"]
_MODES = {"dealt": "a whole stream", "own": "presharded", "root": "a whole Ray Dataset"}
_END = object()
_SPLIT_WORKERS = (
    "Split the IterableDataset with torch.utils.data.get_worker_info(), or set num_workers to 0 "
    "or 1."
)
# A batch, after the number of its rows if its loader tells it.
_Counted = tuple[int | None, Any]


class _Reading(NamedTuple):
    """What one rank has read of a stream that all ranks hold."""

    values: Sketch
    batches: int
    rows: int | None  # Of the batches that it scored.
    loader_rows: int | None  # Of all batches, by the loaders behind the stream.
    room: int


class StreamShare(Share):
    def __init__(
        self,
        batches: Iterable[Any],
        layout: Layout,
        mode: Mode,
        sources: Sources,
        options: DataOptions,
        origin: Origin | None = None,
    ) -> None:
        self._batches = batches
        self._layout = layout
        self._mode = mode
        self._sources = sources
        self._options = options
        # A shard that our trainer split tells how, once its read begins.
        self._origins = [origin] if origin and origin.split != "equal" else []
        self._watch = InnerLoaders()
        self._values = Sketcher()  # Of all batches if they are dealt, and else of the first.
        self._behind = LoaderFacts()
        self._batch: Any = None
        self._collated: int | None = None  # The rows of that batch, if its loader counts them.
        self._count = 0
        self._rows: int | None = 0
        self._counted_by_loader = False
        self._is_split = mode == "own" and layout.dp_size > 1
        self._is_dealt = mode == "dealt" and layout.dp_size > 1
        self._needs_count = self._is_split or options.expected_rows is not None
        self._scores = self._deal()
        self._sample = RowSample(False)
        if isinstance(batches, DataLoader) and batches.drop_last and self._is_split:
            raise counting.drop_last_error()

    def _deal(self) -> Callable[[int], bool]:
        """Whether this rank scores the batch of a given number."""
        dp_rank, dp_size = (
            (self._layout.dp_rank, self._layout.dp_size) if self._is_dealt else (0, 1)
        )
        if not isinstance(self._batches, Sequence):
            return lambda number: owner(number, dp_size) == dp_rank
        count = len(range(len(self._batches))[: self._options.max_batches])
        mine = set(owned(count, dp_rank, dp_size))
        self.length = len(mine)
        # If it yields more than its length says, the rest must still be scored.
        return lambda number: number in mine or (number >= count and dp_rank == 0)

    def facts(self) -> dict[str, str]:
        facts = {SPLIT: _MODES[self._mode], **self._options.facts()}
        if self._mode == "dealt" and isinstance(self._batches, Sequence):
            facts["the number of batches"] = str(len(self._batches))
        return facts

    def __iter__(self) -> Iterator[tuple[BatchPosition, Any]]:
        if self._mode == "root" and self._layout.dp_rank:
            return
        lane = 0 if self._is_dealt else self._layout.dp_rank
        with closing(self._read()) as batches:
            for number, (rows, batch) in enumerate(batches):
                self._count, self._batch, self._collated = number + 1, batch, rows
                if self._is_dealt or (self._is_split and number == 0):
                    self._values.add(batch)
                self._sample.add(batch)
                if not self._scores(number):
                    continue
                if batch is not None:
                    yield BatchPosition((lane, number)), batch
                elif self._rows is not None:
                    self._rows += rows or 0

    def _read(self) -> Generator[_Counted, None, None]:
        batches, watch = self._readable(), self._watch
        if self._is_split:
            # Without a total to hold it against, the user is warned anyway.
            self._sample = RowSample(bool(self._options.expected_rows or self._stated_rows()))
        if type(batches) in (list, tuple):
            yield from ((None, batch) for batch in islice(batches, self._options.max_batches))
            return
        with ExitStack() as undo:
            origins = undo.enter_context(self._sources.recording_reads())
            undo.enter_context(watch.patched())
            watch.inside = True
            items = islice(batches, self._options.max_batches)
            while True:
                item: Any = next(items, _END)
                watch.inside = False  # A loader that `step` reads is not the data.
                while origins:
                    self._origins.append(origins.pop())
                    _refuse_loss(self._origins[-1], self._layout.dp_size)
                if item is _END:
                    return
                yield item if self._counted_by_loader else (None, item)
                watch.inside = True

    def _readable(self) -> Iterable[Any]:
        loader: Any = self._batches
        if not issubclass(type(loader), DataLoader) or not yields_what_it_collates(loader):
            return self._batches
        if loader.batch_sampler is None:
            return lasting_copy(loader)
        self._counted_by_loader = True
        return lasting_copy(loader, collate_fn=partial(_counted, loader.collate_fn))

    def count(self, target: Any) -> None:
        rows = self._collated
        if rows is None and self._needs_count:
            rows = count_rows(target, self._batch)
        self._rows = None if rows is None or self._rows is None else self._rows + rows

    def evidence(self) -> Any:
        """Also refuses what this rank can tell alone, which the exchange then raises on all."""
        cut = self._count == self._options.max_batches
        own_rows = None if self._is_dealt else self._rows
        behind = self._behind = self._watch.behind(self._count, own_rows, cut)
        if behind.replaying_workers:
            raise SetupError(
                f"The loader's {behind.replaying_workers} workers each yield the same rows, so "
                f"each row would count more than once. {_SPLIT_WORKERS}"
            )
        if self._mode != "own":
            values = self._values.result()
            return _Reading(values, self._count, self._rows, behind.rows, behind.room)
        if self._is_split and behind.dropped:
            raise counting.drop_last_error()
        if _was_padded(behind.rows, behind.room, self._rows):
            behind = self._behind = LoaderFacts()
        return Account(
            self._values.result(),
            sketch(self._batch) if self._is_split else Sketch(),
            self._sample.result(),
            self._count,
            self._rows if behind.rows is None else behind.rows,
            len(behind.draws),
            behind.repeats,
            self._rows,
            {origin.split for origin in self._origins} == {"exact"},
            self._stated_rows() if self._is_split else None,
            self._hint(),
            self._cut_off(),
        )

    def _cut_off(self) -> int:
        """The rows that a wrapper took from the last batch, if no others are missing."""
        behind, last = self._behind, count_rows(self._batch)
        if behind.rows is None or self._rows is None or behind.last_rows is None or last is None:
            return 0
        missing = behind.rows - self._rows
        return missing if 0 < missing == behind.last_rows - last else 0

    def _stated_rows(self) -> int | None:
        """The length of the IterableDataset of a loader that counts its rows."""
        loader: Any = self._batches
        with suppress(Exception):  # Many have a `__len__` that only raises.
            return len(loader.dataset) if self._counted_by_loader else None
        return None

    def _hint(self) -> str:
        if any(origin.split == "unknown" for origin in self._origins):
            return (
                " So does Ray Train: use SyncValTrainer with `exact_datasets`, or "
                "streaming_split(n, equal=False)."
            )
        drops = self._behind.dropped != 0
        return " A loader behind this data has drop_last=True: set it to False." if drops else ""

    def verify(self, evidence: Sequence[Any], gather: Gather) -> None:
        behind, dp_rank = self._behind, self._layout.dp_rank
        if self._mode == "own":
            verify_shares(evidence, behind.draws, gather, self._layout, self._options)
        else:
            self._verify_whole(evidence)
        if dp_rank == 0 and not self._is_split and behind.dropped != 0:
            rows = None if behind.rows is None else behind.rows + (behind.dropped or 0)
            counting.warn_of_drop_last(behind.dropped, rows)

    def _verify_whole(self, readings: Sequence[_Reading]) -> None:
        behind, dp_rank = self._behind, self._layout.dp_rank
        if self._is_dealt:
            _require_same_batches(readings)
            if dp_rank == 0:
                warn_if_blind(readings[0].values)
        total = counting.total_of(each.rows for each in readings)
        # Rank 0's count, so that all ranks come to the same verdict.
        root = readings[0]
        if root.loader_rows is not None and not _was_padded(root.loader_rows, root.room, total):
            total = root.loader_rows
        counting.check_total(total, None, self._options, dp_rank)
        if dp_rank == 0 and behind.repeats:
            counting.warn_of_repeats()
        elif dp_rank == 0 and getattr(self._batches, "num_workers", 0) > 1:
            stated = self._stated_rows()
            if stated is not None and total is not None and total > stated:
                warn(
                    f"The loader's workers gave {total} rows from a dataset whose length is "
                    f"{stated}, so rows may count more than once. {_SPLIT_WORKERS}",
                    name="repeated-rows",
                )


def _was_padded(drawn: int | None, room: int, scored: int | None) -> bool:
    """Whether a wrapper seems to have filled up short batches, past its loader's count."""
    return drawn is not None and scored is not None and drawn < scored <= room


def _counted(collate: Callable[[list[Any]], Any], rows: list[Any]) -> _Counted:
    return len(rows), collate(rows)


def _require_same_batches(readings: Sequence[_Reading]) -> None:
    topic = "the batches that they read"
    counts = [f"{each.batches} batches" for each in readings]
    if others := odd_ranks(counts):
        raise counting.disagreement(topic, by_rank(counts), others)
    if others := unlike_first([each.values for each in readings]):
        detail = f"on {name_ranks(others)} they hold other values than on rank 0, or another order"
        raise counting.disagreement(topic, detail, others)


def _refuse_loss(origin: Origin, size: int) -> None:
    """Refuse a Ray Dataset shard from which rows are missing."""
    if origin.drop_last:
        raise counting.drop_last_error()
    if origin.split == "equal" and size > 1:
        raise SetupError(
            f"The dataset {origin.name!r} is too large to be held for a pass, and Ray's equal "
            f"shards drop up to {size - 1} of its rows. To stream all of them, pass "
            f"exact_datasets=[{origin.name!r}] to SyncValTrainer."
        )
