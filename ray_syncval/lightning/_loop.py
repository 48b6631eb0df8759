"""Takes over the batches of Lightning's evaluation loop, and leaves it all its hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import caveat, process_warnings
from ray_syncval._data.plan import plan_of, splits_itself
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._ray.context import current_context
from ray_syncval._ray.worker.doubts import EXACT_MARK, INEXACT
from ray_syncval._ray.worker.lightning import keys_of
from ray_syncval._validation.model import Model
from ray_syncval._validation.weights import Summary, Weights
from ray_syncval.lightning._hooks import KeptState, gather_rows
from ray_syncval.lightning._logs import Logs, own
from ray_syncval.lightning._metrics import LiveMetrics
from ray_syncval.lightning._steps import LoaderPass

_CALL = "with_exact_validation"
_STEP = ("_step", "_batch_start", "_batch_end")


@dataclass(frozen=True)
class Options:
    presharded: Any
    expected_rows: Any
    ignored_warnings: frozenset[str]

    def by_loader(self, count: int) -> list[DataOptions]:
        columns = []
        for name in ("presharded", "expected_rows"):
            value = getattr(self, name)
            columns.append(value if isinstance(value, list | tuple) else [value] * count)
            if len(columns[-1]) != count:
                raise SetupError(f"`{name}` is {value!r}, but the number of loaders is {count}.")
        return [DataOptions(*values) for values in zip(*columns, strict=True)]


class ExactLoop:
    """Puts its methods in the place of a loop's. No closures, as `ddp_spawn` pickles a trainer."""

    def __init__(self, loop: Any, options: Options) -> None:
        self._loop = loop
        self._options = options
        self.metrics = LiveMetrics({})
        self._kept: list[str] = []
        setattr(loop, EXACT_MARK, True)
        loop.setup_data, loop.run = self.setup_data, self.run
        loop._combined_loader = None  # An earlier run may have left loaders that are split.

    def setup_data(self) -> None:
        """Leaves the loaders whole, so that the limits count the batches of one device."""
        loop, trainer = self._loop, self._loop.trainer
        before = loop._max_batches
        with replaced(trainer._accelerator_connector, use_distributed_sampler=False):
            type(loop).setup_data(loop)
        if loop._combined_loader is None or loop._max_batches is before:
            return
        for number, loader in enumerate(loop._combined_loader.flattened):
            if _is_split(loader):
                loop._max_batches[number] = _limited(len(plan_of(loader)), self._limit())

    def run(self) -> Any:
        loop = self._loop
        if loop.trainer.world_size == 1:
            return type(loop).run(loop)
        with (
            process_warnings.ignoring(self._options.ignored_warnings),
            replaced(
                loop,
                reset=self._reset,
                on_run_start=self._start_and_score,
                _on_evaluation_epoch_end=self._end_epoch,
            ),
        ):
            return type(loop).run(loop)

    def _limit(self) -> Any:
        trainer = self._loop.trainer
        return trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches

    def _reset(self) -> None:
        """Leaves Lightning itself no batch to fetch."""
        loop, loaders = self._loop, self._loop._combined_loader
        nothing = type(loaders)([range(0) for _ in loaders.flattened], "sequential")
        with replaced(loop, _combined_loader=nothing):
            type(loop).reset(loop)

    def _start_and_score(self) -> None:
        loop, trainer = self._loop, self._loop.trainer
        type(loop).on_run_start(loop)
        exchange = current_context().exchange(_CALL)
        sets: list[tuple[int, Any, DataOptions]] = []
        found: dict[str, Any] = {}

        def prepare() -> Summary:
            self._refuse_unsupported(exchange)
            sets.extend(self._sets())
            self.metrics = LiveMetrics.of(trainer)
            found["model"] = Model(trainer.strategy.model)
            found["weights"] = Weights(found["model"])
            return found["weights"].checksums()  # type: ignore[no-any-return]

        checksums = exchange.all_gather(prepare)
        kept = KeptState(trainer)
        doubts: set[str] = set()
        with ExitStack() as undo:
            undo.enter_context(found["weights"].use_rank0_weights(checksums, exchange))
            if isinstance(trainer.strategy.model, DistributedDataParallel):
                # Its forward would wait for all ranks, to share the buffers.
                undo.enter_context(replaced(trainer.strategy, _model=trainer.lightning_module))
            for position, (number, data, options) in enumerate(sets):
                if position:
                    loop._store_dataloader_outputs()
                one = LoaderPass(loop, number, exchange, self.metrics, found["model"].sharded)
                doubts |= one.run(data, options)
        loop.batch_progress.is_last_batch = True
        self._kept = []
        found_later = LiveMetrics.of(trainer).paths() - self.metrics.paths()
        for names, numbers, made in exchange.all_gather(lambda: (*kept.changed(), found_later)):
            self._kept = sorted({*self._kept, *names})
            doubts.update(f"a step makes {path}; make it in `__init__` or `setup`" for path in made)
            if any(
                each.is_tensor and each.meta.fx.endswith(_STEP) for each in loop._results.values()
            ):
                doubts.update(
                    f"the steps update {name} from their own rank's batches; if what they log "
                    "depends on it, keep it in a torchmetrics object"
                    for name in numbers
                )
        if doubts:
            self._warn(f"{'; '.join(sorted(doubts))}.")

    def _refuse_unsupported(self, exchange: Exchange) -> None:
        loop, trainer = self._loop, self._loop.trainer
        shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas")
        if shares != exchange.size:
            raise SetupError(
                f"The strategy splits the data {shares} ways among {exchange.size} ranks. Exact "
                "validation gives each rank its own batches, so it takes DDP and FSDP only."
            )
        if type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise SetupError(
                "The step takes `dataloader_iter`, so its batches cannot be dealt to the ranks. "
                "Have it take `batch`."
            )

    def _sets(self) -> list[tuple[int, Any, DataOptions]]:
        """Each loader that has batches, behind its `dataloader_idx`."""
        loop, loaders = self._loop, self._loop._combined_loader
        if not loop._is_sequential:
            if any(_is_split(each) for each in loaders.flattened):
                raise SetupError(
                    f"A CombinedLoader in the mode {loaders._mode!r} must hold whole loaders. "
                    "Remove their DistributedSampler."
                )
            loaders.limits = loop.max_batches
            (options,) = self._options.by_loader(1)
            batches = (batch for batch, _, _ in loaders)
            return [(0, batches, replace(options, presharded=bool(options.presharded)))]
        limit = self._limit()
        is_limited = isinstance(limit, int) or limit != 1.0
        given = self._options.by_loader(len(loaders.flattened))
        return [
            (number, data, replace(options, max_batches=most or None) if is_limited else options)
            for number, (data, options, most) in enumerate(
                zip(loaders.flattened, given, loop.max_batches, strict=True)
            )
            if most or options.presharded  # Another rank's share may have batches.
        ]

    def _end_epoch(self) -> None:
        loop, trainer = self._loop, self._loop.trainer
        logs = Logs(loop._results, self.metrics)
        before = dict(trainer._logger_connector._callback_metrics)
        with (
            logs.recording(),
            self.metrics.noting_results(),
            self._gathering(),
        ):
            type(loop)._on_evaluation_epoch_end(loop)
        exchange = current_context().exchange(_CALL)
        names = logs.settle_hooks(exchange.all_gather(logs.entries), bool(self._kept))
        if self._kept:  # A hook may also write straight into `callback_metrics`.
            logged = {
                key for each in loop._results.values() for key in keys_of(loop._results, each)
            }
            now = trainer._logger_connector._callback_metrics
            names += [key for key in now if key not in logged and now[key] is not before.get(key)]
        self._warn_of_hook(names, "an epoch-end hook works out")

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        """The module's `all_gather` would call the strategy's once for each item of a list."""
        strategy, module = self._loop.trainer.strategy, self._loop.trainer.lightning_module
        gather = partial(gather_rows, device=strategy.root_device)

        def gather_all(data: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(strategy, all_gather=own):  # Lightning only turns numbers into tensors.
                return gather(type(module).all_gather(module, data))

        with replaced(strategy, all_gather=gather), replaced(module, all_gather=gather_all):
            yield

    def check_training_hooks(self) -> None:
        """`on_train_epoch_end` may log from what the validation steps have kept."""
        logged = self._loop.trainer.fit_loop._results.values() if self._kept else ()
        names = [e.meta.name for e in logged if e.is_tensor and e.meta.fx == "on_train_epoch_end"]
        with process_warnings.ignoring(self._options.ignored_warnings):
            self._warn_of_hook(names, "`on_train_epoch_end` may work out")

    def _warn_of_hook(self, names: list[str], doing: str) -> None:
        if names:
            where = f", as the steps keep rows in {', '.join(self._kept)}" if self._kept else ""
            self._warn(
                f"{doing} {names} from its own rank's rows{where}. Log such a value from the step, "
                "or keep the rows in a torchmetrics object, such as a CatMetric, that is an "
                "attribute of the module."
            )

    def _warn(self, text: str) -> None:
        if self._loop.trainer.is_global_zero and not self._loop.trainer.sanity_checking:
            caveat(INEXACT, f"Some of Lightning's values may not be those of one device: {text}")


class TrainingGuard:
    """Gives each rank its own part of a merged metric back, before training can add to it.

    It also looks at what is logged when a training epoch ends.
    """

    def __init__(self, trainer: Any, loops: list[ExactLoop]) -> None:
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._loops = loops
        self._epoch_loop.advance = self.advance
        self._fit_loop = trainer.fit_loop
        self._fit_loop.on_advance_end = self.on_advance_end

    def on_advance_end(self) -> None:
        type(self._fit_loop).on_advance_end(self._fit_loop)
        self._loops[0].check_training_hooks()

    def advance(self, *args: Any, **kwargs: Any) -> Any:
        for loop in self._loops:
            loop.metrics.split()
            loop.metrics = LiveMetrics({})
        return type(self._epoch_loop).advance(self._epoch_loop, *args, **kwargs)


def _is_split(loader: Any) -> bool:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and splits_itself(loader)


def _limited(batches: int, limit: float) -> int:
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)
