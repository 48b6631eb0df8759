"""Gives `compare` the sums behind the means and torchmetrics scores that an evaluation logs.

Only its end shows which scores there are, and under which names. So the batches are noted as they
run, and handed to the observer then.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ray_syncval._base.errors import RankError
from ray_syncval._base.libraries import replaced
from ray_syncval._data.plan import subsets
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._ray.context import current_context
from ray_syncval._results.intervals import scrambled
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.batches import widened
from ray_syncval._validation.jackknife import Inputs, is_free
from ray_syncval._validation.row_sums import RowSumsObserver
from ray_syncval._validation.run import PassOptions
from ray_syncval.lightning._metrics import LiveMetrics

_TARGET_KEYS = ("labels", "label", "target", "y")
_MOST_IN_A_TARGET = 64  # Elements of one row.


class _Batch(NamedTuple):
    position: BatchPosition
    target: Any
    means: dict[tuple[str, str], list[tuple[Tensor, float]]]  # By hook and name, with weights.
    keys: Any = ()  # From the observer.


class _Score(NamedTuple):
    source: Any  # A mean's hook and name, or a metric's path.
    value: float
    part: str = ""  # Its key, in a metric's result that is a dict.


class LoggedSums:
    """Those of one evaluation. It does nothing where no report would store them."""

    def __init__(self, loop: Any, metrics: LiveMetrics) -> None:
        self._loop, self._metrics = loop, metrics
        found = (
            [] if loop.trainer.sanity_checking else current_context().observers(PassOptions(), 0)
        )
        self._observer = next((each for each in found if isinstance(each, RowSumsObserver)), None)
        self._batches: dict[int, list[_Batch]] = defaultdict(list)  # By loader.
        self._now = _Batch(BatchPosition((0, 0)), None, {})
        self._inputs: dict[int, dict[str, Inputs]] = defaultdict(dict)  # By loader and path.
        # During a step, its loader's, with the arguments that each got last.
        self._feeding: dict[str, tuple[Inputs, list[Any]]] = {}
        self._results: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return self._observer is not None

    @contextmanager
    def watching_metrics(self) -> Iterator[None]:
        def update(path: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._feeding and (rows := self._now.position.rows):
                now, given = self._now, [*args, *kwargs.values()]
                group = {path, *(each for each, lead in self._metrics.leaders() if lead == path)}
                for inputs, last in map(self._feeding.__getitem__, group & self._feeding.keys()):
                    if [*map(id, given)] != [*map(id, last)]:  # `forward` may update twice.
                        last[:] = given
                        inputs.update(now.position, *widened(args), **widened(kwargs))
                        inputs.add(now.position, now.keys or rows, min(rows))
            return original(*args, **kwargs)

        def compute(path: str, original: Callable[[], Any]) -> Any:
            self._results[path] = result = original()
            return result

        with ExitStack() as undo:
            for path, metric in self._metrics.find().items() if self else ():
                ours = {"update": torch.compiler.disable(partial(update, path, metric.update))}
                ours["compute"] = partial(compute, path, metric.compute)
                undo.enter_context(replaced(metric, **ours))
            yield

    def watching_logs(self) -> AbstractContextManager[Any]:
        results, original = self._loop._results, self._loop._results.log

        def log(hook: str, name: str, value: Any, **options: Any) -> None:
            original(hook, name, value, **options)
            if options["on_epoch"] and isinstance(value, Tensor):
                given = options["batch_size"]
                weight = float(results.batch_size or 1 if given is None else given)
                self._now.means.setdefault((hook, name), []).append((value.detach(), weight))

        return replaced(results, log=torch.compiler.disable(log)) if self else ExitStack()

    def step(self, position: BatchPosition, batch: Any, number: int) -> None:
        """Run a batch of the loader with that number."""
        loop = self._loop
        if observer := self._observer:
            target = _target_of(batch)
            keys = observer.keys(batch, target)  # There is no output, so the batch stands in.
            if not self._batches[number]:
                self._inputs[number] = {
                    path: Inputs(metric, observer.resample)
                    for path, metric in self._metrics.by_path.items()
                    if observer.resample or (is_free(metric) and path not in self._metrics.unwanted)
                }
            self._feeding = {path: (each, []) for path, each in self._inputs[number].items()}
            self._now = _Batch(position, _if_small(target), {}, keys)
            self._batches[number].append(self._now)
        type(loop)._evaluation_step(loop, batch, position.order[1], number, None)
        self._now, self._feeding = _Batch(BatchPosition((0, 0)), None, {}), {}

    def step_alone(self, batch: Any, index: int, number: int, iterator: Any = None) -> None:
        """In the place of Lightning's own step, on one device."""
        loop = self._loop
        if iterator is not None or not loop._is_sequential:
            type(loop)._evaluation_step(loop, batch, index, number, iterator)
        else:
            rows = _rows_of(loop._combined_loader.flattened[number], index)
            self.step(BatchPosition((0, index), rows), batch, number)

    def forget(self) -> None:
        """Drop the batches so far, as those of a pass that is run again."""
        self._batches.clear()

    def finish(self, exchange: Exchange) -> None:
        """Once the epoch-end hooks have run. Every rank must make the call."""
        for number, loader in enumerate(self._loop._combined_loader.flattened if self else ()):
            with suppress(RankError):  # All ranks raise it together, and it only costs the sums.
                self._hand_over(exchange, number, getattr(loader, "dataset", None))

    def _hand_over(self, exchange: Exchange, number: int, dataset: Any) -> None:
        observer, batches = self._observer, self._batches.pop(number, [])
        assert observer is not None
        sent = exchange.all_gather(partial(self._summary, number, batches))
        scores, hashes = zip(*sent, strict=True)
        if not (scores := scores[0]):
            return
        scorer: Any = _Sinks({name: self._metric(each) for name, each in scores.items()})
        rows = f"{sum(hashes) % 2**64:016x}"
        share: Any = SimpleNamespace(
            identity=lambda: "; ".join([f"{rows} of {len(dataset)}", *subsets(dataset)])
        )
        fed = self._inputs.pop(number, {})
        observer.start(scorer, share, {name: fed.get(each.source) for name, each in scores.items()})
        taken = {scores[name].source for name in scorer.observed}
        self._metrics.unwanted |= {path for path in fed.keys() - taken if fed[path].folded}
        for batch in batches:
            for name, sink in scorer.sinks.items():
                pairs = batch.means.get(scores[name].source, [])
                sums = [[sum(float(v) * w for v, w in pairs)], [sum(w for _, w in pairs)]]
                sink(*torch.tensor(sums, dtype=torch.float64))
            observer.batch(batch.position, None, batch.target, batch.keys)
        nested = {n: {s.part: s.value} if s.part else s.value for n, s in scores.items()}
        observer.finish(exchange, None, nested, named=True)

    def _metric(self, score: _Score) -> Any:
        """None for a mean. For what is no metric, the observer says to ask with `resample`."""
        if isinstance(score.source, tuple):
            return None
        is_kept = score.source not in self._metrics.unwanted
        return self._metrics.by_path.get(score.source, ...) if is_kept else ...

    def _summary(self, number: int, batches: list[_Batch]) -> tuple[Any, ...]:
        """The scores, and a hash of this rank's rows."""
        rows = [row for each in batches for row in each.position.rows or ()]
        return dict(self._scores(number)), int(scrambled(np.array(rows, np.int64)).sum())

    def _scores(self, number: int) -> Iterator[tuple[str, _Score]]:
        results, values = (
            self._loop._results,
            self._loop.trainer._logger_connector._callback_metrics,
        )
        computed = [
            _Score(path, float(value), part[1:])
            for path, result in self._results.items()
            for part, value in flatten({"": result}).items()
            if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        ]
        for logged in results.values():
            meta, name = logged.meta, results._forked_name(logged, False)[1]
            if not meta.on_epoch or name not in values or meta.dataloader_idx not in (None, number):
                continue
            value = float(values[name])
            equal = [each for each in computed if each.value == value]
            if not logged.is_tensor:
                equal = [e for e in equal if self._metrics.by_path.get(e.source) is logged.value]
            elif not meta.fx.endswith("epoch_end"):
                hook = meta.fx.partition(".")[0]  # Without the loader's number.
                equal = [_Score((hook, meta.name), value)] if meta.is_mean_reduction else []
            elif len(equal) > 1:  # Two scores are often equal by chance.
                named = [e for e in equal if (e.part or e.source.rpartition(".")[2]) in name]
                equal = sorted(named, key=lambda each: -len(each.part)) or equal
            # Parts of one result are often the same thing, as are an mAP and that of large boxes.
            if len({each.source for each in equal}) == 1:
                yield name, equal[0]


