"""`validate`: an opening exchange to agree on the data, the pass, and a closing exchange."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from ray_syncval._errors import SyncValError, by_rank, name_ranks
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._limits import default_limits
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.choose import share_of
from ray_syncval._validation.loop import Loop, Step, default_step
from ray_syncval._validation.model import Model
from ray_syncval._validation.progress import Progress
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.weights import Weights


def validate(
    model: torch.nn.Module,
    data: Any,
    metrics: Mapping[str, Any] | torch.nn.ModuleDict,
    *,
    step: Step | None = None,
    presharded: bool | None = None,
    progress: bool = True,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> dict[str, Any]:
    """Score `model` on every row of `data` once, with the work shared between all ranks.

    Every rank must make the call, and every rank gets the same plain dict: what one process would
    get from the whole of `data` with rank 0's weights. It also works without a process group.
    Random states, module modes and buffers are left as they were.

    Args:
        model: A plain, DDP or FSDP module, compiled or not.
        data: A DataLoader, an iterable of batches, or a Ray Data shard. A loader's shuffling and
            padding are ignored.
        metrics: By name: a torch loss, a torchmetrics metric or collection, `Mean`, `Sum`,
            `Collect`, or a function, which is taken as a `Mean`. In a pair `(metric, fn)`,
            `fn(output, target)` returns that metric's arguments, as a tuple or a dict.
        step: `step(model, batch)` returns `(output, target)`. It gets the module inside DDP, and
            the batch on the model's device. By default a batch is `(inputs, target)`.
        presharded: True if `data` is this rank's own share, False if it is the whole. A stream
            must say which. A map-style loader or a list is taken as the whole.
        progress: Whether rank 0 shows a progress bar once a pass has taken 10 seconds.
        timeout: Seconds to wait for the other ranks. The default is the trainer's, or 1800.
        max_exchange_bytes: The most that the metrics of all ranks together may send. The default
            is the trainer's, or 2 GiB.

    Raises:
        SyncValError: On every rank, if any rank fails or is absent, or if the set-up would give a
            wrong number.
    """
    exchange = Exchange("validate", default_limits())
    exchange.override_limits(timeout=timeout, max_exchange_bytes=max_exchange_bytes)
    if presharded:
        exchange.require_group()
    with ExitStack() as undo:
        one = _Pass(exchange, undo)
        opening = partial(one.open, model, data, metrics, step, presharded)
        one.agree(exchange.share(opening, read_only=True))
        return one.run(progress)


class _Opening(NamedTuple):
    metrics: dict[str, str]
    data: dict[str, str]
    weights: list[int]
    sharded: bool


class _Pass:
    def __init__(self, exchange: Exchange, undo: ExitStack) -> None:
        self._exchange = exchange
        self._undo = undo

    def open(
        self, model: Any, data: Any, metrics: Any, step: Step | None, presharded: bool | None
    ) -> _Opening:
        if step is not None and not callable(step):
            raise SyncValError(f"`step` must be a function of (model, batch), not {step!r}.")
        rank, size = self._exchange.rank, self._exchange.size
        self._step = step or default_step
        self._model = Model(model)
        self._undo.enter_context(preserved_randomness(data, self._model.device))
        self._scorer = Scorer(metrics, self._model.device)
        self._share = share_of(data, rank, size, presharded)
        self._weights = Weights(self._model)
        self._undo.enter_context(self._model.evaluating())
        if size == 1:
            return _Opening({}, {}, [], False)
        checksums = self._weights.checksums()
        return _Opening(self._scorer.kinds(), self._share.facts(), checksums, self._model.sharded)

    def agree(self, openings: Sequence[_Opening]) -> None:
        kinds, facts, checksums, sharded = zip(*openings, strict=True)
        if kinds.count(kinds[0]) != len(kinds):
            found = [", ".join(f"{n} ({kind})" for n, kind in sorted(k.items())) for k in kinds]
            raise SyncValError(f"The ranks passed different metrics ({by_rank(found)}).")
        if len(set(sharded)) > 1:
            raise SyncValError(
                f"The model is sharded on some ranks only ({by_rank([*map(str, sharded)])})."
            )
        self._names = list(kinds[0] or self._scorer.names())
        self._share.settle(facts, self._exchange.share)
        self._undo.enter_context(self._weights.of_rank_zero(checksums, self._exchange))

    def run(self, show_progress: bool) -> dict[str, Any]:
        exchange, scorer, share = self._exchange, self._scorer, self._share
        progress = Progress(share.length, show_progress and exchange.rank == 0)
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

        closings = exchange.share(finish, lambda sent: dict(zip(names, sent[0], strict=False)))
        states, counts, evidence = zip(*closings, strict=True)
        if None in counts:
            stopped = name_ranks(rank for rank, count in enumerate(counts) if count is None)
            raise SyncValError(
                f"`validate` stopped early on {stopped}, which lost the process group's store. "
                "The launcher or process that hosts the store has exited or was killed."
            )
        if not any(counts):
            raise SyncValError(
                "The validation data has no batch on any rank, so there is no score. It may be "
                "empty, shorter than one batch with drop_last=True, or an iterator that is used up."
            )
        share.verify(evidence, exchange.share)
        device_type = self._model.device.type if self._model.device else "cpu"
        with torch.autocast(device_type, enabled=False):
            # The last exchange comes first, so that a rank that fails below leaves none waiting.
            results = exchange.at_root(bulky, scorer.compute) if bulky else {}
            for name, column in zip(names, zip(*states, strict=True), strict=True):
                results[name] = scorer.result(name, column)
        return {name: results[name] for name in self._names}
