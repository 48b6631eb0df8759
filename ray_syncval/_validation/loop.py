"""Runs the model over this rank's batches."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ray_syncval._base.errors import RankError, SetupError, describe
from ray_syncval._exchange.exchange import Exchange, too_large
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.base import Share
from ray_syncval._tensors.values import to_device
from ray_syncval._validation.model import Model
from ray_syncval._validation.observers import PassObserver
from ray_syncval._validation.progress import Progress

Step = Callable[[Any, Any], Any]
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


class Loop:
    def __init__(
        self,
        model: Model,
        step: Step,
        scorer: Scorer,
        share: Share,
        observers: Sequence[PassObserver],
        exchange: Exchange,
        progress: Progress,
    ) -> None:
        self._model = model
        self._step = step
        self._scorer = scorer
        self._share = share
        self._observers = observers
        self._exchange = exchange
        self._progress = progress
        self._start = self._looked = time.monotonic()
        # Metrics run outside the caller's autocast, which would round them to 16 bits.
        self._device_type = model.device.type if model.device else "cpu"
        self._autocast = torch.is_autocast_enabled(self._device_type)
        self.scored = 0

    def run(self, batches: Iterator[tuple[BatchPosition, Any]]) -> bool:
        """Score the batches. Returns False if it stopped early, as another rank has failed."""
        for position, batch in batches:
            self._score(position, self._step(self._model.inner, self._placed(batch)))
            if self._due() and self._exchange.alarmed():
                return False
        return True

    def run_in_lockstep(self, batches: Iterator[tuple[BatchPosition, Any]]) -> None:
        """Call a sharded model equally often on every rank: idle ranks replay a batch."""
        position = batch = result = None
        has_batch = False

        def advance() -> tuple[bool, bool]:
            nonlocal position, batch, result, has_batch
            if position is not None:
                self._score(position, result)
                self._due()
            position, result = None, None
            if (item := next(batches, None)) is not None:
                position, batch, has_batch = item[0], self._placed(item[1]), True
            return position is not None, has_batch

        while True:
            busy, supplied = zip(*self._exchange.all_gather(advance), strict=True)
            if not any(busy):
                return
            if not all(supplied):
                lender = busy.index(True)
                mine = batch if self._exchange.rank == lender else None
                lent = self._exchange.all_gather(lambda: mine)[lender]  # noqa: B023
                if not has_batch:
                    batch, has_batch = self._placed(lent), True
            result = self._sharded_step(batch)

    def _sharded_step(self, batch: Any) -> Any:
        try:
            # A shallow copy, so that a step that pops the labels leaves them for a replay.
            return self._step(self._model.inner, copy.copy(batch))
        except Exception as error:
            # The others may be inside the model's collectives, where no exchange reaches them.
            reason = f"failed inside a sharded model, which is fatal: {describe(error)}"
            self._exchange.leave(reason)
            # This error may only be the echo of another rank's, which then comes first.
            left = self._exchange.departures() or {self._exchange.rank: reason}
            story = [f"Rank {rank} {why}" for rank, why in left.items()]
            raise RankError("\n".join(story[:4]), ranks=left) from error

    def close(self) -> None:
        self._progress.close(self.scored, time.monotonic() - self._start)

    def _placed(self, batch: Any) -> Any:
        return batch if self._model.device is None else to_device(batch, self._model.device)

    def _score(self, position: BatchPosition, result: Any) -> None:
        if result is None:
            self._share.count(None)
            return
        if not isinstance(result, _PAIR) or len(result) != 2:
            raise SetupError(f"`step` must return (output, target), not {str(result)[:80]}.")
        if self._autocast:
            with torch.autocast(self._device_type, enabled=False):
                self._scorer.update(position, *result)
        else:
            self._scorer.update(position, *result)
        self._share.count(result[1])
        for observer in self._observers:
            observer.batch(position, *result)
        self.scored += 1

    def _due(self) -> bool:
        """Do what needs doing only now and then, and say whether it was time."""
        now = time.monotonic()
        if now - self._looked < _LOOK_EVERY_S:
            return False
        self._looked = now
        self._progress.update(self.scored, now - self._start)
        held, limit = self._scorer.held_bytes(), self._exchange.limits.max_exchange_bytes
        if self._exchange.size > 1 and sum(held.values()) > limit:
            raise too_large(held, "max_exchange_bytes", limit)
        return True
