"""A pass: an opening exchange to agree on the data, the batches, and a closing exchange."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ray_syncval._base.errors import RankError, SetupError, by_rank, name_ranks, odd_ranks
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._exchange.layout import Layout
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.choose import share_of
from ray_syncval._sharding.sources import Sources
from ray_syncval._validation.loop import Loop, Step, default_step
from ray_syncval._validation.model import Model
from ray_syncval._validation.progress import Progress
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.weights import Weights


@dataclass(frozen=True)
class PassOptions:
    """The options of `validate` that shape the pass."""

    step: Step | None = None
    presharded: bool | None = None
    progress: bool = True


def run_pass(
    exchange: Exchange,
    layout: Layout,
    sources: Sources,
    model: Any,
    data: Any,
    metrics: Any,
    options: PassOptions,
) -> dict[str, Any]:
    if options.presharded:
        exchange.require_group()
    with ExitStack() as undo:
        one = _Pass(exchange, layout, options, undo)
        opening = partial(one.open, model, data, metrics, sources)
        one.agree(exchange.all_gather(opening, read_only=True))
        return one.run()


class _Opening(NamedTuple):
    metrics: dict[str, str]
    data: dict[str, str]
    weights: list[int]
    sharded: bool


class _Pass:
    def __init__(
        self, exchange: Exchange, layout: Layout, options: PassOptions, undo: ExitStack
    ) -> None:
        self._layout = layout
        self._options = options
        self._exchange = exchange
        self._undo = undo

    def open(self, model: Any, data: Any, metrics: Any, sources: Sources) -> _Opening:
        step = self._options.step
        if step is not None and not callable(step):
            raise SetupError(f"`step` must be a function of (model, batch), not {step!r}.")
        self._step = step or default_step
        self._model = Model(model)
        self._undo.enter_context(preserved_randomness(data, self._model.device))
        self._scorer = Scorer(metrics, self._model.device)
        self._share = share_of(data, self._layout, sources, self._options.presharded)
        self._weights = Weights(self._model)
        self._undo.enter_context(self._model.evaluating())
        if self._exchange.size == 1:
            return _Opening({}, {}, [], False)
        checksums = self._weights.checksums()
        return _Opening(self._scorer.kinds(), self._share.facts(), checksums, self._model.sharded)

    def agree(self, openings: Sequence[_Opening]) -> None:
        kinds, facts, checksums, sharded = zip(*openings, strict=True)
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
        loop = Loop(self._model, self._step, scorer, exchange, progress)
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
