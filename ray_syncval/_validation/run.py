"""A pass: an opening exchange to agree on the data, the batches, and a closing exchange."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ray_syncval._base.errors import (
    RankError,
    SetupError,
    SyncValError,
    by_rank,
    name_ranks,
    odd_ranks,
)
from ray_syncval._base.warn import caveat, process_warnings, warning_names
from ray_syncval._data.choose import share_of
from ray_syncval._data.share import DataOptions, Share, Sources
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import (
    GROUP_ADVICE,
    Layout,
    ParallelGroups,
    RunLayout,
    given_ranks,
    layout_of,
)
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._validation.collective_guard import (
    Broadcasts,
    Interceptor,
    Isolation,
    Meetings,
    require_same_broadcasts,
)
from ray_syncval._validation.lockstep import Lockstep
from ray_syncval._validation.loop import Loop, PassObserver, Progress, Step, default_step
from ray_syncval._validation.model import Model, preserved_randomness
from ray_syncval._validation.weights import Summary, Weights


@dataclass(frozen=True)
class PassOptions:
    """The options of `validate` that shape a pass. Those of `DataOptions` may be dicts by set."""

    step: Step | None = None
    presharded: bool | Mapping[str, bool | None] | None = None
    progress: bool = True
    expected_rows: int | Mapping[str, int | None] | None = None
    max_batches: int | Mapping[str, int | None] | None = None
    data_parallel: Any = None
    keep_rows: Any = None  # For the observers.
    ignore_warnings: Collection[str] = ()

    def by_set(self, data: Any) -> dict[str | None, DataOptions]:
        """Check the options, and give each set's. Data that is one set has the name None."""
        if self.step is not None and not callable(self.step):
            raise SetupError(f"`step` must be a function of (model, batch), not {self.step!r}.")
        warning_names(self.ignore_warnings)
        names = _set_names(data)
        given = {option: getattr(self, option) for option in _DATA_OPTIONS}
        for option, value in given.items():
            if isinstance(value, Mapping) and (unknown := [n for n in value if n not in names]):
                sets = "one set" if names == [None] else f"the sets {names}"
                raise SetupError(
                    f"`{option}` names the set {unknown[0]!r}, but the data is {sets}."
                )
        found = {
            name: DataOptions(
                **{k: v.get(name) if isinstance(v, Mapping) else v for k, v in given.items()}
            )
            for name in names
        }
        for options in found.values():
            options.check()
        return found


_DATA_OPTIONS = [field.name for field in fields(DataOptions)]


def _set_names(data: Any) -> list[str | None]:
    if not isinstance(data, Mapping):
        return [None]
    if not data or not all(isinstance(name, str) for name in data):
        raise SetupError(
            "The data is a dict, so it must hold sets under names that are strings, as in "
            f"{{'val': val_loader, 'test': test_loader}}. Its keys are {list(data)[:8]}."
        )
    return list(data)


T = TypeVar("T")
_passes: list[Exchange] = []


def in_pass() -> bool:
    """Whether a pass of ours is running in this process. What it reads is not the loop's own."""
    return bool(_passes)


def run_validation(
    exchange: Exchange,
    sources: Sources,
    model: Any,
    data: Any,
    metrics: Any,
    options: PassOptions,
    observers: Sequence[PassObserver] = (),
    run_layout: RunLayout | None = None,
) -> dict[str, Any]:
    """All of `validate`: a pass over each set of `data`. Every rank must make the call."""
    try:
        sets = options.by_set(data)
    except SetupError:
        # The other ranks are at their opening exchange, and hear of it there.
        exchange.all_gather(lambda: options.by_set(data))
        raise
    scores, names = {}, sorted(sets, key=str)
    with process_warnings.ignoring(options.ignore_warnings):
        for name in names:
            if sets[name].presharded:
                exchange.require_group()
            own = data if name is None else data[name]
            share = partial(share_of, own, sources=sources, options=sets[name])
            with ExitStack() as undo:
                _passes.append(exchange)
                undo.callback(_passes.remove, exchange)
                one = _Pass(exchange, options, observers, share, undo)
                opening = partial(one.open, model, own, metrics, names, run_layout)
                openings = exchange.all_gather(_naming(name)(opening), read_only=True)
                _require_same(
                    "passed different sets", [o and o.sets for o in openings], _sets_in_words
                )
                with _naming(name):
                    one.agree(openings)
                    scores[name] = one.run()
            if run_layout is not None:
                run_layout.note(one.layout, exchange.rank)
            for observer in observers:
                observer.finish(exchange, name, scores[name])
    return scores[None] if None in scores else {str(name): scores[name] for name in sets}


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
    data: dict[str, str] | None  # None until the layout is known.
    weights: Summary
    sharded: bool


