"""The torchmetrics objects of a module and its callbacks, merged in place.

A metric's own sync would hang on a rank that has no batch, and puts rows in the order of the ranks.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.torchmetric import by_batch, merge_state
from ray_syncval._tensors.batches import leaves, map_tensors, to_host
from ray_syncval.lightning._hooks import holders, is_lightnings

# Larger results, such as a CatMetric's, are not searched for a logged number.
_NOTED_ELEMENTS = 10_000
# How often a metric was updated, and its states by name.
_Part = tuple[int, dict[str, Any]]


class _Merged:
    """A metric's `distributed_available_fn` while it holds all ranks' rows, and must not sync."""

    def __init__(self, metric: Metric, part: _Part) -> None:
        self.metric = metric
        self.part = part
        self.available = metric.distributed_available_fn
        self.updates = metric._update_count

    def __call__(self) -> bool:
        return self.metric._update_count != self.updates and bool(self.available())

    def undo(self) -> None:
        self.metric.distributed_available_fn = self.available
        if self.metric._update_count == self.updates:  # Or it has been reset since.
            _load(self.metric, self.part)


class LiveMetrics:
    """Those of one run of an evaluation loop, by a path that is the same on every rank."""

    def __init__(self, found: dict[str, nn.Module]) -> None:
        self._metrics = {path: m for path, m in found.items() if isinstance(m, Metric)}
        self._collections = [m for m in found.values() if isinstance(m, MetricCollection)]
        self._merged: set[str] = set()
        self._results: set[str] = set()
        self._read_early: set[str] = set()
        self._updates: dict[str, int] = {}
        # For each state that grows: each batch's order, and the state's length after that batch.
        self._ends: dict[tuple[str, str], list[tuple[tuple[int, int], int]]] = {}

    @classmethod
    def of(cls, trainer: Any) -> "LiveMetrics":
        found: dict[str, nn.Module] = {}
        seen: set[int] = set()
        for name, holder in holders(trainer).items():
            found.update(_search(vars(holder), name, seen))
        return cls(found)

    def paths(self) -> set[str]:
        return set(self._metrics)

    def at(self, path: str) -> Metric:
        return self._metrics[path]

    def path_of(self, metric: Metric) -> str:
        for path, known in self._metrics.items():
            if known is metric:
                return path
        raise SetupError(
            f"A {type(metric).__name__} is logged that was not an attribute of the module or of a "
            "callback when the epoch started. Make it one, in `__init__` or `setup`."
        )

    def is_merged(self, path: str) -> bool:
        return any(f"{each}.".startswith(f"{path}.") for each in self._merged)

    def gave(self, number: float) -> bool:
        """Whether a merged metric has computed this number in `noting_results`."""
        return _rounded(number) in self._results

    def split(self) -> None:
        """Leave each rank a part of the states again, as further updates and syncs expect."""
        for metric in self._metrics.values():
            if isinstance(metric.distributed_available_fn, _Merged):
                metric.distributed_available_fn.undo()

    @contextmanager
    def stepping(self, rank: int) -> Iterator[None]:
        self.split()
        self._updates = {path: metric._update_count for path, metric in self._metrics.items()}
        self._ends = {}
        self.note_batch((-1, rank))

        def compute(path: str, metric: Metric, original: Callable[[], Any]) -> Any:
            if metric._update_count > 1:  # `forward` computes one batch alone.
                self._read_early.add(path)
            return original()

        with ExitStack() as undo:
            for path, metric in self._metrics.items():
                watched = partial(compute, path, metric, metric.compute)
                undo.enter_context(replaced(metric, distributed_available_fn=bool, compute=watched))
            yield

    def note_batch(self, order: tuple[int, int]) -> None:
        for collection in self._collections:
            collection.values(copy_state=False)  # It updates one metric for several. Catch up.
        for path, metric in self._metrics.items():
            for name in filter(partial(_grows, metric), metric._defaults):
                ends, length = self._ends.setdefault((path, name), []), len(getattr(metric, name))
                if length != (ends[-1][1] if ends else 0):
                    ends.append((order, length))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        before = {
            path: (metric._update_count, {n: _copied(v) for n, v in _states(metric).items()})
            for path, metric in self._metrics.items()
        }
        yield
        for collection in self._collections:
            collection.values(copy_state=False)
        for path, part in before.items():
            if self._metrics[path]._update_count != part[0]:
                _load(self._metrics[path], part)

    @contextmanager
    def noting_results(self) -> Iterator[None]:
        def compute(original: Callable[[], Any]) -> Any:
            result = original()
            for leaf in leaves(result):
                if isinstance(leaf, Tensor) and leaf.numel() <= _NOTED_ELEMENTS:
                    self._results.update(map(_rounded, leaf.flatten().tolist()))
            return result

        with ExitStack() as undo:
            for path, metric in self._metrics.items():
                if self.is_merged(path):
                    undo.enter_context(replaced(metric, compute=partial(compute, metric.compute)))
            yield

    def merge(self, exchange: Exchange) -> set[str]:
        """Give every rank the states of one device. Returns why some results may not be its."""
        updated = [p for p, m in self._metrics.items() if m._update_count != self._updates[p]]
        paths, early = zip(*exchange.all_gather(lambda: (updated, self._read_early)), strict=True)
        self._merged.update(*paths)
        ranks = exchange.all_gather(lambda: {p: self._sent(p) for p in self._merged}, dict)

        def merge_all() -> None:
            for path in self._merged:
                _merge(self._metrics[path], [each[path] for each in ranks], exchange.rank)

        exchange.all_gather(merge_all)
        doubts = {
            f"a step computes {path} from its own rank's batches so far; log the object instead"
            for path in set().union(*early)
        }
        return doubts | {
            f"{path} holds only the last batches of each rank; use a metric without a window"
            for path in self._merged
            if is_instance(self._metrics[path], "torchmetrics.wrappers", "Running")
        }

    def _sent(self, path: str) -> _Part:
        metric = self._metrics[path]
        return metric._update_count, {
            name: by_batch(value, self._ends.get((path, name), []))
            if _grows(metric, name)
            else value
            for name, value in to_host(_states(metric)).items()
        }


def _merge(metric: Metric, parts: list[_Part], rank: int) -> None:
    own, whole = _states(metric), {}
    updates = metric._update_count
    for name, value in list(own.items()):
        grows = _grows(metric, name)
        column = [states[name] for count, states in parts if count or grows]
        if not column or (grows and not any(column)):
            continue
        device = "cpu" if grows and metric.compute_on_cpu else metric.device
        device = value.device if isinstance(value, Tensor) else device
        merged = merge_state(metric, name, column)
        whole[name] = map_tensors(merged, partial(Tensor.to, device=device, copy=True))
        if grows:  # Rank 0 keeps the rows, in their order.
            own[name] = value[:0] if rank else _copied(whole[name])
    _load(metric, (sum(count for count, _ in parts), whole))
    metric.distributed_available_fn = _Merged(metric, (updates, own))


def _load(metric: Metric, part: _Part) -> None:
    metric._update_count, metric._computed = part[0], None
    for name, value in part[1].items():
        setattr(metric, name, value)


def _states(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric._defaults}


def _grows(metric: Metric, name: str) -> bool:
    value = getattr(metric, name)
    return isinstance(value, list) or (metric._reductions[name] is dim_zero_cat and value.ndim > 0)


def _copied(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)


def _rounded(number: float) -> str:
    """In the 32 bits of a logged Python number, and as text, since NaN is not equal to itself."""
    with np.errstate(over="ignore"):
        return repr(np.float32(number))


def _search(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """The modules in `value`, also those in plain lists and dicts, and in a plain object."""
    if not isinstance(value, nn.Module | dict | list | tuple):
        held = {} if is_lightnings(value) else getattr(value, "__dict__", {})
        for name, item in held.items():
            if isinstance(item, Metric | MetricCollection):
                yield from _search(item, f"{path}.{name}", seen)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        yield path, value
        value = vars(value)
    elif isinstance(value, list | tuple):
        is_data = bool(value) and not isinstance(value[0], nn.Module)
        value = {} if is_data else dict(enumerate(value))
    for name, item in value.items():
        yield from _search(item, path if name == "_modules" else f"{path}.{name}", seen)
