"""Takes over the batches of Lightning's evaluation loop, and leaves it all its hooks."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import caveat, process_warnings
from ray_syncval._base.patching import replaced
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._ray.context import current_context
from ray_syncval._ray.frameworks.inexact import EXACT_MARK, INEXACT
from ray_syncval._sharding.options import DataOptions
from ray_syncval._sharding.plan import plan_of, splits_itself
from ray_syncval._validation.model import Model
from ray_syncval._validation.weights import Summary, Weights
from ray_syncval.lightning._hooks import KeptState, gather_rows
from ray_syncval.lightning._logs import Logs
from ray_syncval.lightning._metrics import LiveMetrics
from ray_syncval.lightning._steps import LoaderPass

_CALL = "with_exact_validation"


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
            undo.enter_context(found["weights"].of_rank_zero(checksums, exchange))
            if isinstance(trainer.strategy.model, DistributedDataParallel):
                # Its forward would wait for all ranks, to share the buffers.
                undo.enter_context(replaced(trainer.strategy, _model=trainer.lightning_module))
            for position, (number, data, options) in enumerate(sets):
                if position:
                    loop._store_dataloader_outputs()
                one = LoaderPass(loop, number, exchange, self.metrics, found["model"].sharded)
                doubts |= one.run(data, options)
        loop.batch_progress.is_last_batch = True
        self._kept = kept.changed()
        if doubts:
            self._warn(exchange, f"{'; '.join(sorted(doubts))}.")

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
        with (
            logs.recording(),
            self.metrics.noting_results(),
            replaced(trainer.strategy, all_gather=gather_rows),
        ):
            type(loop)._on_evaluation_epoch_end(loop)
        exchange = current_context().exchange(_CALL)
        sent = exchange.all_gather(lambda: (logs.entries(), self._kept))
        kept = sorted({name for _, names in sent for name in names})
        if own := logs.settle_hooks([entries for entries, _ in sent], bool(kept)):
            where = f", as the steps keep rows in {', '.join(kept)}" if kept else ""
            self._warn(
                exchange,
                f"an epoch-end hook works out {own} from its own rank's rows{where}. Log such a "
                "value from the step, or keep the rows in a torchmetrics object, such as a "
                "CatMetric, that is an attribute of the module.",
            )

    def _warn(self, exchange: Exchange, text: str) -> None:
        if exchange.rank == 0 and not self._loop.trainer.sanity_checking:
            caveat(INEXACT, f"Some of Lightning's values may not be those of one device: {text}")


class TrainingGuard:
    """Gives each rank its own part of a merged metric back, before training can add to it."""

    def __init__(self, trainer: Any, loops: list[ExactLoop]) -> None:
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._loops = loops
        self._epoch_loop.advance = self.advance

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
