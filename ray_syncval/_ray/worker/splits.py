"""The even split of a loop's own validation: every row once, in batches of nearly one size.

All ranks keep the same number of batches, so `len(loader)` stays true and nothing hangs. A rank
that has a row less than others lacks it in its last batch, which is where its padding was.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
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
from ray_syncval._data.observer import left_alone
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
    divides = False  # Whether it is known that the rows divide by the ranks.
    unproved: tuple[int, int] | None = None
    sizes: Sequence[int] = ()  # Of its batches, once it is even.
    obstacle = _TOO_LATE  # Why it is not even, and what to do.
    batcher: Any = None  # A loader's batch sampler.
    has_repeated = False  # Whether a gather has needed a repeat of a row.

    @property
    def is_even(self) -> bool:
        return bool(self.sizes)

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
        if iterates_as(sampler, DistributedSampler):
            self.rank, self.ranks = sampler.rank, sampler.num_replicas
            self._whole = len(sampler.dataset)
            own = min(named, len(range(self.rank, self._whole, self.ranks)))
        self.rows = min(named, self.batches * size)
        self.padding = max(self.rows - own, 0)
        self._read = self.rows * self.ranks

    def make_even(self, done: int) -> bool:
        if self.batcher.drop_last or self._read < self._whole or done >= self.batches:
            return False
        left = self._whole - done * self._size() * self.ranks
        sizes = even_sizes(left, self.batches - done, self.ranks)
        # A loop that has never had a batch of one row may fail on it, in `squeeze` or batch norm.
        # Batches of two, though, have no other way to lose a repeat.
        allows_one = self._size() <= 2 or self._read // self.ranks % self._size() == 1
        if sizes is None or (1 in sizes[-1] and not allows_one):
            self.obstacle = self.obstacle if done else TOO_FEW
            return False
        self.sizes, self.padding = sizes[self.rank], 0
        self.rows = done * self._size() + sum(self.sizes)
        self._plan = self._cut(done, sizes)
        if done:  # The loader has asked for later batches already, so a copy loads them.
            # With a generator of its own, as the loop's random numbers must not move on.
            settings = {"generator": torch.Generator(), "persistent_workers": False}
            with left_alone():
                self._rest = iter(copy_of(self._loader, batch_sampler=[*self._plan], **settings))
        return True

    def _size(self) -> int:
        return int(self.batcher.batch_size)

    def _cut(self, done: int, sizes: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
        rows = chain.from_iterable(chain(self._drawn[done:], self._sampler))
        for size in self.sizes:
            yield list(islice(rows, size))

    def next_index(self, sampler: Iterator[Any]) -> Any:
        self._sampler = sampler
        if self._plan is not None:
            return next(self._plan)
        self._drawn.append(next(sampler))
        return self._drawn[-1]

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        if self._rest is None:
            return fetch()
        with left_alone():
            return next(self._rest)

    def fault(self) -> str | None:
        if self._read < self._whole:
            lost = f"{self._whole - self._read} of its {self._whole} rows"
            return f"The loop validates on a loader that {DROP_LAST.format(lost)}"
        if self.is_even or self._read == self._whole:
            return None
        cause = "Set drop_last=False." if self.batcher.drop_last else self.obstacle
        return (
            "The loop validates on a loader that repeats rows to make the ranks' shares equal: "
            f"{self._read} rows read, {self._whole} in the set. Unless the loop cuts them off, "
            f"they count twice. {cause}"
        )


class AccelerateSplit(LoaderSplit):
    """Accelerate deals consecutive batches to the ranks, and fills all of the last ones up.

    The even split is in the same order, so what the loop gathers is still in the set's.
    """

    is_trimmed = False  # Whether `gather_for_metrics` has cut the padding off.

    def _measure(self) -> None:
        shard = self.batcher
        self.rank, self.ranks = shard.process_index, shard.num_processes
        self._whole, size = len(shard.batch_sampler.sampler), self._size()
        starts = range(self.rank * size, self._whole, self.ranks * size)[: self.batches]
        own = sum(min(size, self._whole - start) for start in starts)
        is_filled = shard.even_batches or shard.drop_last
        self.rows = self.batches * size if is_filled else own
        self.padding = self.rows - own
        self._read = self.rows * self.ranks if is_filled else self._whole

    def _size(self) -> int:
        return super()._size() // (self.ranks if self.batcher.split_batches else 1)

    def make_even(self, done: int) -> bool:
        shard = self.batcher
        can_list = not done or iterates_as(shard.batch_sampler.sampler, SequentialSampler)
        if not (shard.even_batches and can_list and super().make_even(done)):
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

    def fault(self) -> str | None:
        return None if self.is_trimmed and self._read > self._whole else super().fault()


class ForeignSplit(Split):
    """A distributed sampler of somebody's own. Where its padding is, if it has any, is unknown."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        self.rank, self.ranks, self.batcher = (
            sampler.rank,
            sampler.num_replicas,
            loader.batch_sampler,
        )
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
    kinds = [DistributedSampler, *([SequentialSampler, RandomSampler] if is_alone else [])]
    if batches_rows(batcher) and any(iterates_as(sampler, kind) for kind in kinds):
        return LoaderSplit(loader)
    return ForeignSplit(loader, sampler) if getattr(sampler, "num_replicas", 1) > 1 else None


