"""A pass: an opening exchange to agree on the data, the batches, and a closing exchange."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from ray_syncval._base.errors import (
    RankError,
    SetupError,
    SyncValError,
    by_rank,
    name_ranks,
    odd_ranks,
)
from ray_syncval._base.log import process_warnings
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._exchange.layout import Layout
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.choose import share_of
from ray_syncval._sharding.options import DataOptions
from ray_syncval._sharding.sources import Sources
from ray_syncval._validation.loop import Loop, default_step
from ray_syncval._validation.model import Model
from ray_syncval._validation.observers import PassObserver
from ray_syncval._validation.options import PassOptions
from ray_syncval._validation.progress import Progress
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.weights import Weights

__all__ = ["PassOptions", "run_pass", "run_validation"]


def run_validation(
    exchange: Exchange,
    sources: Sources,
    model: Any,
    data: Any,
    metrics: Any,
    options: PassOptions,
    observers: Sequence[PassObserver] = (),
) -> dict[str, Any]:
    """All of `validate`: a pass over each set of `data`. Every rank must make the call."""
    try:
        sets = options.by_set(data)
    except SetupError:
        # The other ranks are at their opening exchange, and hear of it there.
        exchange.all_gather(lambda: options.by_set(data))
        raise
    scores = {}
    with process_warnings.ignoring(options.ignore_warnings):
        for name in sets if None in sets else sorted(sets, key=str):
            if sets[name].presharded:
                exchange.require_group()
            with ExitStack() as undo, _naming(name):
                one = _Pass(exchange, options, sets[name], observers, undo)
                own = data if name is None else data[name]
                opening = partial(one.open, model, own, metrics, sources, sorted(sets, key=str))
                one.agree(exchange.all_gather(opening, read_only=True))
                scores[name] = one.run()
            for observer in observers:
                observer.finish(exchange, name, scores[name])
    return scores[None] if None in scores else {str(name): scores[name] for name in sets}


def run_pass(exchange: Exchange, layout: Layout, *arguments: Any) -> dict[str, Any]:
    return run_validation(exchange, *arguments)


@contextmanager
def _naming(name: str | None) -> Iterator[None]:
    try:
        yield
    except SyncValError as error:
        if name is not None:
            error.args = (f"In the set {name!r}: {error}",)
        raise


class _Opening(NamedTuple):
    sets: list[str | None]
    metrics: dict[str, str]
    data: dict[str, str]
    weights: list[int]
    sharded: bool


class _Pass:
    def __init__(
        self,
        exchange: Exchange,
        options: PassOptions,
        data_options: DataOptions,
        observers: Sequence[PassObserver],
        undo: ExitStack,
    ) -> None:
        self._layout = Layout(exchange.rank, exchange.size)
        self._data_options = data_options
        self._observers = observers
        self._options = options
        self._exchange = exchange
        self._undo = undo

    def open(
        self, model: Any, data: Any, metrics: Any, sources: Sources, sets: list[str | None]
    ) -> _Opening:
        self._step = self._options.step or default_step
        self._model = Model(model)
        self._undo.enter_context(preserved_randomness(data, self._model.device))
        self._scorer = Scorer(metrics, self._model.device)
        self._share = share_of(data, self._layout, sources, self._data_options)
        for observer in self._observers:
            observer.start(self._scorer, self._share)
        self._weights = Weights(self._model)
        self._undo.enter_context(self._model.evaluating())
        if self._exchange.size == 1:
            return _Opening(sets, {}, {}, [], False)
        checksums = self._weights.checksums()
        return _Opening(
            sets, self._scorer.kinds(), self._share.facts(), checksums, self._model.sharded
        )

    def agree(self, openings: Sequence[_Opening]) -> None:
        sets, kinds, facts, checksums, sharded = zip(*openings, strict=True)
        if sets.count(sets[0]) != len(sets):
            found = ["one set" if names == [None] else str(names) for names in sets]
            raise SetupError(
                f"The ranks passed different sets ({by_rank(found)}).", ranks=odd_ranks(sets)
            )
        if kinds.count(kinds[0]) != len(kinds):
            found = [", ".join(f"{n} ({kind})" for n, kind in sorted(k.items())) for k in kinds]
            raise SetupError(
                f"The ranks passed different metrics ({by_rank(found)}).", ranks=odd_ranks(kinds)
            )
        if len(set(sharded)) > 1:
            raise SetupError(
                f"The model is sharded on some ranks only ({by_rank([*map(str, sharded)])}).",
                ranks=odd_ranks(sharded),
            )
        self._names = list(kinds[0] or self._scorer.names())
        self._share.settle(facts, self._exchange.all_gather)
        self._undo.enter_context(self._weights.of_rank_zero(checksums, self._exchange))

    def run(self) -> dict[str, Any]:
        exchange, scorer, share = self._exchange, self._scorer, self._share
        progress = Progress(share.length, self._options.progress and exchange.rank == 0)
        loop = Loop(self._model, self._step, scorer, share, self._observers, exchange, progress)
        batches: Any = iter(share)
        self._undo.callback(batches.close)
        self._undo.callback(loop.close)
        lockstep = self._model.sharded and exchange.size > 1
        if lockstep:
            loop.run_in_lockstep(batches)
        bulky: dict[str, Any] = {}

        # The ranks have agreed on the names, so the states travel in that order without them.
        names = [name for name in self._names if not scorer.is_at_root(name)]

        def finish() -> tuple[list[Any], int | None, Any]:
            if not lockstep and not loop.run(batches):
                return [], None, None
            bulky.update(scorer.states(at_root=True))
            own = scorer.states(at_root=False)
            return [own[name] for name in names], loop.scored, share.evidence()

        closings = exchange.all_gather(finish, lambda sent: dict(zip(names, sent[0], strict=False)))
        states, counts, evidence = zip(*closings, strict=True)
        if None in counts:
            stopped = [rank for rank, count in enumerate(counts) if count is None]
            raise RankError(
                f"`validate` stopped early on {name_ranks(stopped)}, which lost the process "
                "group's store. The launcher or process that hosts the store has exited or was "
                "killed.",
                ranks=stopped,
            )
        if not any(counts):
            raise SetupError(
                "The validation data has no batch on any rank, so there is no score. It may be "
                "empty, shorter than one batch with drop_last=True, or an iterator that is used up."
            )
        share.verify(evidence, exchange.all_gather)
        device_type = self._model.device.type if self._model.device else "cpu"
        with torch.autocast(device_type, enabled=False):
            # The last exchange comes first, so that a rank that fails below leaves none waiting.
            results = exchange.at_root(bulky, scorer.compute) if bulky else {}
            for name, column in zip(names, zip(*states, strict=True), strict=True):
                results[name] = scorer.result(name, column)
        return {name: results[name] for name in self._names}
