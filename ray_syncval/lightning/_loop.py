"""Gives the batches of Lightning's evaluation loop to our pass, and leaves Lightning its hooks.

Where steps depend on earlier ones, what the pass did is taken back and every rank runs every batch.
Where that cannot give one device's values either, Lightning's own evaluation runs.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from ray_syncval._base.code import WORLD_SIZE, Reading, collectives_among, read
from ray_syncval._base.errors import LimitError, RankError, SetupError, SyncValError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import process_warnings, warn
from ray_syncval._data.observer import left_alone
from ray_syncval._data.plan import plan_of, splits_itself
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.frameworks import random_states
from ray_syncval._tensors.batches import count_rows, to_host
from ray_syncval._validation.collective_guard import noting, refused_call
from ray_syncval._validation.hooks import NEEDLESS, TIMING, Hooks
from ray_syncval._validation.kept import Kept, Path, attribute_of, name_of, named, run_all
from ray_syncval._validation.model import preserved_randomness
from ray_syncval._validation.run import run_steps
from ray_syncval.lightning._logs import HookLogs, StepLogs, forget_logs
from ray_syncval.lightning._metrics import LiveMetrics, holders, monai_rows
from ray_syncval.lightning._sums import LoggedSums

_CALL = "Lightning's evaluation"
_LOGGING = {"log", "log_dict", "log_metrics", "callback_metrics", "report"}
_RANKS = re.compile(r"\w*(world_size|devices|device_count|gpus|ranks)|torch\.distributed\..*")
_CLOCKS = {"time", "time_ns", "perf_counter", "monotonic", "now", "max_memory_allocated"}
_ASK = "ray_syncval.lightning.with_exact_validation(trainer)"
_HIDDEN = (
    "an epoch-end hook works with its own rank's rows; keep them in a list or a torchmetrics "
    "object that is an attribute of the module or a callback"
)
_DRAWS = (
    "validation draws random numbers, so other batches would change those of training. To allow "
    f"that, call {_ASK}"
)


@dataclass(frozen=True)
class Options:
    """Those of `with_exact_validation`."""

    presharded: Any = None
    expected_rows: Any = None
    ignored_warnings: frozenset[str] = frozenset()
    is_asked_for: bool = False  # Otherwise the script must go on as under `TorchTrainer`.

    def by_loader(self, count: int) -> list[DataOptions]:
        columns = []
        for name in ("presharded", "expected_rows"):
            value = getattr(self, name)
            columns.append(value if isinstance(value, list | tuple) else [value] * count)
            if len(columns[-1]) != count:
                raise SetupError(f"`{name}` is {value!r}, but the number of loaders is {count}.")
        return [DataOptions(*values) for values in zip(*columns, strict=True)]

    def raises(self, error: SyncValError) -> bool:
        """Whether the error of a pass is the user's to see, and no reason for Lightning's own."""
        if isinstance(error, SetupError):
            return self.presharded is not None or self.expected_rows is not None
        return self.is_asked_for


class _Inexact(Exception):
    """Why Lightning's own evaluation must run. All ranks raise it alike."""


class _Chained(Exception):
    """The steps cannot be dealt out, as they build on each other. All ranks raise it alike."""


