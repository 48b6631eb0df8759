"""Tells which of a loop's reads validate, and has those split evenly.

Training must never change, so a read keeps its usual batches until something shows that it
validates: gradients that are off when it begins, or a batch that a model ran on without them.
Before the first step that is not enough, as loops then work out features to train on.
"""

import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import ray.train
import torch
from ray.data import DataIterator
from ray.data.iterator import _IterableFromIterator
from ray.train.torch.train_loop_utils import _WrappedDataLoader
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ray_syncval._base.libraries import replaced, while_imported
from ray_syncval._base.warn import Caveat, warn
from ray_syncval._data.observer import blocks_left_alone, observing, samplers_left_alone
from ray_syncval._data.plan import shuffles
from ray_syncval._data.share import Origin
from ray_syncval._ray.context import ORIGIN_MARK, RaySources
from ray_syncval._ray.worker.own_scores import BatchNumbers
from ray_syncval._ray.worker.shards import Shard, ShardSplit
from ray_syncval._ray.worker.splits import PaddedGathers, Rest, Split, split_of
from ray_syncval._validation.run import in_pass

# A loop may validate many times between two reports. Only the last reads are judged.
_MOST_READS = 16
_HELD_OUT = re.compile(r"(?<![a-z])(e?val|test|dev(?![a-z])|h[eo]ld)", re.IGNORECASE)
_BEFORE_TRAINING = (
    "It was read before any training, as data to train on may be. If it is for validation, call "
    "`eval()` on the model from `prepare_model` first, and do not shuffle it."
)
_TRAINED_ON = "The loop also trains on it, so it keeps its batches. Validate on other data."


class Read(NamedTuple):
    """A validation read that one rank has finished."""

    rank: int  # The sampler's, which may count only the data-parallel ranks.
    ranks: int
    fault: str | None
    unproved: tuple[int, int] | None  # Its rows and the set's, if only all ranks together can tell.


def split_faults(reads: Sequence[Sequence[Read]]) -> list[Caveat]:
    """`reads` has one entry for each rank."""
    every = [read for own in reads for read in own]
    faults = [read.fault for read in every if read.fault]
    if every and len({read.rank for read in every}) < min(read.ranks for read in every):
        faults.append(
            "The loop validates on some ranks only, with a loader that gives each rank a part of "
            "the rows. Validate on all ranks, or leave that loader unprepared."
        )
    for whole in {read.unproved[1] for read in every if read.unproved}:
        shares = {r.rank: r.unproved[0] for r in every if r.unproved and r.unproved[1] == whole}
        if (rows := sum(shares.values())) != whole:
            faults.append(
                f"The loop validates with a sampler whose shares cannot be made even: {rows} rows "
                f"read, {whole} in the set. Use a plain loader with `prepare_data_loader`."
            )
    return [Caveat("inexact-validation", fault) for fault in dict.fromkeys(faults)]


@dataclass
class _Use:
    """What the loop has done with one loader or dataset."""

    looks_held_out: bool  # It is not shuffled, or is not named for training.
    trains: bool = False
    validated_without_gradients: bool = False  # From the start of a read.
    # For the reads that began with gradients on and validated: were the models in eval mode?
    validated_in: set[bool] = field(default_factory=set)


@dataclass(eq=False)
class _Reading:
    """One run through it."""

    use: _Use
    split: Split
    steps: int  # The optimizer steps before it.
    in_eval_mode: bool
    may_feed_training: bool  # Then it keeps its batches, even without gradients.
    validates: bool = False
    is_likely: bool = False  # It validates, unless its first batch has a `backward`.
    fetched: int = 0
    model: nn.Module | None = None  # The first that ran.
    numbers: BatchNumbers = field(default_factory=BatchNumbers)
    thread: int = field(default_factory=threading.get_ident)
    # Counts this thread's autograd nodes, so it stands still while nothing can be trained.
    nodes: int = field(default_factory=lambda: torch.autograd._get_sequence_nr())


