"""A pass: an opening exchange to agree on the data, the batches, and a closing exchange."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from itertools import takewhile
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
from ray_syncval._base.warn import process_warnings, warn, warning_names
from ray_syncval._data.choose import share_of
from ray_syncval._data.share import DataOptions, Share, Sources
from ray_syncval._distributed.exchange import Exchange, Parts
from ray_syncval._distributed.groups import (
    GROUP_ADVICE,
    Layout,
    ParallelGroups,
    Ranks,
    RunLayout,
    given_ranks,
    layout_of,
)
from ray_syncval._metrics.base import BatchPosition, require_callable
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._validation.collective_guard import Guard
from ray_syncval._validation.lockstep import Lockstep
from ray_syncval._validation.loop import (
    FrameworkLoop,
    Loop,
    PassObserver,
    Progress,
    ScoringLoop,
    Step,
    default_step,
)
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
    resample: bool | None = None  # Also for the observers.
    resample_by: Callable[..., Any] | None = None

    def by_set(self, data: Any) -> dict[str | None, DataOptions]:
        """Check the options, and give each set's. Data that is one set has the name None."""
        if self.step is not None and not callable(self.step):
            raise SetupError(f"`step` must be a function of (model, batch), not {self.step!r}.")
        require_callable("validate", resample_by=self.resample_by)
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
_passes: list["_Pass"] = []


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
    with exchange.exclusive(), process_warnings.ignoring(options.ignore_warnings):
        for name in names:
            if sets[name].presharded:
                exchange.require_group()
            own = data if name is None else data[name]
            with _ScoringPass(exchange, sources, own, sets[name]) as one:
                opening = partial(one.open_for, model, metrics, options, observers, run_layout)
                sent = exchange.all_gather(partial(_open_set, name, names, opening), read_only=True)
                _require_same("passed different sets", [sets for sets, _ in sent], _sets_in_words)
                with _naming(name):
                    scores[name] = one.run([each for _, each in sent])
            if run_layout is not None:
                run_layout.note(one.layout, exchange.rank)
            for observer in observers:
                observer.finish(exchange, name, scores[name])
    return scores[None] if None in scores else {str(name): scores[name] for name in sets}


def run_steps(
    exchange: Exchange,
    sources: Sources,
    model: Any,
    data: Any,
    options: DataOptions,
    step: Callable[[BatchPosition | None, Any], object],
    *,
    trial: int | None = None,
) -> str | None:
    """A pass for a framework, which owns modes, devices and results. Every rank must make the call.

    `step` gets each batch once, on one rank. A batch with no position is a replay, of which it must
    keep nothing. A `trial` runs that many batches of each share, and leaves the rows unchecked.
    Returns the first collective that may have carried values from one rank's batch to another's.
    """
    with _Pass(exchange, sources, data, options) as one:
        one.agree(exchange.all_gather(lambda: one.open(Model(model)), read_only=True))
        loop = FrameworkLoop(*one.loop_parts(), step)
        closings = one.run_batches(loop, list, trial=trial)
        if not one.in_lockstep:
            loop.replay_if_idle([each.scored for each in closings])
    return next((each.mixing for each in closings if each.mixing), None)


def _open_set(name: str | None, names: list[str | None], opening: Callable[[], T]) -> tuple[Any, T]:
    with _naming(name):
        return names, opening()


@contextmanager
def _naming(name: str | None) -> Iterator[None]:
    try:
        yield
    except SyncValError as error:
        if name is not None:
            error.args = (f"In the set {name!r}: {error}",)
        raise


class _Opening(NamedTuple):
    data: dict[str, str] | None  # None until the layout is known.
    weights: Summary
    sharded: bool


class _Closing(NamedTuple):
    scored: int
    evidence: Any
    mixing: str | None
    results: Any