class _Closing(NamedTuple):
    states: list[Any]
    scored: int
    evidence: Any
    moved: list[str]
    mixing: str | None
    broadcasts: Broadcasts | None


class _Pass:
    def __init__(
        self,
        exchange: Exchange,
        options: PassOptions,
        observers: Sequence[PassObserver],
        share: Callable[[Layout], Share],
        undo: ExitStack,
    ) -> None:
        self._exchange = exchange
        self._options = options
        self._observers = observers
        self._make_share = share
        self._undo = undo
        self.layout = Layout(exchange.rank, exchange.size)

    def open(
        self, model: Any, data: Any, metrics: Any, sets: list[str | None], run: RunLayout | None
    ) -> _Opening | None:
        """What the ranks must agree on. None for a process that is alone."""
        exchange = self._exchange
        self._given = given_ranks(self._options.data_parallel, run)
        self._model = Model(model)
        self._undo.enter_context(preserved_randomness(data, self._model.device))
        self._metrics = metrics
        self._scorer = Scorer(metrics, self._model.device, warns=exchange.rank == 0)
        self._names = self._scorer.names()
        parallel_groups = (
            self._model.parallel_groups()._replace(given=self._given)
            if exchange.size > 1
            else ParallelGroups()
        )
        # The usual layout is known without asking, which saves an exchange.
        facts = self._open_share() if parallel_groups.plain else None
        self._undo.enter_context(self._model.evaluating())
        self._weights = Weights(self._model)
        if exchange.size == 1:
            return None
        weights = self._weights.checksums(parallel_groups)
        return _Opening(sets, self._scorer.kinds(), facts, weights, self._model.sharded)

    def _open_share(self) -> dict[str, str]:
        with self._warn_on_one_rank():
            self._share = self._make_share(self.layout)
        for observer in self._observers:
            observer.start(self._scorer, self._share)
        return self._share.facts() if self._exchange.size > 1 else {}

    def agree(self, openings: Sequence[Any]) -> None:
        exchange = self._exchange
        if exchange.size == 1:
            self._share.settle([{}], self._gather)
            return
        _, kinds, facts, weights, sharded = zip(*openings, strict=True)
        _require_same("passed different metrics", kinds, _in_words)
        self._names = list(kinds[0])
        if None in facts:
            self.layout = layout_of([each.parallel_groups for each in weights], exchange.rank)
            facts = tuple(self._gather(self._open_share))
        if self._given is None and len(set(sharded)) > 1:
            raise SetupError(
                f"The model is sharded on some ranks only ({by_rank([*map(str, sharded)])}). "
                f"If the ranks hold parts of one model, pass {GROUP_ADVICE}.",
                ranks=odd_ranks(sharded),
            )
        self._in_lockstep = any(sharded) or self.layout.shared
        with self._warn_on_one_rank():
            self._share.settle(facts, self._gather)
        self._undo.enter_context(self._weights.use_rank0_weights(weights, exchange))

    def _gather(self, make: Callable[[], T]) -> list[T]:
        return self.layout.by_dp_rank(self._exchange.all_gather(make))

    def _warn_on_one_rank(self) -> AbstractContextManager[None]:
        """A share warns on dp_rank 0, which may have several ranks."""
        if (
            self.layout.shared
            and self.layout.members[self.layout.dp_rank][0] != self._exchange.rank
        ):
            return process_warnings.muted()
        return nullcontext()

    def run(self) -> dict[str, Any]:
        exchange, scorer, share, layout = self._exchange, self._scorer, self._share, self.layout
        interceptor, isolation, meetings = Interceptor(), None, Meetings(exchange)
        if exchange.size > 1:
            self._undo.enter_context(interceptor.installed())
            isolation = Isolation(interceptor, self._metrics, self._model.device)
            isolation.meet = meetings.meet
        alone: Any = isolation.compute if isolation else lambda compute, *args: compute(*args)
        progress = Progress(share.length, self._options.progress and exchange.rank == 0)
        step = self._options.step or default_step
        loop = Loop(
            self._model, step, scorer, share, layout, exchange, isolation, self._observers, progress
        )
        batches: Any = iter(share)
        self._undo.callback(batches.close)
        self._undo.callback(loop.close)
        lockstep = None
        if isolation and self._in_lockstep:
            lockstep = Lockstep(loop, interceptor)
            isolation.meet = lockstep.meet
            lockstep.run(batches)
        bulky: dict[str, Any] = {}

        # The ranks have agreed on the names, so the states travel in that order without them.
        names = [name for name in self._names if not scorer.is_at_root(name)]

        def finish() -> _Closing | None:
            if not lockstep and not loop.run(batches):
                return None
            bulky.update(alone(lambda: scorer.states(at_root=True)))
            own = alone(lambda: scorer.states(at_root=False))
            shared = [own.pop(name) for name in names]
            bulky.update(own)
            return _Closing(
                shared,
                loop.scored,
                share.evidence(),
                self._weights.moved()[:4] if layout.dp_size > 1 else [],
                (lockstep.mixing if lockstep else None)
                or (isolation.unconfirmed if isolation else None),
                isolation.broadcasts() if isolation else None,
            )

        def parts(sent: Any) -> dict[str, Any]:
            return dict(zip(names, sent.states, strict=True)) if sent else {}

        closings = self._verified(meetings.close(finish, parts))
        states = [each.states for each in closings]
        device_type = self._model.device.type if self._model.device else "cpu"
        with torch.autocast(device_type, enabled=False):
            # The last exchange comes first, so that a rank that fails below leaves none waiting.
            results = exchange.at_root(bulky, partial(alone, scorer.compute)) if bulky else {}
            for number, name in enumerate(names):
                results[name] = alone(scorer.result, name, [own[number] for own in states])
        return {name: results[name] for name in self._names}

    def _verified(self, sent: Sequence[_Closing | None]) -> list[_Closing]:
        if stopped := [rank for rank, each in enumerate(sent) if each is None]:
            raise RankError(
                f"`validate` stopped early on {name_ranks(stopped)}, which lost the process "
                "group's store. The launcher or process that hosts the store has exited or was "
                "killed.",
                ranks=stopped,
            )
        closings = [each for each in sent if each is not None]
        if not any(each.scored for each in closings):
            raise SetupError(
                "The validation data has no batch on any rank, so there is no score. It may be "
                "empty, shorter than one batch with drop_last=True, or an iterator that is used "
                "up, or `step` returned None for every batch."
            )
        require_same_broadcasts([each.broadcasts for each in closings])
        # In a pipeline, only the stage that scores has seen the targets.
        dp_size = ([closings[rank] for rank in ranks] for ranks in self.layout.members)
        evidence = [max(dp_rank, key=lambda each: each.scored).evidence for dp_rank in dp_size]
        with self._warn_on_one_rank():
            self._share.verify(evidence, self._gather)
        if self._exchange.rank == 0:
            _warn(closings)
        return closings