class ExactLoop:
    """Puts its methods in the place of a loop's. No closures, as `ddp_spawn` pickles a trainer."""

    # While it runs.
    _sums: LoggedSums
    _until_the_end: ExitStack
    _hooks: Hooks
    _kept: list[Kept]

    def __init__(self, loop: Any, options: Options, metrics: LiveMetrics) -> None:
        self._loop, self._options, self._metrics = loop, options, metrics
        self._is_left = False  # To Lightning, until the trainer's next call.
        self._runs_all = False  # Whether every rank runs every batch.
        # Whether it does so for rows that are kept out of our sight. False if that did not help.
        self._is_hidden: bool | None = None
        self._code: dict[str, Reading] = {}
        self._last_read: Any = None
        loop.setup_data, loop.run = self.setup_data, self.run
        loop._combined_loader = None  # An earlier run may have left loaders that are split.

    def setup_data(self) -> None:
        """Leaves the loaders whole, so that the limits count the batches of one device."""
        loop, before = self._loop, self._loop._max_batches
        if loop._combined_loader is None:
            if self._is_left:
                loop._results.clear()  # Lightning refuses a key that comes with other options.
            self._is_left, self._runs_all, self._is_hidden, self._code = False, False, None, {}
        if self._is_left or loop.trainer.world_size == 1:
            type(loop).setup_data(loop)
            return
        with replaced(loop.trainer._accelerator_connector, use_distributed_sampler=False):
            type(loop).setup_data(loop)
        if loop._combined_loader is not None and loop._max_batches is not before:
            limit = getattr(loop.trainer, self._limit)
            for number, loader in enumerate(loop._combined_loader.flattened):
                if _is_indexed(loader) and splits_itself(loader):
                    count = len(plan_of(loader))
                    most = min(count, limit) if isinstance(limit, int) else int(count * limit)
                    loop._max_batches[number] = most

    def run(self) -> Any:
        loop, ignored = self._loop, self._options.ignored_warnings
        with process_warnings.ignoring(ignored), left_alone(), ExitStack() as stack:
            sums, ours = LoggedSums(loop, self._metrics), dict[str, Any]()
            if loop.trainer.world_size > 1 and (not self._is_left or loop._combined_loader is None):
                ours = {"reset": self._reset, "on_run_start": self._start}
                ours["_on_evaluation_epoch_end"] = self._end_epoch
            elif sums and not (dist.is_initialized() and dist.get_world_size() > 1):
                ours = {"_evaluation_step": sums.step_alone}
                ours["_on_evaluation_epoch_end"] = self._end_epoch_alone
                stack.enter_context(sums.watching_logs())
            stack.enter_context(replaced(self, _sums=sums, _until_the_end=stack, _kept=[]))
            stack.enter_context(sums.watching_metrics() if ours else nullcontext())
            stack.enter_context(replaced(loop, **ours))
            return type(loop).run(loop)

    @property
    def _limit(self) -> str:
        return "limit_test_batches" if self._loop.trainer.testing else "limit_val_batches"

    def _reset(self) -> None:
        """Leaves Lightning itself no batch to fetch."""
        loop, loaders = self._loop, self._loop._combined_loader
        set_epoch = import_module(type(loop).__module__)._set_sampler_epoch
        for loader in loaders.flattened:
            set_epoch(loader, loop.trainer.fit_loop.epoch_progress.current.processed)
        nothing = type(loaders)([range(0) for _ in loaders.flattened], "sequential")
        with replaced(loop, _combined_loader=nothing):
            type(loop).reset(loop)

    def _start(self) -> None:
        loop, exchange = self._loop, current_context().exchange(_CALL)
        type(loop).on_run_start(loop)
        self._runs_all = exchange.from_root(lambda: self._runs_all)  # Their callbacks may differ.
        try:
            with monai_rows(loop.trainer) as self._has_monai:
                try:
                    self._score(exchange)
                except _Chained:
                    self._runs_all = True
                    self._forget()
                    self._score(exchange)
        except _Inexact as reason:
            if exchange.size == loop.trainer.world_size:
                exchange.all_gather(bool)  # Raises if the cause was a rank that is lost.
            self._leave_to_lightning(str(reason).rstrip("."))
        else:
            loop.batch_progress.is_last_batch = True
            _draw_as_lightning(loop, is_new=loop._combined_loader is not self._last_read)
            self._last_read = loop._combined_loader

    def _read_hooks(self) -> None:
        trainer = self._loop.trainer
        if not self._code:
            stage, held = "test" if trainer.testing else "validation", holders(trainer)
            steps = f"on_{stage}_batch_start", f"{stage}_step", f"on_{stage}_batch_end"
            self._hooks = Hooks(held, trainer.lightning_module, steps)
            # The guard stops a step's collective in time, but must let a sharded model's pass.
            has = self._has_strategy
            is_ddp = has("DDPStrategy") and not has("DeepSpeedStrategy")
            names = {
                "step": () if is_ddp else steps,
                "end": (f"on_{stage}_epoch_end", f"on_{stage}_end"),
                "training": ("on_train_epoch_end",),
                "last": ("on_train_end", "on_fit_end", "teardown"),
            }
            # `monai_rows` leaves such a metric nothing to gather.
            enters = partial(operator.ne, "monai.metrics.metric") if self._has_monai else bool
            self._code = {k: read(held.values(), *v, enters=enters) for k, v in names.items()}

    def _forget(self) -> None:
        forget_logs(self._loop._results)
        self._loop.trainer._logger_connector.epoch_end_reached()
        self._loop._logged_outputs.clear()
        self._sums.forget()

    def _leave_to_lightning(self, reason: str) -> None:
        loop, loaders = self._loop, self._loop._combined_loader
        self._is_left = True
        self._forget()
        # The loaders get their samplers now. The hook that made them is not called again.
        source = replace(loop._data_source, instance=loaders)
        with replaced(loop, _data_source=source), preserved_randomness():
            loop._combined_loader = None
            type(loop).setup_data(loop)
        type(loop).reset(loop)
        self._warn(
            "Lightning's own evaluation runs, so its values may count padded rows or be one "
            f"rank's. The cause: {reason}."
        )

    def _score(self, exchange: Exchange) -> None:
        """Leave one device's values on every rank, or else everything as it was."""
        self._rows, self._doubts, self._kept = 0, set[str](), []
        self._links: set[str] = set()  # Why every rank has run every batch.
        progress = self._loop.batch_progress
        with ExitStack() as undo:
            undo.callback(progress.load_state_dict, progress.state_dict())
            self._score_loaders(exchange, undo)
            undo.pop_all()
        self._runs_all = bool(self._links)  # A step may only have filled a cache.
        if self._links and exchange.rank == 0 and not self._loop.trainer.sanity_checking:
            links = "; ".join(sorted(self._links))
            warn(f"Every rank runs every validation batch, which is exact but slower: {links}.")

    def _score_loaders(self, exchange: Exchange, undo: ExitStack) -> None:
        loop, trainer = self._loop, self._loop.trainer
        shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas")
        if self._has_strategy("XLAStrategy") or shares != exchange.size:
            kind = type(trainer.strategy).__name__
            raise _Inexact(f"under this {kind}, a rank cannot run batches of its own")
        sets = self._sets()
        with _giving_up():
            _agree_on(exchange, self._obstacle)
        for position, (number, data, options) in enumerate(sets):
            if position:
                loop._store_dataloader_outputs()
            self._score_loader(exchange, number, data, options, undo)
        if collectives_among(end := self._code["end"].names):
            apart = set[Path]().union(*(kept.apart for kept in self._kept))
            if not self._has_all or named(apart, end):
                raise _Inexact(
                    "an epoch-end hook gathers what is in no list of the module or a callback. "
                    "Append each batch's values to such a list"
                )
            self._until_the_end.enter_context(replaced(trainer.strategy, all_gather=self._gather))

    def _gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """What every rank holds whole comes once, as the part of a single rank."""
        parts = current_context().exchange("self.all_gather").all_gather(lambda: to_host(tensor))
        if len({part.shape for part in parts}) > 1:
            joined = torch.cat(parts)[None]
        elif all(part.isclose(parts[0], equal_nan=True).all() for part in parts):
            return parts[0][None].to(tensor.device)
        else:
            joined = torch.stack(parts)
        self._doubts.add("an epoch-end hook gathers values that are each rank's own")
        return joined.to(tensor.device)

    @property
    def _has_all(self) -> bool:
        return bool(self._metrics.merged) or any(kept.merged for kept in self._kept)

    def _obstacle(self) -> str | None:
        """What shows before any batch has run."""
        loop, trainer = self._loop, self._loop.trainer
        self._read_hooks()
        if type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            return "the step takes `dataloader_iter`. Have it take `batch`"
        if not loop._is_sequential and self._options.presharded is None:
            for loader in loop._combined_loader.flattened:
                if not _is_indexed(loader) or splits_itself(loader):
                    return "a CombinedLoader in this mode must hold whole, map-style DataLoaders"
        end, size = self._code["end"].names, trainer.world_size
        numbers = {number for _, number in self._code["end"].numbers}
        # `self.all_gather` can do as on one rank, unless the hook counts on a part for each.
        if collectives_among(end) == ["all_gather"] and not any(map(_RANKS.fullmatch, end)):
            if numbers & {size, 1 / size} and not self._options.is_asked_for:
                return (
                    f"an epoch-end hook gathers, and may take {size} for the number of ranks. "
                    f"{NEEDLESS}. If it does not, call {_ASK}"
                )
            end = set()
        if calls := collectives_among(end | self._code["step"].names):
            return f"a step or an epoch-end hook uses `{calls[0]}`. {NEEDLESS}"
        return None

    def _has_strategy(self, name: str) -> bool:
        return any(kind.__name__ == name for kind in type(self._loop.trainer.strategy).__mro__)

    def _sets(self) -> list[tuple[int, Any, DataOptions]]:
        """Each loader that has batches, behind its `dataloader_idx`."""
        loop, loaders = self._loop, self._loop._combined_loader
        if not loop._is_sequential:
            (options,) = self._options.by_loader(1)
            return [(0, _side_by_side(loop), replace(options, presharded=bool(options.presharded)))]
        limit = getattr(loop.trainer, self._limit)
        is_limited = isinstance(limit, int) or limit != 1.0 or loop.trainer.sanity_checking
        given = self._options.by_loader(len(loaders.flattened))
        return [
            (number, data, replace(options, max_batches=most or None) if is_limited else options)
            for number, (data, options, most) in enumerate(
                zip(loaders.flattened, given, loop.max_batches, strict=True)
            )
            if most or options.presharded  # Another rank's share may have batches.
        ]

    def _score_loader(
        self, exchange: Exchange, number: int, data: Any, options: DataOptions, undo: ExitStack
    ) -> None:
        loop, trainer, metrics = self._loop, self._loop.trainer, self._metrics
        strategy, sources = trainer.strategy, current_context().sources
        trial = None
        if trainer.sanity_checking or trainer.fast_dev_run:  # These only show that the code runs.
            options = replace(options, expected_rows=None)
            if options.presharded or sources.origin_of(data):
                trial, options = loop.max_batches[number], replace(options, max_batches=None)
        is_whole = not (options.presharded or sources.origin_of(data))
        runs_all = is_whole and self._runs_all
        is_copy = runs_all and exchange.rank > 0  # Then only rank 0's logs and metrics count.
        metrics.split(exchange.rank)
        kept, logs = Kept(self._hooks), StepLogs(loop._results, metrics)
        undo.callback(kept.restore)
        undo.callback(restore_metrics := metrics.saved())
        self._kept.append(kept)
        watches_draws = not self._options.is_asked_for
        has_run, states = False, None

        def step(position: BatchPosition | None, batch: Any) -> None:
            nonlocal has_run, states
            logs.order = position.order if position and not is_copy else None
            if position is None:
                self._replay(batch, number, has_run=has_run)
                return
            # A loader draws a seed as it starts, and a CombinedLoader may start one anew.
            if watches_draws and not (has_run and loop._is_sequential):
                states = random_states()
            has_run = True
            if is_copy:
                loop._evaluation_step(batch, position.order[1], number, None)
            else:
                self._rows += position.asked or count_rows(batch) or 1
                self._sums.step(position, batch, number)
                metrics.note_batch(position.order)
            kept.note_batch(position.order)
            if watches_draws and random_states() != states:
                raise SetupError(_DRAWS)

        model = strategy.model
        # DDP's forward would wait for all ranks, to share the buffers.
        inner = trainer.lightning_module if isinstance(model, DistributedDataParallel) else model
        run = run_all if runs_all else partial(run_steps, trial=trial)
        try:
            with (
                logs.recording(),
                self._sums.watching_logs(),
                metrics.stepping(exchange.rank),
                replaced(strategy, _model=inner),
            ):
                mixing = run(exchange, sources, model, data, options, step)
        except (RankError, SetupError) as error:
            if call := refused_call(error):
                raise _Inexact(f"a step calls {call}. {NEEDLESS}") from error
            if _DRAWS in str(error):
                raise _Inexact(_DRAWS) from error
            error.args = (str(error).replace("max_batches", self._limit),)
            if self._options.raises(error):
                raise
            if is_whole and not runs_all and isinstance(error, RankError):
                raise _Chained from error  # A step may need what the first batch's has set.
            raise _Inexact(error) from error
        if is_copy:
            restore_metrics()
        with _giving_up():
            kept.compare(exchange, is_idle=not has_run)
            links = metrics.merge(exchange) | logs.merge(exchange, strategy.root_device)
            if names := self._read_apart() | {*map(name_of, kept.carried)}:
                links.add(
                    f"the steps update {', '.join(sorted(names))} from earlier batches; instead "
                    "only append to a list, count with `+=` or update a torchmetrics object"
                )
            links = links.union(*exchange.all_gather(links.copy))
            if runs_all:
                links.update([_HIDDEN] if self._is_hidden else [])
                kept.merged, kept.apart = kept.merged | kept.apart, set()
            elif links and is_whole:
                raise _Chained
            elif kept.merged:
                kept.merge(exchange, strategy.root_device)
            if kept.merged:
                _agree_on(exchange, lambda: self._counts_on_shares(kept, data))
        (self._links if runs_all else self._doubts).update(links)
        if mixing:
            self._doubts.add(f"a step calls {mixing}, though the ranks run different batches")

    def _replay(self, batch: Any, number: int, *, has_run: bool) -> None:
        """Run a batch that counts elsewhere. A rank's only step leaves it attributes for hooks."""
        loop, kept, restore_metrics = self._loop, Kept(self._hooks), self._metrics.saved()
        with replaced(loop.trainer._logger_connector, update_eval_step_metrics=bool):
            loop._evaluation_step(batch, 0, number, None)
        kept.restore(attributes=has_run)
        restore_metrics()

    def _counts_on_shares(self, kept: Kept, data: Any) -> str | None:
        """Code that takes what is now whole for one rank's part."""
        end, training = self._code["end"], self._code["training"]
        codes = [code for code in (end, training) if named(kept.merged, code.names)]
        whole, counts = {*map(attribute_of, kept.merged)}, bool(kept.sums)
        scaling = partial(self._hooks.scaling, codes, whole, data, self._rows, counts=counts)
        for is_sure, reason in () if self._options.is_asked_for else scaling().items():
            self._doubts.add(reason := f"{reason}. If no score depends on that, call {_ASK}")
            if is_sure:
                return reason
        # A script may define the module, whose own gather is dealt with.
        script = self._hooks.callers().names.difference(collectives_among(end.names))
        later = {"`on_train_epoch_end`": training.names, "a last hook": self._code["last"].names}
        for who, names in (*later.items(), ("the script", script)):
            joins = collectives_among(names) or (names is training.names and "reduce_fx" in names)
            if joins and (joined := named(kept.merged, names)):
                return f"{who} gathers {min(joined)} from the ranks. {NEEDLESS}"
        return None

    def _read_apart(self) -> set[str]:
        """What each rank has of its own rows only, and a hook that logs reads."""
        apart = set[Path]().union(*(kept.apart for kept in self._kept))
        hooks = self._code["end"].names, self._code["training"].names
        return set().union(*(named(apart, names) for names in hooks if names & _LOGGING))

    def _end_epoch(self) -> None:
        loop = self._loop
        if self._is_left:
            type(loop)._on_evaluation_epoch_end(loop)
            return
        logs, are_apart = HookLogs(loop), bool(self._read_apart())
        alone = nullcontext() if are_apart else self._metrics.as_one_process()
        has_all, end = self._has_all, self._code["end"]
        with logs.recording(), alone, noting() as calls:
            type(loop)._on_evaluation_epoch_end(loop)
        exchange = current_context().exchange(_CALL)
        names = logs.merge(exchange, self._rows, are_apart=are_apart, has_all=has_all)
        if end.names & _CLOCKS:
            names = [name for name in names if not TIMING.search(name.lower())]
        if names:
            self._doubts.add(f"{names} may be one rank's, as {_HIDDEN}")
            is_untried = self._is_hidden is None and not self._links
            self._is_hidden = is_untried and not any(map(WORLD_SIZE.fullmatch, end.values))
            self._runs_all = self._is_hidden or bool(self._links - {_HIDDEN})
        for call in calls if has_all else ():  # The hook's code may not have shown it.
            if ("gather" in call or "reduce" in call) and "torchmetrics" not in call:
                self._doubts.add(f"an epoch-end hook calls {call}, though it has all ranks' rows")
        self._sums.finish(exchange)
        if self._doubts and not loop.trainer.sanity_checking:
            reasons = "; ".join(sorted(self._doubts))
            self._warn(f"Some of Lightning's values may not be those of one device: {reasons}.")

    def _end_epoch_alone(self) -> None:
        type(self._loop)._on_evaluation_epoch_end(self._loop)
        self._sums.finish(current_context().exchange(_CALL))

    def _warn(self, message: str) -> None:
        if self._loop.trainer.is_global_zero:
            warn(message, name="inexact-validation")