class _Pass(ExitStack):
    """Deals one set's batches to the ranks, which run them on the same weights."""

    def __init__(
        self, exchange: Exchange, sources: Sources, data: Any, options: DataOptions
    ) -> None:
        super().__init__()
        self._exchange = exchange
        self._data, self._sources = data, sources
        self._make_share = partial(share_of, data, sources=sources, options=options)
        self._guard = Guard()
        self.layout = Layout(exchange.rank, exchange.size)
        self.in_lockstep = False
        self.enter_context(exchange.exclusive())
        _passes.append(self)
        self.callback(_passes.remove, self)

    def open(self, model: Model, given: Ranks | None = None) -> _Opening | None:
        """What the ranks must agree on. None for a process that is alone."""
        self._model = model
        self.enter_context(preserved_randomness(self._data))
        is_alone = self._exchange.size == 1
        groups = ParallelGroups() if is_alone else model.parallel_groups()._replace(given=given)
        # The usual layout is known without asking, which saves an exchange.
        facts = self._open_share() if groups.plain else None
        self._ready_model()
        self._weights = Weights(model)
        return None if is_alone else _Opening(facts, self._weights.checksums(groups), model.sharded)

    def _ready_model(self) -> None:
        self.callback(self._model.reshard)

    def _open_share(self) -> dict[str, str]:
        with self._warn_on_one_rank():
            self._share = self._make_share(self.layout)
        return self._share.facts() if self._exchange.size > 1 else {}

    def agree(self, openings: Sequence[Any]) -> None:
        exchange = self._exchange
        if exchange.size == 1:
            self._share.settle([{}], self._gather)
            return
        facts, weights, sharded = zip(*openings, strict=True)
        if None in facts:
            self.layout = layout_of([each.parallel_groups for each in weights], exchange.rank)
            facts = tuple(self._gather(self._open_share))
        if weights[0].parallel_groups.given is None and len(set(sharded)) > 1:
            raise SetupError(
                f"The model is sharded on some ranks only ({by_rank([*map(str, sharded)])}). "
                f"If the ranks hold parts of one model, pass {GROUP_ADVICE}.",
                ranks=odd_ranks(sharded),
            )
        self.in_lockstep = any(sharded) or self.layout.shared
        with self._warn_on_one_rank():
            self._share.settle(facts, self._gather)
        self.enter_context(self._weights.use_rank0_weights(weights, exchange))
        self.enter_context(self._guard.installed())

    def _gather(self, make: Callable[[], T]) -> list[T]:
        return self.layout.by_dp_rank(self._exchange.all_gather(make))

    def _warn_on_one_rank(self) -> AbstractContextManager[None]:
        """A share warns on dp_rank 0, which may have several ranks."""
        layout = self.layout
        if layout.shared and layout.members[layout.dp_rank][0] != self._exchange.rank:
            return process_warnings.muted()
        return nullcontext()

    def loop_parts(self) -> tuple[Model, Share, Layout, Exchange, Guard]:
        return self._model, self._share, self.layout, self._exchange, self._guard

    def run_batches(
        self,
        loop: Loop,
        results: Callable[[], Any],
        parts: Parts | None = None,
        *,
        trial: int | None = None,
    ) -> list[_Closing]:
        """Run this rank's share, and exchange every rank's `results()`."""
        share = self._share
        batches: Any = iter(share)
        self.callback(batches.close)
        if trial is not None:
            batches = takewhile(lambda item: item[0].order[1] < trial, batches)
        lockstep = Lockstep(loop) if self.in_lockstep else None
        if lockstep:
            lockstep.run(batches)

        def finish() -> _Closing | None:
            if not lockstep and not loop.run(batches):
                return None
            mixing = (lockstep and lockstep.mixing) or self._guard.on_another_thread
            evidence = share.evidence() if trial is None else None
            return _Closing(loop.scored, evidence, mixing, results())

        closings = _complete(self._exchange.all_gather(finish, parts))
        if trial is None:
            # In a pipeline, only the stage that scores has seen the targets.
            sharers = ([closings[rank] for rank in ranks] for ranks in self.layout.members)
            evidence = [max(some, key=lambda each: each.scored).evidence for some in sharers]
            with self._warn_on_one_rank():
                share.verify(evidence, self._gather)
        return closings


