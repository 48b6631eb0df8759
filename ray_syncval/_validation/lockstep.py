"""Runs a model that communicates: all ranks take each step together."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from ray_syncval._base.errors import RankError, SetupError, describe, name_ranks
from ray_syncval._distributed.groups import Ranks, largest_in
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._tensors.batches import leaves, map_tensors
from ray_syncval._tensors.checksums import Sketch, Sketcher, alike, sketch, unlike_first
from ray_syncval._validation.collective_guard import STEP_FIX, Call, CallSite, Done
from ray_syncval._validation.loop import Batches, Loop, default_step
from ray_syncval._validation.model import ranks_of

_SUMS = ("allreduce", "all_reduce")
_GATHERS = ("allgather", "all_gather", "_allgather")
# In steps. The rounding that a sketch tolerates grows with what it has taken.
_COMPARE_EVERY = 64


class _Ready(NamedTuple):
    busy: bool  # Whether the rank has a new batch.
    supplied: bool  # Whether it has any, for a replay.
    batch: Any  # Its sketch, where ranks share a dp_rank.


class Lockstep:
    """A rank that has no batch to score replays one, and discards the result."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._exchange, self._layout = loop.exchange, loop.layout
        self._wrapped = [set(ranks) for ranks in loop.model.parallel_groups().data_parallel]
        self._position: BatchPosition | None = None
        self._batch: Any = None
        self._result: Any = None
        self._scores = self._announced = True
        # It waits for the next exchange, since other ranks may be inside the model until then.
        self._refusal: SetupError | None = None
        # Where ranks share batches: what those held on a device, and the results by who had one.
        self._placed, self._results = Sketcher(), defaultdict[Ranks, Sketcher](Sketcher)
        self.mixing: str | None = None  # The first collective between batches that carried values.

    def run(self, batches: Batches) -> None:
        for steps in count():
            ready = self._exchange.all_gather(lambda: self._advance(batches))
            busy = [each.busy for each in ready]
            if self._layout.shared:
                self._require_same_batches(ready)
                if not steps or not any(busy):  # On other values a model may hang.
                    self._require_same_values()
            if not any(busy):
                return
            # A metric may run a sharded model if every rank comes to that metric.
            self._loop.guard.wrappers_may_communicate = all(busy) and not self._layout.shared
            if not all(each.supplied for each in ready):
                lent = self._loop.borrow(busy.index(True), self._batch)
                self._batch = lent if self._batch is None else self._batch
            self._result = self._step()
            if self._layout.shared:
                self._choose_scorer()
                if steps % _COMPARE_EVERY == 0:
                    self._require_same_values()

    def _advance(self, batches: Batches) -> _Ready:
        loop = self._loop
        self._raise_refusal()
        if self._position is not None:
            if self._scores:
                loop.score(self._position, self._result)
            else:
                loop.skip(self._result)
            loop.due()
        self._position = self._result = None
        if (item := next(batches, None)) is None:
            return _Ready(False, self._batch is not None, None)
        self._position, self._batch = item[0], loop.placed(item[1])
        return _Ready(True, True, self._sketch_on_host(item[1]) if self._layout.shared else None)

    def _raise_refusal(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    def _step(self) -> Any:
        # FSDP waits for a rank whose step skips its batch without calling the model.
        self._announced = self._loop.step is default_step
        try:
            result = self._call(self._position, self._batch)
            if not self._announced and (lent := self._announce(communicates=False)) is not None:
                self._call(None, lent)
            return result
        except Exception as error:
            # The others may be inside the model's collectives, where no exchange reaches them.
            reason = f"failed inside a sharded model, which is fatal: {describe(error)}"
            self._exchange.leave(reason)
            # This error may only be the echo of another rank's, which then comes first.
            left = self._exchange.departures() or {self._exchange.rank: reason}
            story = [f"Rank {rank} {why}" for rank, why in left.items()]
            raise RankError("\n".join(story[:4]), ranks=left) from error

    def _call(self, position: BatchPosition | None, batch: Any) -> Any:
        # A shallow copy, so that a step that pops the labels leaves them for a replay.
        return self._loop.guard.run(self._watch, self._loop.call, position, copy.copy(batch))

    def _announce(self, *, communicates: bool) -> Any:
        """Meet at the step's first collective, or its end. Those that had none get a batch."""
        self._announced = True
        found = self._exchange.all_gather(lambda: communicates)
        if all(found) or not any(found):
            return None
        return self._loop.borrow(found.index(True), self._batch)

    def _watch(self, call: Call) -> Any:
        """No collective can hang here, but one between batches may belong to an unseen axis."""
        if not self._announced:
            self._announce(communicates=True)
        ranks = ranks_of(call.group)
        if self._layout.dp_ranks_among(ranks) == 1 or (site := call.site()).is_wrapper:
            return call.proceed()
        if carries := _carries_values(call):
            self.mixing = self.mixing or str(site)
        if not call.name.startswith(_SUMS + _GATHERS):
            return call.proceed()
        tensors = [each for each in leaves(call.args[0]) if isinstance(each, Tensor)]
        size = sum(each.nbytes for each in tensors)
        # The group decides as one, or some of its ranks would wait for the others.
        most, least, carried = largest_in(call.group, [size, -size, carries], tensors[0].device)
        if most != -least or (carried and not self._may_depend_on(ranks, site)):
            self._refusal = self._refusal or SetupError(
                f"The model or `step` combines values through {site}, between ranks that got "
                f"different batches. {STEP_FIX}"
            )
        if most == -least:
            return call.proceed()
        # On unequal sizes the backend would abort the process, or hang.
        if call.functional:
            self._raise_refusal()
        return Done(call.args[0])

    def _may_depend_on(self, ranks: Ranks, site: CallSite) -> bool:
        """Whether a right result may need these ranks: for a mean over all, or for a weight."""
        if len(ranks) == self._layout.dp_size and not self._layout.shared:
            return True
        by_dtensor = site.module.startswith("torch.distributed.tensor")
        return by_dtensor and "experimental" not in site.module and set(ranks) in self._wrapped

    def _sketch_on_host(self, batch: Any) -> Sketch:
        """Of what lies on a device it takes the shapes, and leaves the values for later."""

        def shape_if_placed(tensor: Tensor) -> Any:
            if tensor.is_cpu:
                return tensor
            self._placed.add(tensor)
            return tuple(tensor.shape)

        return sketch(map_tensors(batch, shape_if_placed))

    def _require_same_batches(self, ready: Sequence[_Ready]) -> None:
        for ranks in self._layout.members:
            first = ready[ranks[0]]
            if any(
                ready[rank].busy != first.busy
                or (first.busy and not alike(ready[rank].batch, first.batch))
                for rank in ranks
            ):
                raise _other_batches(ranks)

    def _choose_scorer(self) -> None:
        """A shared batch is scored by its first rank that has a result."""

        def has_result() -> bool:
            self._raise_refusal()
            return self._position is not None and self._result is not None

        rank, found = self._exchange.rank, self._exchange.all_gather(has_result)
        have = tuple(each for each in self._layout.members[self._layout.dp_rank] if found[each])
        self._scores = not have or have[0] == rank
        if rank in have and len(have) > 1:
            self._results[have].add(self._result)

    def _require_same_values(self) -> None:
        """Compare the batches and results since the last call. That waits for the device."""
        sent = self._exchange.all_gather(
            lambda: (self._placed.result(), {k: v.result() for k, v in self._results.items()})
        )
        self._placed, self._results = Sketcher(), defaultdict(Sketcher)
        placed, results = zip(*sent, strict=True)
        for ranks in self._layout.members:
            if unlike_first([placed[rank] for rank in ranks]):
                raise _other_batches(ranks)
        for have in sorted(set().union(*results)):
            if unlike_first([results[rank][have] for rank in have]):
                raise SetupError(
                    f"`step` returned different results on {name_ranks(have)}, which share one "
                    "batch. It must return the whole output or None on each. Gather a split "
                    "output, or leave it a DTensor, as use_local_output=False does.",
                    ranks=have,
                )


def _other_batches(ranks: Sequence[int]) -> SetupError:
    return SetupError(
        f"The batches differ between {name_ranks(ranks)}, which share one copy of the model. Give "
        "them the same data, and the same seed for random transforms. Split presharded data by "
        "the place on the data-parallel axis, not by rank.",
        ranks=ranks,
    )


def _carries_values(call: Call) -> bool:
    """Whether it may carry a batch's values, and not only sizes or a flag that all are done."""
    floats = call.floats()
    if not floats or not call.name.startswith(_SUMS) or floats[0].numel() != 1:
        return bool(floats)
    if call.functional:
        is_sum = call.args[1].lower() in ("sum", "avg")
    else:
        given = (getattr(each, "reduceOp", each) for each in call.args[1:])
        reduction = next((each for each in given if isinstance(each, ReduceOp)), ReduceOp.SUM)
        is_sum = reduction in (ReduceOp.SUM, ReduceOp.AVG)
    return is_sum and floats[0].item() not in (0, 1)
