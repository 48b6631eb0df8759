"""The torchmetrics objects of a module and its callbacks, merged in place.

A metric's own sync would hang on a rank that has no batch, and puts rows in the order of the ranks.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from ray_syncval._base.code import is_frameworks
from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.objects import is_monai_metric
from ray_syncval._metrics.torchmetric import by_batch, merge_state
from ray_syncval._tensors.batches import leaves, map_tensors, to_host

# How often a metric was updated, and its states by name.
_Part = tuple[int, dict[str, Any]]
_MOST_BUFFERS = 8  # Of a MONAI metric. Its own have one or two.


class _Merged:
    """A metric's `distributed_available_fn` while it holds all ranks' rows, and must not sync."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.available = metric.distributed_available_fn
        self.updates = metric._update_count

    def __call__(self) -> bool:
        return self.metric._update_count != self.updates and bool(self.available())


class LiveMetrics:
    """Those of one trainer, by a path that is the same on every rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.by_path: dict[str, Metric] = {}
        self._collections: list[MetricCollection] = []
        self.merged: set[str] = set()  # Those that an evaluation has updated.
        self._empty: set[str] = set()  # Those that no rank has.
        self.unwanted: set[str] = set()  # Those with large inputs, which `compare` did not need.
        self.are_whole = False
        # This rank's part of those whose merged states are stacks, which take no further update.
        self._stacked: dict[str, _Part] = {}

    def find(self) -> dict[str, Metric]:
        found: dict[str, nn.Module] = {}
        seen: set[int] = set()
        for name, holder in holders(self._trainer).items():
            found.update(_search(vars(holder), name, seen))
        self.by_path = {path: m for path, m in found.items() if isinstance(m, Metric)}
        self._collections = [m for m in found.values() if isinstance(m, MetricCollection)]
        return self.by_path

    def leaders(self) -> Iterator[tuple[str, str]]:
        """Each metric of a collection, and the one that is updated in its place."""
        paths = {id(metric): path for path, metric in self.by_path.items()}
        for collection in self._collections:
            for names in collection.compute_groups.values():
                first, *others = (paths[id(collection._modules[name])] for name in names)
                yield from ((other, first) for other in others)

    def path_of(self, metric: Metric) -> str:
        for path, known in self.by_path.items():
            if known is metric:
                return path
        raise SetupError(f"a logged {type(metric).__name__} is no attribute of the module")

    def _updates(self) -> dict[str, int]:
        for collection in self._collections:
            collection.values(copy_state=False)  # It updates one metric for several. Catch up.
        return {path: metric._update_count for path, metric in self.by_path.items()}

    def split(self, rank: int) -> None:
        """Leave what was merged to rank 0 alone, as further updates and syncs expect."""
        self.are_whole = False
        for path, metric in self.by_path.items():
            if isinstance(whole := metric.distributed_available_fn, _Merged):
                metric.distributed_available_fn = whole.available
                if path in self._stacked and metric._update_count == whole.updates:
                    _load(metric, self._stacked[path])
                elif rank and metric._update_count in (0, whole.updates):
                    _load(metric, _initial(metric))

    def saved(self) -> Callable[[], None]:
        """A function that takes back all updates from now on."""
        self.find()
        parts = {p: (n, _copied(_states(self.by_path[p]))) for p, n in self._updates().items()}

        def restore() -> None:
            self.split(0)
            self.find()  # A step may have made one.
            self._updates()
            for path, metric in self.by_path.items():
                _load(metric, parts.get(path) or _initial(metric))

        return restore

    @contextmanager
    def stepping(self, rank: int) -> Iterator[None]:
        self._start = self._counts = self._updates()
        # For each state that grows: each batch's order, and the state's length after that batch.
        self._ends: dict[tuple[str, str], list[tuple[tuple[int, int], int]]] = {}
        self._read_early: set[str] = set()
        self._reset_early: set[str] = set()
        self.note_batch((-1, rank))

        def compute(path: str, metric: Metric, original: Callable[[], Any]) -> Any:
            if metric._update_count > 1:  # `forward` computes one batch alone.
                self._read_early.add(path)
            return original()

        with ExitStack() as undo:
            for path, metric in self.by_path.items():
                watched = partial(compute, path, metric, metric.compute)
                undo.enter_context(replaced(metric, distributed_available_fn=bool, compute=watched))
            yield

    def note_batch(self, order: tuple[int, int]) -> None:
        before, self._counts = self._counts, self._updates()
        for path, metric in self.by_path.items():
            if self._counts[path] < before.get(path, 0):
                self._reset_early.add(path)
            for name in filter(partial(_grows, metric), metric._defaults):
                ends, length = self._ends.setdefault((path, name), []), len(getattr(metric, name))
                if length != (ends[-1][1] if ends else 0):
                    ends.append((order, length))

    def merge(self, exchange: Exchange) -> set[str]:
        """Give every rank the states of one device. Returns why some results may not be its."""

        def report() -> tuple[set[str], set[str], set[str]]:
            self.find()
            self.note_batch((sys.maxsize, exchange.rank))  # For those that a step has made.
            if self._reset_early:
                raise SetupError(f"a step resets {min(self._reset_early)}")
            used = {path for path, count in self._counts.items() if count}
            updated = {p for p in used if p in self.merged or self._counts[p] != self._start.get(p)}
            return used, updated, self._read_early

        used, updated, early = (
            set[str]().union(*column) for column in zip(*exchange.all_gather(report), strict=True)
        )
        self._empty, self.merged = self.by_path.keys() - used, updated
        self._stacked = {
            path: (metric._update_count, _states(metric))
            for path, metric in self.by_path.items()
            if any(r is None and not _grows(metric, n) for n, r in metric._reductions.items())
        }
        if updated:
            ranks = exchange.all_gather(lambda: {p: self._sent(p) for p in updated}, dict)
            exchange.all_gather(partial(self._load_merged, ranks))
        self._mark(updated)
        return {
            f"a step computes {path} from its own rank's batches so far; log the object instead"
            for path in early
        } | {
            f"{path} holds only the last batches of each rank; use a metric without a window"
            for path in updated
            if is_instance(self.by_path[path], "torchmetrics.wrappers", "Running")
        }

    def _sent(self, path: str) -> _Part:
        metric = self.by_path[path]
        return metric._update_count, {
            name: by_batch(value, self._ends.get((path, name), []))
            if _grows(metric, name)
            else value
            for name, value in to_host(_states(metric)).items()
        }

    def _load_merged(self, ranks: list[dict[str, _Part]]) -> None:
        for path in ranks[0]:
            metric, parts, whole = self.by_path[path], [each[path] for each in ranks], {}
            for name, value in _states(metric).items():
                grows = _grows(metric, name)
                column = [states[name] for count, states in parts if count or grows]
                if column and (not grows or any(column)):
                    device = "cpu" if grows and metric.compute_on_cpu else metric.device
                    device = value.device if isinstance(value, Tensor) else device
                    merged = merge_state(metric, name, column)
                    whole[name] = map_tensors(merged, partial(Tensor.to, device=device, copy=True))
            _load(metric, (sum(count for count, _ in parts), whole))

    @contextmanager
    def as_one_process(self) -> Iterator[None]:
        """For a hook that has all rows on every rank, so that what it adds counts once."""
        paths, in_hook = (self.merged | self._empty) & self.by_path.keys(), [True]
        made_here = partial(_unless, in_hook, torchmetrics.metric.jit_distributed_available)
        with ExitStack() as undo:
            undo.callback(in_hook.clear)
            undo.enter_context(replaced(torchmetrics.metric, jit_distributed_available=made_here))
            for path in paths:
                undo.enter_context(replaced(self.by_path[path], distributed_available_fn=bool))
            yield
        self._mark(paths & {path for path, count in self._updates().items() if count})

    def _mark(self, paths: set[str]) -> None:
        self.merged |= paths
        self.are_whole = bool(self.merged)
        for metric in map(self.by_path.__getitem__, paths):
            if isinstance(whole := metric.distributed_available_fn, _Merged):
                metric.distributed_available_fn = whole.available
            metric.distributed_available_fn = _Merged(metric)


def holders(trainer: Any) -> dict[str, Any]:
    """The module and the user's own callbacks, by names that are the same on every rank."""
    found = {"self": trainer.lightning_module}
    for callback in trainer.callbacks:
        if not is_frameworks(type(callback).__module__):
            name = type(callback).__name__
            while name in found:
                name += "'"
            found[name] = callback
    return found


