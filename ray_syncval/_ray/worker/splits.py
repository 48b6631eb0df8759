"""The even split of a loop's own validation: every row once, in batches of nearly one size.

All ranks keep the same number of batches, so `len(loader)` stays true and nothing hangs. A rank
that has a row less than others lacks it in its last batch, which is where its padding was.
"""

import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from importlib import import_module
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _get_process_group_store
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._data.copies import copy_of
from ray_syncval._data.plan import batches_rows, iterates_as
from ray_syncval._tensors.batches import leaves, map_tensors

DROP_LAST = "has drop_last=True, which leaves {} out. Set drop_last=False."
TOO_FEW = "There are too few rows to give each rank its batches. Use larger batches."
_TOO_LATE = (
    "Its first batches were out before it showed that it validates. Put the whole loop over it "
    "under torch.no_grad()."
)


def even_sizes(rows: int, batches: int, ranks: int = 1) -> list[list[int]] | None:
    """The sizes of each rank's batches. None if one of them would be empty."""
    if rows < batches * ranks:
        return None
    most = -(-rows // ranks)
    sizes = [(most + number) // batches for number in range(batches)]
    short = [*sizes[:-1], sizes[-1] - 1]
    return [short if 0 < rows % ranks <= rank else sizes for rank in range(ranks)]


class Split:
    """This rank's part of one read. It has the usual batches until it is made even."""

    rank, ranks = 0, 1
    batches: int | None = None  # None until the end of a stream.
    rows: int | None = 0  # Those that reach the loop, if they can be counted.
    padding = 0  # The repeats at their end.
    excess = 0  # The rows that all ranks together usually read, less those in the set.
    divides = False  # Whether it is known that the rows divide by the ranks.
    unproved: tuple[int, int] | None = None
    sizes: Sequence[int] = ()  # Of its batches, once it is even.
    obstacle = _TOO_LATE  # Why it is not even, and what to do.
    batcher: Any = None  # A loader's batch sampler.
    has_repeated = False  # Whether a gather has needed a repeat of a row.

    @property
    def is_even(self) -> bool:
        return bool(self.sizes)

    def usual_sizes(self) -> Sequence[int]:
        """Of its usual batches without their repeats, if those are known."""
        return ()

    def can_wait(self) -> bool:
        """Whether enough batches are left to even out once the loop has had its first."""
        return False

    def make_even(self, done: int) -> bool:
        """Change the batches after the first `done`, if that can be done."""
        return False

    def next_index(self, sampler: Iterator[Any]) -> Any:
        return next(sampler)

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        return fetch()

    def fault(self) -> str | None:
        """What the loop must be told, if this read was for validation."""
        return None

    def may_be_short(self) -> bool:
        """Whether another rank may have read a row more."""
        return self.is_even and not self.divides


class Rest(list[Any]):
    """The batches that a read has left when it is made even. Loading them is no new read."""


def _takes_turns(sampler: Any) -> bool:
    """Whether it deals the rows to the ranks in turn, and pads the last round."""
    is_timms = is_instance(sampler, "timm.data.distributed_sampler", "OrderedDistributedSampler")
    return is_timms or iterates_as(sampler, DistributedSampler)


class LoaderSplit(Split):
    """A DataLoader whose batches are cut from a row of indices."""

    batches: int

    def __init__(self, loader: Any) -> None:
        self._loader = copy_of(loader)  # The original would keep its persistent workers alive.
        self.batcher = loader.batch_sampler
        self._drawn: list[Any] = []
        self._plan: Iterator[Any] | None = None
        self._rest: Iterator[Any] | None = None
        self._sampler: Iterator[Any] = iter(())
        self.batches = len(self.batcher)
        self._measure()
        self.divides = self._whole % self.ranks == 0

    def _measure(self) -> None:
        sampler, size = self.batcher.sampler, self.batcher.batch_size
        self._whole = named = own = len(sampler)
        if _takes_turns(sampler):
            self.rank, self.ranks = sampler.rank, sampler.num_replicas
            self._whole = len(sampler.dataset)
            own = min(named, len(range(self.rank, self._whole, self.ranks)))
        self.rows = min(named, self.batches * size)
        self.padding = max(self.rows - own, 0)
        self.excess = self.rows * self.ranks - self._whole

    def usual_sizes(self) -> Sequence[int]:
        own, size = (self.rows or 0) - self.padding, self._size()
        return [min(size, max(own - number * size, 0)) for number in range(self.batches)]

    def can_wait(self) -> bool:
        return self.batches > 2

    def make_even(self, done: int) -> bool:
        if self.batcher.drop_last or self.excess < 0 or done >= self.batches:
            return False
        left = self._whole - done * self._size() * self.ranks
        sizes = even_sizes(left, self.batches - done, self.ranks)
        # A loop that has never had a batch of one row may fail on it, in `squeeze` or batch norm.
        # Batches of two, though, have no other way to lose a repeat.
        allows_one = self._size() <= 2 or (self.rows or 0) % self._size() == 1
        if sizes is None or (1 in sizes[-1] and not allows_one):
            self.obstacle = self.obstacle if done else TOO_FEW
            return False
        self.sizes = [self._size()] * done + sizes[self.rank]
        self.rows, self.padding = sum(self.sizes), 0
        self._plan = self._cut(done, sizes)
        if done:  # The loader has asked for later batches already, so a copy loads them.
            # With a generator of its own, as the loop's random numbers must not move on.
            settings = {"generator": torch.Generator(), "persistent_workers": False}
            self._rest = iter(copy_of(self._loader, batch_sampler=Rest(self._plan), **settings))
        return True

    def _size(self) -> int:
        return int(self.batcher.batch_size)

    def _cut(self, done: int, sizes: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
        rows = chain.from_iterable(chain(self._drawn[done:], self._sampler))
        for size in sizes[self.rank]:
            yield list(islice(rows, size))

    def next_index(self, sampler: Iterator[Any]) -> Any:
        self._sampler = sampler
        if self._plan is not None:
            return next(self._plan)
        self._drawn.append(next(sampler))
        return self._drawn[-1]

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        return fetch() if self._rest is None else next(self._rest)

    def fault(self) -> str | None:
        if self.excess < 0:
            lost = f"{-self.excess} of its {self._whole} rows"
            return f"The loop validates on a loader that {DROP_LAST.format(lost)}"
        if self.is_even or not self.excess:
            return None
        cause = "Set drop_last=False." if self.batcher.drop_last else self.obstacle
        return (
            "The loop validates on a loader that repeats rows to make the ranks' shares equal: "
            f"{self._whole + self.excess} rows read, {self._whole} in the set. Unless the loop "
            f"cuts them off, they count twice. {cause}"
        )


class AccelerateSplit(LoaderSplit):
    """Accelerate deals consecutive batches to the ranks, and fills all of the last ones up.

    The even split is in the same order, so what the loop gathers is still in the set's.
    """

    def _measure(self) -> None:
        shard = self.batcher
        self.rank, self.ranks = shard.process_index, shard.num_processes
        self._whole, size = len(shard.batch_sampler.sampler), self._size()
        starts = range(self.rank * size, self._whole, self.ranks * size)[: self.batches]
        own = sum(min(size, self._whole - start) for start in starts)
        is_filled = shard.even_batches or shard.drop_last
        self.rows = self.batches * size if is_filled else own
        self.padding = self.rows - own
        self.excess = self.rows * self.ranks - self._whole if is_filled else 0

    def _size(self) -> int:
        return super()._size() // (self.ranks if self.batcher.split_batches else 1)

    def _can_list(self) -> bool:
        return iterates_as(self.batcher.batch_sampler.sampler, SequentialSampler)

    def can_wait(self) -> bool:
        return self.batches > 3 and self._can_list()  # Its loader is a batch ahead of the loop.

    def make_even(self, done: int) -> bool:
        can_cut = self.batcher.even_batches and (not done or self._can_list())
        if not (can_cut and super().make_even(done)):
            return False
        if (prepared := self.prepared()) is not None:
            prepared.remainder = 0  # Or `gather_for_metrics` would cut off rows that count.
        return True

    def prepared(self) -> Any:
        """Accelerate's loader around ours, while the loop reads it."""
        active = import_module("accelerate.state").GradientState().active_dataloader
        return active if getattr(active, "batch_sampler", None) is self.batcher else None

    def is_in_last_batch(self) -> bool:
        return bool(getattr(self.prepared(), "end_of_dataloader", False))

    def _cut(self, done: int, sizes: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
        rows = list(self.batcher.batch_sampler.sampler)
        start = done * self._size() * self.ranks
        for step in zip(*sizes, strict=True):
            own = start + sum(step[: self.rank])
            yield rows[own : own + step[self.rank]]
            start += sum(step)


class ForeignSplit(Split):
    """A distributed sampler of somebody's own. Where its padding is, if it has any, is unknown."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        self.rank, self.ranks = sampler.rank, sampler.num_replicas
        self.batcher = loader.batch_sampler
        self.batches, self.rows, self.divides = len(loader), len(sampler), True
        if getattr(self.batcher, "drop_last", False):
            self.rows -= self.rows % self.batcher.batch_size
        # A sampler that wraps another has that one's rows for its dataset.
        self.unproved = self.rows, len(getattr(sampler, "dataset", loader.dataset))


def split_of(loader: Any, *, is_prepared: bool) -> Split | None:
    """None for a loader that is not split between the ranks in a way that we know."""
    batcher = loader.batch_sampler
    if is_instance(batcher, "accelerate.data_loader", "BatchSamplerShard"):
        return AccelerateSplit(loader) if batches_rows(batcher.batch_sampler) else None
    sampler = loader.sampler if batcher is None else batcher.sampler
    # With one worker `prepare_data_loader` adds no sampler.
    is_alone = is_prepared and not (dist.is_initialized() and dist.get_world_size() > 1)
    is_plain = any(iterates_as(sampler, kind) for kind in (SequentialSampler, RandomSampler))
    if batches_rows(batcher) and (_takes_turns(sampler) or (is_alone and is_plain)):
        return LoaderSplit(loader)
    return ForeignSplit(loader, sampler) if getattr(sampler, "num_replicas", 1) > 1 else None


# A process group's gathers, under their names in all versions of torch.
_GATHERS = ("allgather", "_allgather_base", "all_gather_single", "gather")
_TICK_S = 0.5


def _padded(own: Tensor, shape: Sequence[int], outputs: Any, ranks: int) -> Tensor | None:
    """`own` in `shape`, if it lacks rows. The gather's `outputs` then grow to hold such tensors."""
    parts = [] if isinstance(outputs, Tensor) else [*leaves(outputs)]
    # Buffers of several shapes show that the loop has allowed for the difference.
    if len(shape) != own.ndim or len({each.shape for each in parts}) > 1:
        return None
    short = [dim for dim, length in enumerate(shape) if 0 < own.shape[dim] < length]
    if len(short) != 1:
        return None
    [dim] = short
    repeats = torch.arange(shape[dim], device=own.device).clamp(max=own.shape[dim] - 1)
    padded = own.index_select(dim, repeats)
    # The parts may be views of one tensor, with which the loop then goes on.
    whole = parts[0]._base if parts else outputs
    if isinstance(whole, Tensor) and whole.numel() == ranks * own.numel():
        grown, at = list(whole.shape), max(dim + whole.ndim - own.ndim, 0)
        grown[at] = grown[at] * shape[dim] // own.shape[dim]  # Stacked, joined or flat.
        whole.resize_(grown)
    offsets = [each.storage_offset() * padded.numel() // each.numel() for each in parts]
    for part, offset in zip(parts, offsets, strict=True):
        part.set_(part.untyped_storage(), offset, padded.shape, padded.stride())
    return padded


def _fill_padding(parts: Sequence[Tensor], short: Sequence[int], ranks: int) -> None:
    """The last `ranks` parts were padded from the shape `short`.

    A loop that joins the parts and cuts the end off loses rows of the last one. With those rows as
    the others' padding, it has every row once, and so has a loop that interleaves the parts.
    """
    last = parts[-1]
    dim = next(dim for dim, length in enumerate(short) if length != last.shape[dim])
    rows = last.narrow(dim, 0, short[dim]).split(last.shape[dim] - short[dim], dim)
    for part, row in zip(reversed(parts[-ranks:-1]), reversed(rows), strict=False):
        part.narrow(dim, short[dim], row.shape[dim]).copy_(row)


class PaddedGathers:
    """Puts the padding back where a loop gathers tensors that hold a value for each row.

    Those must have one shape on all ranks. So a group's first rank leaves its shape in the store,
    and a rank with a row less repeats one. The loop then cuts that repeat off, as it did the
    sampler's. The first rank never waits for the store, so it may validate alone.
    """

    def __init__(self) -> None:
        self.after: deque[Split] = deque(maxlen=16)  # The last reads since a training step.
        self._calls: Counter[str] = Counter()
        self._unposted: deque[tuple[Any, str, Sequence[int]]] = deque(maxlen=64)

    def follow(self, split: Split) -> None:
        if split not in self.after:
            self.after.append(split)

    def watching(self) -> AbstractContextManager[object]:
        names = [name for name in _GATHERS if hasattr(dist.ProcessGroup, name)]
        padding = {name: self._padding(getattr(dist.ProcessGroup, name)) for name in names}
        undo, over = ExitStack(), threading.Event()
        undo.enter_context(replaced(dist.ProcessGroup, **padding))
        undo.callback(over.set)
        threading.Thread(target=self._post_when_still, args=(over,), daemon=True).start()
        return undo

    def _post(self) -> None:
        while self._unposted:
            with suppress(IndexError, KeyError):  # The other thread has it, or its group is gone.
                group, key, shape = self._unposted.popleft()
                _get_process_group_store(group).set(key, json.dumps(shape))

    def _post_when_still(self, over: threading.Event) -> None:
        """A rank may be waiting after a read that the first rank has not made."""
        before = None
        while not over.wait(_TICK_S):
            with suppress(RuntimeError):  # A lost store is for the loop's own calls to report.
                if before == (before := dict(self._calls)):
                    self._post()

    def _padding(self, original: Any) -> Any:
        def gather(group: Any, *args: Any, **kwargs: Any) -> Any:
            self._calls[group.group_name] += 1
            if len(args) < 2:
                return original(group, *args, **kwargs)
            outputs, given, *rest = args
            own = given if isinstance(given, Tensor) else given[0]
            key = f"syncval/gather/{self._calls[group.group_name]}"
            if group.rank() == 0:
                self._unposted.append((group, key, own.shape))
                if not all(each.divides for each in self.after):
                    self._post()
            if not self._may_hold_rows(own):
                return original(group, *args, **kwargs)
            store = _get_process_group_store(group)
            shape = json.loads(store.get(key)) if group.rank() else own.shape
            if (padded := _padded(own, shape, outputs, group.size())) is not None:
                self.after[-1].has_repeated = True
                given = padded if given is own else [padded]
                store.set(f"{key}/short", json.dumps(own.shape))
                store.add(f"{key}/ranks", 1)
            work = original(group, outputs, given, *rest, **kwargs)
            if group.size() > 2 and (parts := [*leaves(outputs)]):
                if work is not None:
                    work.wait()
                parts[-1].flatten()[:1].cpu()  # NCCL only queues the work.
                if (ranks := store.add(f"{key}/ranks", 0)) > 1:
                    with torch.inference_mode():
                        parts = parts if len(parts) > 1 else [*parts[0].view(-1, *shape)]
                        _fill_padding(parts, json.loads(store.get(f"{key}/short")), ranks)
            return work

        return gather

    def _may_hold_rows(self, tensor: Tensor) -> bool:
        """Whether it may be of a last batch, of a read or of all of them, and so too short."""
        if not (short := [each for each in self.after if each.may_be_short()]):
            return False
        rows = [each.rows or 0 for each in self.after]
        counts = [*(each.sizes[-1] for each in short), *rows, sum(rows)]
        return any(count and length % count == 0 for count in counts for length in tensor.shape)

    def in_accelerate(self) -> AbstractContextManager[None]:
        """A block in which Accelerate's `gather` leaves that repeat out."""
        accelerator_class = import_module("accelerate").Accelerator
        original, for_metrics = accelerator_class.gather, accelerator_class.gather_for_metrics

        def trimmed(accelerator: Any, own: Tensor) -> Tensor:
            whole: Tensor = original(accelerator, own)
            if own.ndim == 0:
                return whole
            lengths = original(accelerator, torch.tensor([len(own)], device=own.device)).tolist()
            parts = whole.tensor_split(len(lengths))
            return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

        def splits() -> Iterator[AccelerateSplit]:
            return (each for each in self.after if isinstance(each, AccelerateSplit))

        def gather(accelerator: Any, tensor: Any) -> Any:
            if any(split.may_be_short() for split in splits()):
                return map_tensors(tensor, partial(trimmed, accelerator))
            return original(accelerator, tensor)

        def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
            for split in filter(AccelerateSplit.is_in_last_batch, splits()):
                split.excess = min(split.excess, 0)  # It cuts the padding off.
            return for_metrics(*args, **kwargs)

        return replaced(accelerator_class, gather=gather, gather_for_metrics=gather_for_metrics)
