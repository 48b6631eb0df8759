"""Runs the model over this rank's batches."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from ray_syncval._base.errors import SetupError
from ray_syncval._data.share import Share
from ray_syncval._distributed.exchange import Exchange, too_large
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._tensors.batches import to_device
from ray_syncval._validation.collective_guard import Isolation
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

    def update(self, done: int, elapsed: float) -> None:
        if elapsed >= self._next:
            self._next = elapsed + (0 if self._terminal else _LINE_EVERY_S)
            self._draw(done, elapsed, "" if self._terminal else "\n")

    def close(self, done: int, elapsed: float) -> None:
        if self._drawn:
            self._draw(done, elapsed, "\n")

    def _draw(self, done: int, elapsed: float, end: str) -> None:
        from tqdm import tqdm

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
class Loop:
    model: Model
    step: Step
    scorer: Scorer
    share: Share
    layout: Layout
    exchange: Exchange
    isolation: Isolation | None  # None for a process that is alone.
    observers: Sequence[PassObserver]
    progress: Progress

    def __post_init__(self) -> None:
        self._start = self._looked = time.monotonic()
        # Metrics run outside the caller's autocast, which would round them to 16 bits.
        self._device_type = self.model.device.type if self.model.device else "cpu"
        self._autocast = torch.is_autocast_enabled(self._device_type)
        self.scored = self.skipped = 0
        scorer, isolation = self.scorer, self.isolation
        self._update = partial(isolation.update, scorer) if isolation else scorer.update

    def run(self, batches: Batches) -> bool:
        """Score the batches. Returns False if it stopped early, as another rank has failed."""
        step, inner, isolation = self.step, self.model.inner, self.isolation
        may_be_spread = "torch.distributed.tensor" in sys.modules and (
            step is not default_step or self.model.sharded
        )
        device = self.model.device
        for position, batch in batches:
            placed = batch if device is None else to_device(batch, device)
            result = isolation.step(step, inner, placed) if isolation else step(inner, placed)
            if may_be_spread:
                result = self.model.meshes.whole(result, self.layout)
            self.score(position, result)
            if self.due() and self.exchange.alarmed():
                return False
        return True

    def close(self) -> None:
        self.progress.close(self.scored + self.skipped, time.monotonic() - self._start)

    def placed(self, batch: Any) -> Any:
        return batch if self.model.device is None else to_device(batch, self.model.device)

    def score(self, position: BatchPosition, result: Any) -> None:
        if result is None:
            self.skip(None)
            return
        if not isinstance(result, _PAIR) or len(result) != 2:
            raise SetupError(
                "`step` must return (output, target), or None to skip the batch, "
                f"not {str(result)[:80]}."
            )
        output, target = result
        if self._autocast:
            with torch.autocast(self._device_type, enabled=False):
                self._update(position, output, target)
        else:
            self._update(position, output, target)
        self.share.count(target)
        for observer in self.observers:
            observer.batch(position, output, target)
        self.scored += 1

    def skip(self, result: Any) -> None:
        """Pass over a batch that has no result, or that another rank of this dp_rank scores."""
        self.share.count(result[1] if isinstance(result, _PAIR) and len(result) == 2 else None)
        self.skipped += 1

    def due(self) -> bool:
        """Do what needs doing only now and then, and say whether it was time."""
        now = time.monotonic()
        if now - self._looked < _LOOK_EVERY_S:
            return False
        self._looked = now
        self.progress.update(self.scored + self.skipped, now - self._start)
        held, limit = self.scorer.held_bytes(), self.exchange.limits.max_exchange_bytes
        if self.exchange.size > 1 and sum(held.values()) > limit:
            raise too_large(held, "max_exchange_bytes", limit)
        return True
