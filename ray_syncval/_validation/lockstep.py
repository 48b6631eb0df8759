"""Runs a model that communicates: all ranks take each step together."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ray_syncval._base.errors import RankError, SetupError, describe, name_ranks
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._tensors.batches import map_tensors
from ray_syncval._tensors.checksums import Sketch, alike, sketch
from ray_syncval._validation.collective_guard import (
    QUESTIONS,
    Call,
    CallSite,
    Crossings,
    Interceptor,
    hidden_axis,
    unequal_calls,
)
from ray_syncval._validation.loop import Batches, Loop, default_step
from ray_syncval._validation.model import preserved_randomness


class _Ready(NamedTuple):
    busy: bool  # Whether the rank has a new batch.
    supplied: bool  # Whether it has any, for a replay.
    batch: Any  # Its sketch, where ranks share a dp_rank.
    suspect: str | None  # A collective of the last step that may belong to a hidden axis.


class Lockstep:
    """A rank that has no batch to score replays one, and discards the result."""

    def __init__(self, loop: Loop, interceptor: Interceptor) -> None:
        self._loop = loop
        self._interceptor = interceptor
        self._exchange, self._layout = loop.exchange, loop.layout
        # FSDP waits for a rank whose step skips its batch without calling the model.
        self._may_skip = loop.step is not default_step
        self._position: BatchPosition | None = None
        self._batch: Any = None
        self._result: Any = None
        self._scores = self._all_score = True
        self._announced = True
        self._crossings = Crossings(loop.layout, loop.model.parallel_groups().data_parallel)

    @property
    def mixing(self) -> str | None:
        """A collective that carried values between dp_size."""
        return self._crossings.mixing

    def run(self, batches: Batches) -> None:
        while True:
            ready = self._exchange.all_gather(lambda: self._advance(batches))
            if self._layout.shared:
                self._require_same_batches(ready)
            if suspect := next((each.suspect for each in ready if each.suspect), None):
                self._try_without_other_dp_size(suspect)
            busy = [each.busy for each in ready]
            if not any(busy):
                return
            self._all_score = all(busy) and not self._layout.shared
            if not all(each.supplied for each in ready):
                lent = self._borrow(busy.index(True))
                self._batch = lent if self._batch is None else self._batch
            self._result = self._step(self._batch)
            if self._layout.shared:
                self._choose_scorer()

    def meet(self, origin: CallSite) -> None:
        """Let a metric run a sharded model if every rank is at that metric."""
        if not self._all_score:
            raise unequal_calls(origin)

    def _advance(self, batches: Batches) -> _Ready:
        loop = self._loop
        self._crossings.raise_refusal()
        if self._position is not None:
            if self._scores:
                loop.score(self._position, self._result)
            else:
                loop.skip(self._result)
            loop.due()
        self._position = self._result = None
        suspect = self._crossings.suspect
        if (item := next(batches, None)) is None:
            return _Ready(False, self._batch is not None, None, suspect)
        self._position, self._batch = item[0], loop.placed(item[1])
        return _Ready(True, True, sketch(item[1]) if self._layout.shared else None, suspect)

    def _borrow(self, lender: int) -> Any:
        mine = self._batch if self._exchange.rank == lender else None
        return self._loop.placed(self._exchange.all_gather(lambda: mine)[lender])

    def _step(self, batch: Any) -> Any:
        self._announced = not self._may_skip
        try:
            result = self._call(batch)
            if not self._announced and (lent := self._announce(communicates=False)) is not None:
                self._call(lent)
            return result
        except Exception as error:
            # The others may be inside the model's collectives, where no exchange reaches them.
            reason = f"failed inside a sharded model, which is fatal: {describe(error)}"
            self._exchange.leave(reason)
            # This error may only be the echo of another rank's, which then comes first.
            left = self._exchange.departures() or {self._exchange.rank: reason}
            story = [f"Rank {rank} {why}" for rank, why in left.items()]
            raise RankError("\n".join(story[:4]), ranks=left) from error

    def _call(self, batch: Any) -> Any:
        loop = self._loop
        self._interceptor.handler = self._watch
        try:
            # A shallow copy, so that a step that pops the labels leaves them for a replay.
            result = loop.step(loop.model.inner, copy.copy(batch))
        finally:
            self._interceptor.handler = None
        return loop.model.meshes.whole(result, self._layout)

    def _announce(self, *, communicates: bool) -> Any:
        """Meet at the step's first collective, or its end. Those that had none get a batch."""
        self._announced = True
        found = self._exchange.all_gather(lambda: communicates)
        return self._borrow(found.index(True)) if any(found) and not all(found) else None

    def _watch(self, call: Call) -> Any:
        if call.name in QUESTIONS:
            return call.proceed()
        if not self._announced:
            self._announce(communicates=True)
        return self._crossings(call)

    def _try_without_other_dp_size(self, origin: str) -> None:
        """Refuse if the result changes when a sum or gather gets nothing from other batches."""

        def result() -> Sketch:
            with preserved_randomness(device=self._loop.model.device):
                return sketch(self._step(map_tensors(self._batch, Tensor.clone)))

        real = result()
        with self._crossings.cut():
            cut = result()

        def compare() -> None:
            self._crossings.raise_refusal()
            if not alike(real, cut):
                raise hidden_axis(origin)

        self._exchange.all_gather(compare)

    def _require_same_batches(self, ready: Sequence[_Ready]) -> None:
        for ranks in self._layout.members:
            first = ready[ranks[0]]
            if any(
                ready[rank].busy != first.busy
                or (first.busy and not alike(ready[rank].batch, first.batch))
                for rank in ranks
            ):
                raise SetupError(
                    f"The batches differ between {name_ranks(ranks)}, which share one copy of the "
                    "model. Give them the same data, and the same seed for random transforms. "
                    "Split presharded data by the place on the data-parallel axis, not by rank.",
                    ranks=ranks,
                )

    def _choose_scorer(self) -> None:
        """A shared batch is scored by its first rank that has a result. All results must agree."""

        def look() -> Any:
            self._crossings.raise_refusal()
            return None if self._position is None or self._result is None else sketch(self._result)

        results = self._exchange.all_gather(look)
        for dp_rank, ranks in enumerate(self._layout.members):
            have = [rank for rank in ranks if results[rank] is not None]
            if any(not alike(results[rank], results[have[0]]) for rank in have):
                raise SetupError(
                    f"`step` returned different results on {name_ranks(have)}, which share one "
                    "batch. It must return the whole output or None on each. Gather a split "
                    "output, or leave it a DTensor, as use_local_output=False does.",
                    ranks=have,
                )
            if dp_rank == self._layout.dp_rank:
                self._scores = not have or have[0] == self._exchange.rank
