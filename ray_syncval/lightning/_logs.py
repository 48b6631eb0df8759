"""Records `self.log` on each rank, and has Lightning log what one device would have instead."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ray_syncval._base.libraries import replaced
from ray_syncval._distributed.exchange import Exchange
from ray_syncval.lightning._metrics import LiveMetrics


def _unsynced(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


# With this, Lightning neither communicates nor advises `sync_dist`.
_UNSYNCED = {"sync_dist": True, "sync_dist_fn": _unsynced, "sync_dist_group": None}


def forget_logs(results: Any) -> None:
    """Lightning refuses a key that comes with other options than before."""
    for key in [key for key, logged in results.items() if logged.meta.sync.fn is _unsynced]:
        del results[key]


@dataclass
class _Calls:
    """One rank's calls for one key."""

    hook: str
    name: str
    options: dict[str, Any]
    reduction: str
    metric: Any  # The torchmetrics object, if that is what was logged, and then its path.
    orders: list[tuple[int, int]] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    values: Any = field(default_factory=list)  # Tensors, and then one array.


class StepLogs:
    """Those of one loader."""

    def __init__(self, results: Any, metrics: LiveMetrics) -> None:
        self._results = results
        self._metrics = metrics
        self._calls: dict[str, _Calls] = {}
        # That of the present batch. None during a replay, which counts for nothing.
        self.order: tuple[int, int] | None = None

    def recording(self) -> AbstractContextManager[None]:
        return replaced(self._results, log=torch.compiler.disable(self._log))

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        if self.order is None:
            return
        results, weight = self._results, options.pop("batch_size")
        options.update(_UNSYNCED)
        key = f"{hook}.{name}"
        if options["add_dataloader_idx"] and results.dataloader_idx is not None:
            key += f".{results.dataloader_idx}"
        calls, is_tensor = self._calls.get(key), isinstance(value, torch.Tensor)
        # Lightning's running total would be thrown away, so it gets only what it checks or shows.
        if calls is None or options != calls.options or options["on_step"]:
            type(results).log(results, hook, name, value, batch_size=weight, **options)
        if not options["on_epoch"]:
            return
        logged = results[key]
        if calls is None:
            how, metric = logged.meta.reduce_fx.__name__, None if is_tensor else value
            calls = self._calls[key] = _Calls(hook, name, options, how, metric)
        calls.orders.append(self.order)
        if is_tensor:
            calls.weights.append(float(results._extract_batch_size(logged, weight, logged.meta)))
            calls.values.append(value.detach())

    def _sent(self) -> dict[str, _Calls]:
        """A device is waited for once a key, not once a batch."""
        for calls in self._calls.values():
            if calls.metric is not None:
                calls.metric = self._metrics.path_of(calls.metric)
            else:
                dtypes = {torch.get_default_dtype(), *(value.dtype for value in calls.values)}
                dtype = torch.float64 if torch.float64 in dtypes else torch.float32
                calls.values = torch.stack([v.to(dtype) for v in calls.values]).numpy(force=True)
        return self._calls

    def merge(self, exchange: Exchange, device: torch.device) -> set[str]:
        """Put the values of all ranks' batches in the place of this rank's. Returns doubts."""
        results, ranks, partial = self._results, exchange.all_gather(self._sent), []
        for key, found in _by_key(ranks).items():
            first = found[0]
            if first.metric is None:
                places = np.lexsort(np.concatenate([calls.orders for calls in found]).T[::-1])
                values = np.concatenate([calls.values for calls in found])[places]
                weights = np.concatenate([calls.weights for calls in found])[places]
                value: Any = _reduced(first.reduction, values, weights).to(device)
            else:
                value = self._metrics.by_path[first.metric]
            results.pop(key, None)
            type(results).log(results, first.hook, first.name, value, batch_size=1, **first.options)
            if first.options["rank_zero_only"] and len(found) == 1:
                partial.append(first.name)
        doubt = f"{partial} are logged from rank 0's batches only; log them on every rank"
        return {doubt} if partial else set()


class HookLogs:
    """Those of the epoch-end hooks. Ranks that all hold every row have nothing to sync."""

    def __init__(self, loop: Any) -> None:
        self._results = loop._results
        self._connector = loop.trainer._logger_connector
        self._synced: set[str] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        def log(hook: str, name: str, value: Any, **options: Any) -> None:
            if options["sync_dist"]:
                self._synced.add(name)
            type(self._results).log(self._results, hook, name, value, **options | _UNSYNCED)

        self._before = dict(self._connector._callback_metrics)
        with replaced(self._results, log=log):
            yield

    def merge(self, exchange: Exchange, rows: int, *, are_apart: bool, has_all: bool) -> list[str]:
        """Join the values that the ranks worked out from their own `rows`. Returns their names.

        Those are the ones that differ. If the ranks' rows `are_apart`, equal ones may be too. What
        only some ranks log has nothing to agree with, and is taken as whole if each rank `has_all`.
        """
        # A hook may also write straight into `callback_metrics`.
        own = {
            name: value
            for name, value in self._connector._callback_metrics.items()
            if value is not self._before.get(name) and getattr(value, "ndim", None) == 0
        }
        hooks = (each for each in self._results.values() if each.meta.fx.endswith("epoch_end"))
        logged = {each.meta.name: each for each in hooks if each.meta.name in own}
        ranks, names = exchange.all_gather(lambda: {k: (float(own[k]), rows) for k in own}), []
        for name, found in _by_key(ranks).items():
            values, weights = np.array(found).T
            differ = not np.allclose(values, values[0], 1e-6, 0, equal_nan=True)
            if differ or (len(found) < len(ranks) and not has_all):
                names.append(name)
            if (
                name in logged
                and weights.any()
                and (differ or (are_apart and name in self._synced))
            ):
                is_reduced = logged[name].is_tensor and name in self._synced
                how = logged[name].meta.reduce_fx.__name__ if is_reduced else "mean"
                joined = _reduced(how, values[weights > 0], weights[weights > 0])
                logged[name]._computed = joined.to(own[name])
        self._connector.on_epoch_end()
        return sorted(names)


def _by_key(ranks: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for each in ranks:
        for key, value in each.items():
            found.setdefault(key, []).append(value)
    return found


def _reduced(reduction: str, values: Any, weights: Any) -> torch.Tensor:
    """Lightning's own arithmetic, in one device's order and precision, so that it rounds alike."""
    with np.errstate(all="ignore"):
        if reduction == "mean":
            total = np.cumsum(values * weights.astype(values.dtype))[-1]
            return torch.tensor(total / values.dtype.type(weights.sum()))
        if reduction == "sum":
            return torch.tensor(np.cumsum(values)[-1])
        return torch.tensor(values.max() if reduction == "max" else values.min())