class _ScoringPass(_Pass):
    """The pass of `validate`: in evaluation mode, with metrics, and leaving no trace."""

    def open_for(
        self,
        model: Any,
        metrics: Any,
        options: PassOptions,
        observers: Sequence[PassObserver],
        run: RunLayout | None,
    ) -> tuple[dict[str, str], _Opening | None]:
        self._options, self._observers = options, observers
        given, model = given_ranks(options.data_parallel, run), Model(model)
        self._scorer = Scorer(metrics, model.device, warns=self._exchange.rank == 0)
        opening = self.open(model, given)
        return self._scorer.kinds() if opening else {}, opening

    def _ready_model(self) -> None:
        self.enter_context(self._model.evaluating())

    def _open_share(self) -> dict[str, str]:
        facts = super()._open_share()
        self._share.follows_rows = self._scorer.follows_rows or bool(self._observers)
        for observer in self._observers:
            observer.start(self._scorer, self._share)
        return facts

    def run(self, sent: Sequence[tuple[dict[str, str], Any]]) -> dict[str, Any]:
        exchange, scorer, options = self._exchange, self._scorer, self._options
        kinds, openings = zip(*sent, strict=True)
        _require_same("passed different metrics", kinds, _in_words)
        self.agree(openings)
        alone: Any = self._guard.alone if exchange.size > 1 else lambda fn, *args: fn(*args)
        names = list(kinds[0] or scorer.names())
        # The ranks have agreed on the names, so the states travel in that order without them.
        shared = [name for name in names if not scorer.is_at_root(name)]
        bulky: dict[str, Any] = {}

        def results() -> tuple[list[Any], list[str]]:
            bulky.update(scorer.states(at_root=True))
            own = scorer.states(at_root=False)
            moved = self._weights.moved()[:4] if self.layout.dp_size > 1 else []
            return [own[name] for name in shared], moved

        def parts(closing: _Closing | None) -> dict[str, Any]:
            return dict(zip(shared, closing.results[0], strict=True)) if closing else {}

        progress = Progress(self._share.length, options.progress and exchange.rank == 0)
        step = options.step or default_step
        loader = self._sources.unwrapped(self._data)
        loop = ScoringLoop(*self.loop_parts(), step, scorer, self._observers, progress, loader)
        self.callback(lambda: progress.close(loop.scored + loop.skipped))
        closings = self.run_batches(loop, partial(alone, results), parts)
        if exchange.rank == 0:
            _warn(closings)
        with torch.autocast(self._model.device_type, enabled=False):
            # The last exchange comes first, so that a rank that fails below leaves none waiting.
            scores = exchange.at_root(bulky, partial(alone, scorer.compute)) if bulky else {}
            scores |= alone(scorer.compute, [parts(each) for each in closings])
        return {name: scores[name] for name in names}


def _complete(sent: Sequence[_Closing | None]) -> list[_Closing]:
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
    return closings


def _warn(closings: Sequence[_Closing]) -> None:
    moved = next((each.results[1] for each in closings if each.results[1]), None)
    if moved and any(each.scored for each in closings[1:]):
        warn(
            f"The model's state changed during the pass, as in {', '.join(map(repr, moved))}. "
            "Each rank sees only its own batches, so if the output depends on that state, the "
            "score depends on the number of ranks. For the score of one process, pass "
            "presharded=True with a list of all batches on rank 0, and an empty one elsewhere.",
            name="state-moves",
        )
    if mixing := next((each.mixing for each in closings if each.mixing), None):
        warn(
            f"During a step, {mixing} exchanged values between ranks that got different batches. "
            "If a row's result depends on other ranks' rows, the score is wrong: skip that call "
            f"in evaluation mode. If those ranks should share one batch, pass {GROUP_ADVICE}.",
            name="step-communicates",
        )


def _require_same(complaint: str, values: Sequence[T], words: Callable[[T], str]) -> None:
    if values.count(values[0]) != len(values):
        found = by_rank([words(value) for value in values])
        raise SetupError(f"The ranks {complaint} ({found}).", ranks=odd_ranks(values))


def _sets_in_words(names: Any) -> str:
    return "one set" if None in names else str(names)


def _in_words(kinds: dict[str, str]) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in sorted(kinds.items()))