@contextmanager
def monai_rows(trainer: Any) -> Iterator[bool]:
    """Whether there are MONAI metrics. Their rows are lists in the block, and whole after it."""
    held = [*map(vars, holders(trainer).values())] if "monai" in sys.modules else []
    found = [*filter(is_monai_metric, leaves(held))]
    for metric in found:  # It would make its lists at the first batch, and fills those it needs.
        metric._buffers = metric._buffers or [[] for _ in range(_MOST_BUFFERS)]
    try:
        yield bool(found)
    finally:
        for metric in found:
            metric._buffers = [rows for rows in metric._buffers or () if rows] or None
    for metric in (each for each in found if each._buffers):
        with suppress(RuntimeError):  # MONAI itself refuses rows of different shapes.
            metric._synced_tensors, metric._synced = [*map(torch.stack, metric._buffers)], True


def _unless(in_hook: list[bool], available: Callable[[], bool]) -> bool:
    return not in_hook and available()


def _load(metric: Metric, part: _Part) -> None:
    metric._update_count, metric._computed = part[0], None
    for name, value in part[1].items():
        setattr(metric, name, value)


def _initial(metric: Metric) -> _Part:
    return 0, _copied(metric._defaults, metric.device)


def _states(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric._defaults}


def _grows(metric: Metric, name: str) -> bool:
    value = getattr(metric, name)
    return isinstance(value, list) or (metric._reductions[name] is dim_zero_cat and value.ndim > 0)


def _copied(states: dict[str, Any], device: Any = None) -> dict[str, Any]:
    return {
        name: state.to(device, copy=True) if isinstance(state, Tensor) else copy.copy(state)
        for name, state in states.items()
    }


def _search(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """The modules in `value`, also those in plain lists and dicts, and in a plain object."""
    if not isinstance(value, nn.Module | dict | list | tuple):
        held = {} if is_frameworks(type(value).__module__) else getattr(value, "__dict__", {})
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
