"""Runs the model over this rank's batches."""

import copy
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError
from ray_syncval._data.share import Share
from ray_syncval._data.tracing import BatchLists, StepTracer
from ray_syncval._distributed.exchange import Exchange, too_large
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._tensors.batches import leaves, to_device
from ray_syncval._validation.collective_guard import Guard
from ray_syncval._validation.model import Model


class PassObserver(Protocol):
    """Is called on every rank, for one set after another."""

    def start(self, scorer: Scorer, share: Share) -> None:
        """Before a set's first batch. An exception fails the pass on all ranks."""

    def batch(self, position: BatchPosition, output: Any, target: Any) -> None:
        """After the metrics took a batch. Each batch comes once, on one rank."""

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        """After a set was scored. Its name is None if it is the only one.

        Every rank must use the exchange alike, and may raise only through it.
        """


_QUIET_S = 10.0
# A log has no cursor to move, so there the bar is a whole line, and a rare one.
_LINE_EVERY_S = 30.0


class Progress:
    def __init__(self, total: int | None, shown: bool) -> None:
        self._total = total
        self._next = _QUIET_S if shown else float("inf")
        self._terminal = shown and sys.stderr is not None and sys.stderr.isatty()
        self._drawn = False
        self._start = time.monotonic()

    def update(self, done: int) -> None:
        if (elapsed := time.monotonic() - self._start) >= self._next:
            self._next = elapsed + (0 if self._terminal else _LINE_EVERY_S)
            self._draw(done, "" if self._terminal else "\n")

    def close(self, done: int) -> None:
        if self._drawn:
            self._draw(done, "\n")

    def _draw(self, done: int, end: str) -> None:
        from tqdm import tqdm

        elapsed = time.monotonic() - self._start
        bar = tqdm.format_meter(
            done, self._total or 0, elapsed, 79, "validate (rank 0)", not self._terminal, "batch"
        )
        sys.stderr.write(("\r" if self._terminal else "") + bar + end)
        sys.stderr.flush()
        self._drawn = True


Step = Callable[[Any, Any], Any]
Batches = Iterator[tuple[BatchPosition, Any]]
# How often a working rank looks for another rank's failure.
_LOOK_EVERY_S = 0.25
_PAIR = (list, tuple)


def default_step(model: Any, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, _PAIR) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, _PAIR) else ""
        raise SetupError(
            f"A batch is a {type(batch).__name__}{size}, not (inputs, target). Pass "
            "step=lambda model, batch: (output, target). To SyncValTrainer, that is val_step."
        )
    return model(batch[0]), batch[1]


@dataclass
class Loop(ABC):
    """What a pass does with a batch: it is placed, run by a step, and then scored or skipped."""

    model: Model
    share: Share
    layout: Layout
    exchange: Exchange
    guard: Guard
    step: Step

    def __post_init__(self) -> None:
        self._looked = time.monotonic()
        self.scored = self.skipped = 0

    @abstractmethod
    def placed(self, batch: Any) -> Any: ...

    @abstractmethod
    def call(self, position: BatchPosition | None, batch: Any) -> Any:
        """The step's result. A batch without a position is a replay."""

    @abstractmethod
    def score(self, position: BatchPosition, result: Any) -> None: ...

    def run(self, batches: Batches) -> bool:
        """Score the batches. Returns False if it stopped early, as another rank has failed."""
        guard = self.guard
        for position, batch in batches:
            self.score(position, guard.run(guard.in_step, self.call, position, self.placed(batch)))
            if self.due() and self.exchange.alarmed():
                return False
        return True

    def skip(self, result: Any) -> None:
        """Pass over a batch that has no result, or that another rank of this dp_rank scores."""
        self.share.count(result[1] if isinstance(result, _PAIR) and len(result) == 2 else None)
        self.skipped += 1

    def borrow(self, lender: int, own: Any) -> Any:
        """The lender's batch, on every rank."""
        mine = own if self.exchange.rank == lender else None
        return self.placed(self.exchange.all_gather(lambda: mine)[lender])

    def due(self) -> bool:
        """Do what needs doing only now and then, and say whether it was time."""
        now = time.monotonic()
        if now - self._looked < _LOOK_EVERY_S:
            return False
        self._looked = now
        return True