@contextmanager
def _giving_up() -> Iterator[None]:
    """For our own work, whose failure must not cost the user a result."""
    try:
        yield
    except (LimitError, RankError, SetupError) as error:
        raise _Inexact(error) from error


def _agree_on(exchange: Exchange, obstacle: Callable[[], str | None]) -> None:
    if reason := next(filter(None, exchange.all_gather(obstacle)), None):
        raise _Inexact(reason)


def _is_indexed(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None) if isinstance(loader, DataLoader) else None
    return dataset is not None and not isinstance(dataset, IterableDataset)


def _side_by_side(loop: Any) -> Iterator[Any]:
    """The batches of a CombinedLoader. Only Lightning's fetcher knows what the limits mean."""
    fetcher, loaders = type(loop._data_fetcher)(), loop._combined_loader
    loaders.limits = loop.max_batches
    fetcher.setup(loaders)
    for batch, _, _ in fetcher:
        yield batch


def _draw_as_lightning(loop: Any, *, is_new: bool) -> None:
    """Each read of a DataLoader draws a seed. Without that, training would get other numbers."""
    loaders, size = loop._combined_loader, loop.trainer.world_size
    is_cycled = loaders._mode == "max_size_cycle" and all(map(_is_indexed, loaders.flattened))
    lengths = [math.ceil(len(each) / size) if is_cycled else 1 for each in loaders.flattened]
    steps = max(map(min, lengths, loop.max_batches))
    for given, length in zip(loaders.flattened, lengths, strict=True):
        loader = current_context().sources.unwrapped(given)
        if isinstance(loader, DataLoader):
            reads = is_new if loader.persistent_workers else math.ceil(steps / max(length, 1))
            for _ in range(reads):
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
