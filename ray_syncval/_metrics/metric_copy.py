"""A private, empty copy of a torchmetrics metric, with its states laid out in one row."""

import copy
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import ClasswiseWrapper

from ray_syncval._metrics.marks import mark
from ray_syncval._tensors.values import map_tensors, plain

# What torch and torchmetrics keep for themselves. Buffers may be the metric's own data.
_CACHES = ("_computed", "_forward_cache", "_cache")
_BOOKKEEPING = {*vars(nn.Module()), *_CACHES, "_update_count", "_reductions"} - {"_buffers"}


class MetricCopy:
    """It never communicates, holds float states in float64, and leaves the user's metric alone."""

    def __init__(self, template: nn.Module, device: torch.device | None) -> None:
        self.root: Any = copy.deepcopy(template, _left_behind(template))
        for module in self.root.modules():
            if isinstance(module, MetricCollection):
                # Groups are guessed from the first batch, so ranks could guess differently.
                module._enable_compute_groups = module._groups_checked = False
                module._groups = {}
            elif isinstance(module, Metric):
                module.distributed_available_fn = _never
        self._metrics = _metrics_in(self.root)
        self.slots = [(metric, name) for metric in self._metrics for name in metric._defaults]
        for metric, name in self.slots:
            default = metric._defaults[name]
            if isinstance(default, Tensor) and default.is_floating_point():
                metric._defaults[name] = default = default.double()
            setattr(metric, name, default.clone() if isinstance(default, Tensor) else [])
        self.root.to(device)
        self._at_first = self._attributes()

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.root.update(*args, **kwargs)
        for metric, name in self.slots:  # Some metrics replace a state with a narrower one.
            value = getattr(metric, name)
            if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8:
                setattr(metric, name, value.double())

    def values(self) -> list[Any]:
        return [getattr(metric, name) for metric, name in self.slots]

    def changes(self) -> dict[tuple[int, str], Any]:
        """Marks of the attributes that are not states, yet were changed by `update`."""
        return {k: v for k, v in self._attributes().items() if v != self._at_first.get(k)}

    def compute(self, values: Sequence[Any]) -> Any:
        """The plain result, with `values` in the slots."""
        for (metric, name), value in zip(self.slots, values, strict=True):
            setattr(metric, name, map_tensors(value, methodcaller("to", metric.device)))
        for metric in self._metrics:
            metric._update_count = 1
            metric._computed = None
        return plain(self.root.compute())

    def _attributes(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): mark(value)
            for index, metric in enumerate(self._metrics)
            for name, value in vars(metric).items()
            if name not in _BOOKKEEPING and name not in metric._defaults
        }


def _never() -> bool:
    return False


def _metrics_in(root: nn.Module) -> list[Metric]:
    # That wrapper's `_defaults` are those of the metric inside it.
    return [
        module
        for module in root.modules()
        if isinstance(module, Metric) and not isinstance(module, ClasswiseWrapper)
    ]


def _left_behind(template: nn.Module) -> dict[int, Any]:
    """A memo that makes `deepcopy` skip what may be large, or cannot be copied at all."""
    memo: dict[int, Any] = {}
    for module in template.modules():
        if isinstance(module, Metric):
            own = vars(module)
            skipped = [own.get(name) for name in (*_CACHES, *module._defaults)]
            memo.update({id(v): None for v in skipped if isinstance(v, Tensor | list | dict)})
            memo[id(own.get("process_group"))] = None
    return memo
