"""Records `self.log` on each rank, and has Lightning log what one device would have instead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ray_syncval._base.libraries import replaced
from ray_syncval.lightning._metrics import LiveMetrics

Order = tuple[int, int]


def own(value: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stands for a collective among one rank."""
    return value


# With this, Lightning neither communicates nor advises `sync_dist`.
_UNSYNCED = {"sync_dist": True, "sync_dist_fn": own, "sync_dist_group": None}


@dataclass
class KeyCalls:
    """One rank's calls for one key."""

    hook: str
    name: str
    options: dict[str, Any]
    reduction: str
    synced: bool
    metric: str | None  # The path of the torchmetrics object, if that is what was logged.
    orders: list[Order] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    values: Any = field(default_factory=list)  # Tensors, and then one array.
    # Whether the values are results of merged metrics.
    is_whole: bool = False


class Logs:
    def __init__(self, results: Any, metrics: LiveMetrics) -> None:
        self._results = results
        self._metrics = metrics
        self._entries: dict[str, KeyCalls] = {}
        # That of the present batch. None while a stand-in runs, which counts for nothing.
        self.order: Order | None = (0, 0)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with replaced(self._results, log=torch.compiler.disable(self._log)):
            yield

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        results = self._results
        synced, weight = options["sync_dist"], options.pop("batch_size")
        options.update(_UNSYNCED)
        type(results).log(results, hook, name, value, batch_size=weight, **options)
        if not options["on_epoch"]:
            return
        key = f"{hook}.{name}"
        if options["add_dataloader_idx"] and results.dataloader_idx is not None:
            key += f".{results.dataloader_idx}"
        is_tensor = isinstance(value, torch.Tensor)
        if key not in self._entries:
            reduction = results[key].meta.reduce_fx.__name__
            path = None if is_tensor else self._metrics.path_of(value)
            self._entries[key] = KeyCalls(hook, name, options, reduction, synced, path)
        if self.order is None:
            return
        entry = self._entries[key]
        entry.orders.append(self.order)
        if is_tensor:
            entry.weights.append(float(results.batch_size or 1 if weight is None else weight))
            entry.values.append(value.detach())

    def entries(self) -> dict[str, KeyCalls]:
        """What this rank sends. A device is waited for once a key, not once a batch."""
        for entry in self._entries.values():
            if entry.metric is not None:
                entry.is_whole = self._metrics.is_merged(entry.metric)
            elif entry.values:
                dtypes = {torch.get_default_dtype(), *(value.dtype for value in entry.values)}
                dtype = torch.float64 if torch.float64 in dtypes else torch.float32
                entry.values = torch.stack([v.to(dtype) for v in entry.values]).numpy(force=True)
                entry.is_whole = all(map(self._metrics.gave, entry.values.tolist()))
        return {key: entry for key, entry in self._entries.items() if entry.orders}

    def settle_steps(self, ranks: Sequence[dict[str, KeyCalls]], device: torch.device) -> set[str]:
        """Put the values of all ranks' batches in the place of this rank's. Returns doubts."""
        for key in self._entries:
            del self._results[key]
        partial = []
        for key, entries in _by_key(ranks).items():
            first = entries[0]
            if first.metric is not None:
                self._relog(key, first, self._metrics.at(first.metric))
            else:
                self._relog(key, first, _reduced(entries).to(device))
            if first.options["rank_zero_only"] and len(entries) == 1:
                partial.append(first.name)
        return (
            {f"{partial} are logged from rank 0's batches only; log them on every rank"}
            if partial
            else set()
        )

    def settle_hooks(self, ranks: Sequence[dict[str, KeyCalls]], keeps_rows: bool) -> list[str]:
        """The names that hooks worked out from their own rank's rows. `sync_dist` joins those."""
        names = []
        for key, entries in _by_key(ranks).items():
            first = entries[0]
            values = [float(_reduced([entry])) for entry in entries if entry.metric is None]
            agree = not values or np.allclose(values, values[0], 1e-6, 0, equal_nan=True)
            # A value that only some ranks log has nothing to agree with.
            is_trusted = not keeps_rows and (not values or len(entries) == len(ranks))
            if agree and (is_trusted or all(entry.is_whole for entry in entries)):
                continue
            names.append(first.name)
            if values and first.synced and key in self._entries:
                self._relog(key, first, _reduced(entries).to(self._results[key].value.device))
        return sorted(names)

    def _relog(self, key: str, entry: KeyCalls, value: Any) -> None:
        results = self._results
        results.pop(key, None)
        type(results).log(results, entry.hook, entry.name, value, batch_size=1, **entry.options)


def _by_key(ranks: Sequence[dict[str, KeyCalls]]) -> dict[str, list[KeyCalls]]:
    found: dict[str, list[KeyCalls]] = {}
    for entries in ranks:
        for key, entry in entries.items():
            found.setdefault(key, []).append(entry)
    return found


def _reduced(entries: Sequence[KeyCalls]) -> torch.Tensor:
    """Lightning's own arithmetic, in one device's order and precision, so that it rounds alike."""
    orders = [order for entry in entries for order in entry.orders]
    places = sorted(range(len(orders)), key=orders.__getitem__)
    values = np.concatenate([entry.values for entry in entries])[places]
    weights = np.concatenate([entry.weights for entry in entries])[places]
    reduction = entries[0].reduction
    with np.errstate(all="ignore"):
        if reduction == "mean":
            total = np.cumsum(values * weights.astype(values.dtype))[-1]
            return torch.tensor(total / values.dtype.type(weights.sum()))
        if reduction == "sum":
            return torch.tensor(np.cumsum(values)[-1])
        return torch.tensor(values.max() if reduction == "max" else values.min())