def _warn(closings: Sequence[_Closing]) -> None:
    moved = next((each.moved for each in closings if each.moved), None)
    if moved and any(each.scored for each in closings[1:]):
        caveat(
            "state-moves",
            f"The model's state changed during the pass, as in {', '.join(map(repr, moved))}. "
            "Each rank sees only its own batches, so if the output depends on that state, the "
            "score depends on the number of ranks. For the score of one process, pass "
            "presharded=True with a list of all batches on rank 0, and an empty one elsewhere.",
        )
    if mixing := next((each.mixing for each in closings if each.mixing), None):
        caveat(
            "step-communicates",
            f"The model or `step` exchanges values through {mixing}, between ranks that got "
            "different batches. If a row's result depends on other ranks' rows, the score is "
            "wrong: skip that call in evaluation mode. If those ranks should share one batch, "
            f"pass {GROUP_ADVICE}.",
        )


def _require_same(complaint: str, values: Sequence[T], words: Callable[[T], str]) -> None:
    if values.count(values[0]) != len(values):
        found = by_rank([words(value) for value in values])
        raise SetupError(f"The ranks {complaint} ({found}).", ranks=odd_ranks(values))


def _sets_in_words(names: Any) -> str:
    return "one set" if None in names else str(names)


def _in_words(kinds: dict[str, str]) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in sorted(kinds.items()))