# A process group's gathers, under their names in all versions of torch.
_GATHERS = ("allgather", "_allgather_base", "all_gather_single", "gather")
# The first rank may take a step alone, as to calibrate, so it goes on for this many gathers.
_GRACE = 256


def _make_room(outputs: Any, own: Tensor, padded: Tensor, ranks: int) -> None:
    """Grow the buffers of a gather, which the loop has made for tensors like `own`."""
    parts = [] if isinstance(outputs, Tensor) else [*leaves(outputs)]
    # The parts may be views of one tensor, with which the loop then goes on.
    whole = parts[0]._base if parts else outputs
    if isinstance(whole, Tensor) and whole.numel() == ranks * own.numel():
        dim = next(dim for dim, length in enumerate(own.shape) if length != padded.shape[dim])
        grown, at = list(whole.shape), max(dim + whole.ndim - own.ndim, 0)
        grown[at] = grown[at] * padded.shape[dim] // own.shape[dim]  # Stacked, joined or flat.
        whole.resize_(grown)
    offsets = [each.storage_offset() * padded.numel() // each.numel() for each in parts]
    for part, offset in zip(parts, offsets, strict=True):
        part.set_(part.untyped_storage(), offset, padded.shape, padded.stride())


class PaddedGathers:
    """Puts the padding back where a loop gathers tensors that hold a value for each row.

    Those must have one shape on all ranks. So from the last batch of a read that does not divide,
    a group's first rank leaves its shape in the store, and a rank with a row less repeats its last.
    The loop then cuts that repeat off, as it did the sampler's. The first rank never waits, so it
    may validate alone.
    """

    def __init__(self) -> None:
        self.after: deque[Split] = deque(maxlen=16)  # The last reads since a training step.
        self._calls: Counter[str] = Counter()
        self._grace = 0

    def follow(self, split: Split) -> None:
        if split not in self.after:
            self.after.append(split)

    def watching(self) -> AbstractContextManager[None]:
        names = [name for name in _GATHERS if hasattr(dist.ProcessGroup, name)]
        padding = {name: self._padding(getattr(dist.ProcessGroup, name)) for name in names}
        return replaced(dist.ProcessGroup, **padding)

    def _padding(self, original: Any) -> Any:
        def gather(group: Any, *args: Any, **kwargs: Any) -> Any:
            self._calls[group.group_name] += 1
            self._grace = self._grace - 1 if all(each.divides for each in self.after) else _GRACE
            if len(args) > 1 and self._grace > 0:
                args = (args[0], self._fitted(group, args[0], args[1]), *args[2:])
            return original(group, *args, **kwargs)

        return gather

    def _fitted(self, group: Any, outputs: Any, given: Any) -> Any:
        """`given` in the first rank's shape, with room for that made in `outputs`."""
        [own], key = leaves(given), f"syncval/gather/{self._calls[group.group_name]}"
        if group.rank() == 0:
            _get_process_group_store(group).set(key, json.dumps(own.shape))
        if group.rank() == 0 or not self._may_hold_rows(own):
            return given
        shape, buffers = json.loads(_get_process_group_store(group).get(key)), [*leaves(outputs)]
        # Buffers of several shapes show that the loop has allowed for the difference.
        if len(shape) != own.ndim or len({each.shape for each in buffers}) > 1:
            return given
        short = [dim for dim, length in enumerate(shape) if 0 < own.shape[dim] < length]
        if len(short) != 1:
            return given
        [dim], self.after[-1].has_repeated = short, True
        repeats = torch.arange(shape[dim], device=own.device).clamp(max=own.shape[dim] - 1)
        padded = own.index_select(dim, repeats)
        _make_room(outputs, own, padded, group.size())
        return padded if isinstance(given, Tensor) else [padded]

    def _may_hold_rows(self, tensor: Tensor) -> bool:
        """Whether it may be of a last batch, of a read or of all of them, and so too short."""
        if not (short := [each for each in self.after if each.may_be_short()]):
            return False
        rows = [each.rows or 0 for each in self.after]
        counts = [*(each.sizes[-1] for each in short), *rows, sum(rows)]
        return any(count and length % count == 0 for count in counts for length in tensor.shape)

    def in_accelerate(self) -> AbstractContextManager[None]:
        """A block in which Accelerate's `gather` leaves that repeat out of a last batch."""
        accelerator_class = import_module("accelerate").Accelerator
        original, for_metrics = accelerator_class.gather, accelerator_class.gather_for_metrics

        def trimmed(accelerator: Any, own: Tensor) -> Tensor:
            whole: Tensor = original(accelerator, own)
            if own.ndim == 0:
                return whole
            lengths = original(accelerator, torch.tensor([len(own)], device=own.device)).tolist()
            parts = whole.tensor_split(len(lengths))
            return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

        def in_last_batch() -> Iterator[AccelerateSplit]:
            return (
                s for s in self.after if isinstance(s, AccelerateSplit) and s.is_in_last_batch()
            )

        def gather(accelerator: Any, tensor: Any) -> Any:
            if any(split.may_be_short() for split in in_last_batch()):
                return map_tensors(tensor, partial(trimmed, accelerator))
            return original(accelerator, tensor)

        def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
            for split in in_last_batch():
                split.is_trimmed = True
            return for_metrics(*args, **kwargs)

        return replaced(accelerator_class, gather=gather, gather_for_metrics=gather_for_metrics)