class OwnReads:
    """`on_read` gets the rows, the padding and the model of each validation read at its end."""

    def __init__(
        self,
        models: Iterable[nn.Module],
        sources: RaySources,
        on_read: Callable[[int, int, nn.Module | None], None],
        *,
        exact: bool,
    ) -> None:
        self.epochs: Counter[str] = Counter()  # The reads of each split dataset that have begun.
        self._models = models
        self._sources = sources
        self._on_read = on_read
        self._exact = exact
        self._accelerates_models: WeakSet[nn.Module] = WeakSet()
        self._prepared: WeakSet[Any] = WeakSet()
        self._loaders: WeakKeyDictionary[Any, _Use] = WeakKeyDictionary()
        self._shards: dict[str, tuple[Shard, _Use]] = {}
        self._readings: WeakKeyDictionary[Any, _Reading] = WeakKeyDictionary()
        self._latest: _Reading | None = None  # What a model runs on is put down to this one.
        self._hooks = ExitStack()
        self._is_compiled = False
        self._gathers = PaddedGathers()
        self._finished: deque[tuple[_Use, Split]] = deque(maxlen=_MOST_READS)
        self._numbers: deque[BatchNumbers] = deque(maxlen=_MOST_READS)
        self._steps = 0
        self._trains_on_shuffled = False
        self._has_other_data = False  # Than what it trains on.

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.push(self._hooks)
            undo.enter_context(register_optimizer_step_post_hook(self._on_step))
            undo.enter_context(observing(self))
            undo.enter_context(self._in_rays_loader())
            undo.enter_context(self._in_rays_shards())
            undo.enter_context(self._gathers.watching())
            undo.enter_context(while_imported("accelerate", self._gathers.in_accelerate))
            undo.enter_context(while_imported("accelerate", self._in_accelerate))
            yield

    def take(self) -> list[Read]:
        """The validation reads that this rank has finished since the last call."""
        self._turn_away()
        taken = [
            Read(split.rank, split.ranks, split.fault(), split.unproved)
            for use, split in self._finished
            if not (use.trains and self._has_other_data)
        ]
        self._finished.clear()
        return taken

    def settle(self) -> Iterable[BatchNumbers]:
        """The loop is scoring, so a read that has had its last batch is over.

        Returns the numbers of the last reads.
        """
        if (reading := self._latest) and reading.fetched == reading.split.batches:
            self._turn_away()
        return self._numbers

    # Which reads validate.

    def _may_validate(self, use: _Use) -> bool:
        self._has_other_data |= self._steps > 0 and not use.trains
        return not (use.trains and (self._has_other_data or torch.is_grad_enabled()))

    def _start(self, use: _Use, split: Split, *, is_named: bool = False) -> _Reading:
        models = [*self._models, *self._accelerates_models]
        modes = [m.training for model in models for m in model.modules() if _is_trainable(m)]
        in_eval_mode = bool(modes) and not any(modes)
        is_early = not (self._steps or is_named or (in_eval_mode and use.looks_held_out))
        reading = _Reading(use, split, self._steps, in_eval_mode, is_early or use.trains)
        if torch.is_grad_enabled():
            # Models are trained in eval mode too, so the data must also stand out from the rest,
            # in a loop that has shown no other way to validate.
            is_told_apart = any(each.validated_without_gradients for each in self._loaders.values())
            stands_out = use.looks_held_out and self._trains_on_shuffled and not is_told_apart
            has_validated = in_eval_mode in use.validated_in
            reading.is_likely = in_eval_mode and (is_named or stands_out)
            can_wait = split.can_wait() and not self._is_compiled  # Or no batch would be seen.
            validates = has_validated or (reading.is_likely and not can_wait)
        else:
            # Shuffled data is also read for its statistics, or for those of batch norm.
            is_harmless = self._steps > 0 and not any(map(_changes_by_running, models))
            validates = use.looks_held_out or in_eval_mode or is_harmless
            use.validated_without_gradients |= validates
        if validates:
            self._accept(reading, done=0)
        if validates or self._steps or use.looks_held_out or in_eval_mode:
            self._listen(reading)
        self._latest = reading
        return reading

    def _has_validated(self, reading: _Reading, *, is_over: bool = False) -> bool:
        """Whether the batches so far show that a read validates, which its start did not."""
        model = reading.model
        if reading.validates:
            return False
        if reading.is_likely and (model is not None or self._is_compiled):
            return True
        if model is None or reading.thread != threading.get_ident():
            return False
        if torch.autograd._get_sequence_nr() != reading.nodes:
            # Some loops never turn gradients off. Only a whole read without a step shows that.
            return is_over and reading.steps > 0 and not model.training
        if not reading.steps:
            return not model.training
        return reading.use.looks_held_out or not _changes_by_running(model)

    def _accept(self, reading: _Reading, done: int) -> bool:
        """Returns whether the batches after the first `done` have changed."""
        reading.validates = True
        if done and reading.steps:
            reading.use.validated_in.add(reading.in_eval_mode)
        if not self._exact:
            reading.split.obstacle = "Leave `exact_validation` on."
        elif reading.may_feed_training:
            reading.split.obstacle = _TRAINED_ON if reading.use.trains else _BEFORE_TRAINING
        elif reading.split.make_even(done):
            reading.fetched = done
            return True
        if reading.fetched == reading.split.batches:
            self._finish(reading)
        return False

    def _before_batch(self, reading: _Reading | None) -> None:
        if reading is not self._latest:
            self._turn_away()
        elif reading and reading.fetched and self._has_validated(reading):
            self._accept(reading, reading.fetched)
        spans_a_step = reading is not None and reading.steps != self._steps
        if reading and spans_a_step and (torch.is_grad_enabled() or reading.may_feed_training):
            self._mark_training(reading)

    def _after_batch(self, reading: _Reading) -> None:
        reading.fetched += 1
        if reading.fetched == reading.split.batches:
            self._at_end(reading)

    def _at_end(self, reading: _Reading) -> None:
        self._gathers.follow(reading.split)
        if reading.validates:
            self._finish(reading)

    def _finish(self, reading: _Reading) -> None:
        use, split = reading.use, reading.split
        if not use.trains or (reading.in_eval_mode and reading.steps == self._steps):
            self._finished.append((use, split))
        if not use.trains and split.rows is not None:
            reading.numbers.sizes = split.sizes or split.usual_sizes()
            self._numbers.append(reading.numbers)
            model = None if reading.may_feed_training else reading.model
            self._on_read(split.rows, split.padding, model)

    def _turn_away(self) -> None:
        """The loop has gone on from the latest read to something else."""
        reading, self._latest = self._latest, None
        self._hooks.close()
        is_over = reading is not None and reading.fetched == reading.split.batches
        if reading and is_over and self._has_validated(reading, is_over=True):
            self._accept(reading, reading.fetched)

    def _on_step(self, *_: object) -> None:
        self._steps += 1
        self._gathers.after.clear()
        if (reading := self._latest) is not None:
            self._latest = None
            self._hooks.close()
            if not reading.validates:
                self._mark_training(reading)

    def _mark_training(self, reading: _Reading) -> None:
        if reading.split.is_even and not reading.use.trains:
            warn(
                "The loop has trained on data that it began to read as if to validate, and so had "
                "even batches for one epoch. To keep the usual ones, pass exact_validation=False."
            )
        reading.use.trains = True
        self._trains_on_shuffled |= not (reading.use.looks_held_out or reading.in_eval_mode)

    def _listen(self, reading: _Reading) -> None:
        """Note the loop's numbers, and its first model. One without parameters is a transform."""

        def note(module: nn.Module, _: object) -> None:
            if torch.compiler.is_compiling():
                self._is_compiled = True  # The code would be compiled anew for each later hook.
            elif next(module.parameters(), None) is not None:
                reading.model = module
                hook.remove()

        def backward(*args: Any, original: Any = torch.autograd.backward, **kwargs: Any) -> Any:
            reading.is_likely = False
            return original(*args, **kwargs)

        self._hooks.enter_context(reading.numbers.watching())
        if reading.is_likely and not reading.validates:
            self._hooks.enter_context(replaced(torch.autograd, backward=backward))
        if not self._is_compiled:
            hook = self._hooks.enter_context(register_module_forward_pre_hook(note))
            # Or a compiled model would warn the user of our hook.
            self._hooks.enter_context(replaced(nn.modules.module, _has_any_global_hook=bool))

    # DataLoaders. The first three methods are an `Observer`'s.

    def begin(self, iterator: Any, loader: Any) -> None:
        if isinstance(loader.batch_sampler, Rest):
            return
        self._readings.pop(iterator, None)
        self._turn_away()
        split = None
        with suppress(Exception):  # Somebody's loader may be anything, and must still work.
            use = self._loaders.setdefault(loader, _Use(not shuffles(loader)))
            is_left = blocks_left_alone or in_pass() or loader.batch_sampler in samplers_left_alone
            if self._may_validate(use) and not is_left:
                split = split_of(loader, is_prepared=loader in self._prepared)
            # As in PyTorch's ImageNet example, a second loader may hold what the first dropped.
            for _, last in self._finished:
                if last.excess < 0 and last.excess == -len(loader.sampler):
                    last.excess = 0
        if split is not None:
            self._readings[iterator] = self._start(use, split)

    def next_index(self, iterator: Any, draw: Callable[[], Any]) -> Any:
        reading = self._readings.get(iterator)
        return reading.split.next_index(iterator._sampler_iter) if reading else draw()

    def next_batch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        reading = self._readings.get(iterator)
        if not isinstance(iterator._index_sampler, Rest):
            self._before_batch(reading)
        if reading is None:
            return fetch()
        batch = reading.split.next_batch(fetch)
        self._after_batch(reading)
        return batch

    def _in_rays_loader(self) -> AbstractContextManager[None]:
        """What `prepare_data_loader` returns holds one batch that the loop has yet to see."""
        start, advance = _WrappedDataLoader.__init__, _WrappedDataLoader.__next__

        def __init__(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            start(wrapper, *args, **kwargs)
            self._prepared.add(wrapper._dataloader)

        def __next__(wrapper: Any) -> Any:
            reading = self._latest
            is_own = reading and reading.split.batcher is getattr(wrapper, "batch_sampler", False)
            if reading and is_own and self._has_validated(reading):
                done = reading.fetched - (wrapper.next_batch is not None)
                if done and self._accept(reading, done):
                    wrapper._prefetch_next_batch()
            return advance(wrapper)

        return replaced(_WrappedDataLoader, __init__=__init__, __next__=__next__)

    def _in_accelerate(self) -> AbstractContextManager[None]:
        accelerator = import_module("accelerate").Accelerator
        original = accelerator.prepare_model

        def prepare_model(*args: Any, **kwargs: Any) -> Any:
            self._accelerates_models.add(model := original(*args, **kwargs))
            return model

        return replaced(accelerator, prepare_model=prepare_model)

    # Ray Datasets.

    def mark(self, shard: Any, origin: Origin) -> None:
        """Make a shard and its batches tell their origin."""
        setattr(shard, ORIGIN_MARK, origin)
        use = _Use("train" not in origin.name.lower())
        self._shards.setdefault(origin.name, (Shard(shard, origin), use))

    def _in_rays_shards(self) -> AbstractContextManager[None]:
        original = DataIterator._iter_batches

        def _iter_batches(shard: Any, **options: Any) -> Any:
            batches: Any = original(shard, **options)
            if (origin := vars(shard).get(ORIGIN_MARK)) is not None:
                origin = replace(origin, drop_last=bool(options.get("drop_last")))
                context = ray.train.get_context()
                place = context.get_world_rank(), context.get_world_size()
                calls = batches.__iter__, original
                new = partial(ShardSplit, self._shards[origin.name][0], options, *calls, *place)
                batches = _IterableFromIterator(lambda: self._read_shard(origin, new()))
                setattr(batches, ORIGIN_MARK, origin)
            return batches

        return replaced(DataIterator, _iter_batches=_iter_batches)

    def _read_shard(self, origin: Origin, split: ShardSplit) -> Iterator[Any]:
        self._turn_away()
        use = self._shards[origin.name][1]
        self.epochs[origin.name] += origin.split != "whole"
        if in_pass() or blocks_left_alone:
            is_lossless = in_pass() or blocks_left_alone[-1]
            if is_lossless and origin.split == "equal" and not origin.drop_last:
                is_whole = split.divides or split.make_lossless()
                origin = replace(origin, split="exact") if is_whole else origin
            self._sources.note_read(origin)
            yield from split.read()
            return
        if not self._may_validate(use) or origin.split == "whole":
            yield from split.usual()
            return
        reading = self._start(use, split, is_named=bool(_HELD_OUT.search(origin.name)))
        if split.is_even:  # From the start, as a stream does not tell which batch is its last.
            self._gathers.follow(split)
        for batch in split.read():
            reading.fetched += 1
            yield batch
            self._before_batch(reading)
        split.batches = reading.fetched
        self._at_end(reading)


def _is_trainable(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters(recurse=False))


def _changes_by_running(model: nn.Module) -> bool:
    """Whether other batches would leave it other statistics, or training other random numbers."""
    return any(m.training and isinstance(m, _BatchNorm | _DropoutNd) for m in model.modules())