class _Sinks:
    """Stands for a `Scorer` before the observer. The scores exist, so it updates no metric."""

    def __init__(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self.sinks: dict[str, Callable[..., None]] = {}  # Of the means.
        self.observed: list[str] = []  # The others that are kept.

    def names(self) -> list[str]:
        return list(self.metrics)

    def observe_rows(self, name: str, sink: Callable[..., None]) -> bool:
        if self.metrics[name] is None:
            self.sinks[name] = sink
        return name in self.sinks

    def observe_inputs(self, name: str, sink: Callable[..., None]) -> None:
        self.observed.append(name)


def _target_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def _if_small(target: Any) -> Any:
    """By this `compare` tells one split from another. A large one is not kept."""
    if type(target) is not Tensor or target.is_nested:
        return None
    return target.clone() if math.prod(target.shape[1:]) <= _MOST_IN_A_TARGET else None


def _rows_of(loader: Any, index: int) -> range | None:
    """The dataset indices of a batch on one device, if the loader reads them in order."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler:
        return None
    sampler: Any = batches.sampler
    size = batches.batch_size
    is_whole = type(sampler) is DistributedSampler and sampler.num_replicas == 1
    if type(sampler) is SequentialSampler or (is_whole and not sampler.shuffle):
        return range(len(sampler))[index * size : (index + 1) * size]
    return None
