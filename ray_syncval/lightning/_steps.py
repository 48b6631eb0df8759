"""One loader's batches: dealt to the ranks, run through Lightning's step, and merged."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ray_syncval._base.errors import SetupError, describe
from ray_syncval._base.libraries import replaced
from ray_syncval._data.choose import share_of
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._ray.context import current_context
from ray_syncval._ray.contract import callers
from ray_syncval._validation.collective_guard import (
    QUESTIONS,
    Call,
    CallSite,
    Interceptor,
    MadeUpWorld,
)
from ray_syncval._validation.model import preserved_randomness
from ray_syncval.lightning._logs import Logs, own
from ray_syncval.lightning._metrics import LiveMetrics

_Item = tuple[BatchPosition, Any]
_SHARDING = ("torch.distributed.fsdp", "torch.distributed._composable", "torch.distributed.tensor")
_PLUMBING = ("ray_syncval.", "torch.", "typing_extensions")


class LoaderPass:
    def __init__(
        self, loop: Any, number: int, exchange: Exchange, metrics: LiveMetrics, sharded: bool
    ) -> None:
        self._loop = loop
        self._number = number
        self._exchange = exchange
        self._metrics = metrics
        self._sharded = sharded
        self._logs = Logs(loop._results, metrics)
        self._interceptor = Interceptor()
        self._collective: str | None = None  # The first that a step started itself.
        # The last batch that this rank ran or borrowed, as it was before the step.
        self._last: _Item | None = None

    def run(self, data: Any, options: DataOptions) -> set[str]:
        """Leave the values of one device on every rank. Returns why some may not be."""
        exchange, trainer = self._exchange, self._loop.trainer
        # These only show that the code runs, so the first batches of any share will do.
        is_trial_run = trainer.sanity_checking or trainer.fast_dev_run
        if is_trial_run:
            options = replace(options, expected_rows=None, max_batches=None)

        def open_share() -> dict[str, str]:
            layout = Layout(exchange.rank, exchange.size)
            try:
                self._share = share_of(data, layout, current_context().sources, options)
            except SetupError as error:
                limit = "limit_test_batches" if trainer.testing else "limit_val_batches"
                raise SetupError(str(error).replace("max_batches", limit)) from error
            return self._share.facts()

        with ExitStack() as undo:
            undo.enter_context(preserved_randomness(data, trainer.strategy.root_device))
            facts = exchange.all_gather(open_share)
            self._share.settle(facts, exchange.all_gather)
            batches: Any = iter(self._share)
            undo.callback(batches.close)
            if is_trial_run:
                most = self._loop.max_batches[self._number]
                batches = takewhile(lambda item: item[0].order[1] < most, batches)
            with (
                self._logs.recording(),
                self._metrics.stepping(exchange.rank),
                self._interceptor.installed(),
            ):
                (self._run_in_lockstep if self._sharded else self._run_freely)(batches)
            if not is_trial_run:
                self._share.verify(exchange.all_gather(self._share.evidence), exchange.all_gather)
        doubts = self._metrics.merge(exchange)
        sent = exchange.all_gather(lambda: (self._logs.entries(), self._collective))
        entries, collectives = zip(*sent, strict=True)
        if collective := next(filter(None, collectives), None):
            doubts.add(
                f"a step calls {collective}, though the ranks take different steps; remove that "
                "call, as the logged values are joined without it"
            )
        return doubts | self._logs.settle_steps(entries, trainer.strategy.root_device)

    def _run_freely(self, batches: Iterator[_Item]) -> None:
        def run_all() -> bool:
            for item in batches:
                self._score(item)
            return self._last is not None

        supplied = self._exchange.all_gather(run_all)
        if not all(supplied):
            # A hook may count on a step having run, as one that stacks the steps' outputs does.
            self._lend(supplied)
            is_idle = not supplied[self._exchange.rank]
            self._exchange.all_gather(lambda: self._stand_in() if is_idle else None)

    def _run_in_lockstep(self, batches: Iterator[_Item]) -> None:
        """A sharded model communicates in every step, so all ranks take equally many."""
        item: _Item | None = None

        def advance() -> tuple[bool, bool]:
            nonlocal item
            item = next(batches, None)
            self._last = item or self._last
            return item is not None, self._last is not None

        while True:
            busy, supplied = zip(*self._exchange.all_gather(advance), strict=True)
            if not all(supplied):
                self._lend(list(supplied))
            if not any(busy):
                return
            try:
                self._score(item) if item else self._stand_in()
            except Exception as error:
                # The others may be inside the model's collectives, where no exchange reaches them.
                self._exchange.leave(f"failed inside a sharded model: {describe(error)}")
                raise

    def _lend(self, supplied: list[bool]) -> None:
        if not any(supplied):
            raise SetupError(
                f"Loader {self._number} has no batch on any rank, so there is no score. It may be "
                "empty, or an iterator that is used up."
            )
        lender, is_lender = supplied.index(True), supplied.index(True) == self._exchange.rank
        lent = self._exchange.all_gather(lambda: self._last if is_lender else None)[lender]
        self._last = self._last or lent

    def _score(self, item: _Item) -> None:
        position, batch = self._last = item
        self._share.count(batch[0] if isinstance(batch, list | tuple) and batch else batch)
        self._logs.order = position.order
        self._step(item)
        self._metrics.note_batch(position.order)

    def _stand_in(self) -> None:
        """Run a batch that counts elsewhere."""
        assert self._last is not None
        self._logs.order = None
        with self._metrics.unchanged():
            self._step(self._last)

    def _step(self, item: _Item) -> None:
        position, batch = item
        # What the strategy of one device does. Ranks take unequal numbers of steps.
        alone = dict.fromkeys(("all_gather", "barrier", "broadcast", "reduce"), own)
        world = MadeUpWorld(alone=True)
        self._interceptor.handler = self._watch if self._sharded else world
        try:
            with replaced(self._loop.trainer.strategy, **alone):
                # A shallow copy, so that a step that pops the labels leaves them for a stand-in.
                self._loop._evaluation_step(copy.copy(batch), position.order[1], self._number, None)
        finally:
            self._interceptor.handler = None
        if world.first is not None:
            self._collective = self._collective or str(world.first)

    def _watch(self, call: Call) -> Any:
        """In lockstep no collective can hang, but one of the user's may mix the ranks' batches."""
        if call.name not in QUESTIONS and not call.name.endswith("barrier"):
            for frame in callers():
                module = frame.f_globals.get("__name__", "")
                if module.startswith(_SHARDING):
                    break
                if not module.startswith(_PLUMBING):
                    place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                    self._collective = self._collective or str(CallSite(call.name, module, place))
                    break
        return call.proceed()