@dataclass
class ScoringLoop(Loop):
    """`step(model, batch)` gives an output and a target, which go to the metrics."""

    scorer: Scorer
    observers: Sequence[PassObserver]
    progress: Progress
    loader: Any  # Or any other source of batches.

    def __post_init__(self) -> None:
        super().__post_init__()
        # Metrics run outside the caller's autocast, which would round them to 16 bits.
        self._autocast = torch.is_autocast_enabled(self.model.device_type)
        self._may_be_spread = "torch.distributed.tensor" in sys.modules and (
            self.step is not default_step or self.model.sharded
        )
        # The target and the metrics are on the first device, and the output may be on the last.
        self._fetches_output = self.step is default_step and self.model.spans_devices
        # A DataLoader pins each batch in memory of its own.
        self._torch_pins = isinstance(self.loader, DataLoader) and self.loader.pin_memory
        self._lists = BatchLists(self.loader) if self.share.follows_rows else None
        self._tracer = None
        if self.share.follows_rows and self.step is not default_step:
            self._tracer = StepTracer(self.share.length, to_the_end=self.scorer.follows_rows)

    def placed(self, batch: Any) -> Any:
        if (device := self.model.device) is None:
            return batch
        moved = to_device(batch, device)
        # A copy from pinned memory waits its turn, and the loader may fill that memory again.
        if device.type == "cuda" and not self._torch_pins and any(map(_is_pinned, leaves(batch))):
            torch.cuda.current_stream(device).synchronize()
        return moved

    def call(self, position: BatchPosition | None, batch: Any) -> Any:
        if self._tracer and position:
            self._tracer.before(batch)
        if self._lists and position:
            self._lists.before(batch, position.trace)
        result = self.step(self.model.inner, batch)
        result = self.model.meshes.whole(result, self.layout) if self._may_be_spread else result
        return self.placed(result) if self._fetches_output else result

    def score(self, position: BatchPosition, result: Any) -> None:
        if result is None:
            self.skip(None)
            return
        if not isinstance(result, _PAIR) or len(result) != 2:
            raise SetupError(
                "`step` must return (output, target), or None to skip the batch, "
                f"not {str(result)[:80]}."
            )
        (output, target), guard = result, self.guard
        if self._tracer:
            position = self._tracer.after(position, target)
        if self._lists:
            position = BatchPosition(*position[:4], self._lists.squares)
        if self._autocast:
            with torch.autocast(self.model.device_type, enabled=False):
                guard.run(guard.in_metric, self.scorer.update, position, output, target)
        else:
            guard.run(guard.in_metric, self.scorer.update, position, output, target)
        self.share.count(target)
        for observer in self.observers:
            observer.batch(position, output, target)
        if self._lists:
            self._lists.before(None, None)
        self.scored += 1

    def due(self) -> bool:
        if not super().due():
            return False
        self.progress.update(self.scored + self.skipped)
        held, limit = self.scorer.held_bytes(), self.exchange.limits.max_exchange_bytes
        if self.exchange.size > 1 and sum(held.values()) > limit:
            raise too_large(held, "max_exchange_bytes", limit)
        return True


def _is_pinned(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and value.is_pinned()


class FrameworkLoop(Loop):
    """`step(position, batch)` is a framework's, which moves the batch and keeps the results."""

    _last: Any = None

    def placed(self, batch: Any) -> Any:
        return batch

    def call(self, position: BatchPosition | None, batch: Any) -> None:
        self._last = batch
        # A shallow copy, so that a step that pops the labels leaves them for a replay.
        self.step(position, copy.copy(batch))

    def score(self, position: BatchPosition, result: Any) -> None:
        batch = self._last
        self.share.count(batch[0] if isinstance(batch, _PAIR) and batch else batch)
        self.scored += 1

    def replay_if_idle(self, scored: Sequence[int]) -> None:
        """A framework's hook may count on a step having run, as one that stacks outputs does."""
        if not all(scored):
            lent, guard = self.borrow(scored.index(max(scored)), self._last), self.guard
            self.exchange.all_gather(
                lambda: None if self.scored else guard.run(guard.in_step, self.call, None, lent)
            )
