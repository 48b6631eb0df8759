"""Any torchmetrics metric or collection, merged from its states instead of by its own sync."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, wrappers
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers.abstract import WrapperMetric

from ray_syncval._errors import SyncValError
from ray_syncval._metrics.base import Accumulator, Place
from ray_syncval._values import leaves, map_tensors, plain, rough_bytes, to_host

_UNMERGEABLE = {
    wrappers.BootStrapper: "it resamples each batch at random",
    wrappers.MetricTracker: "it keeps a history of passes",
    wrappers.MinMaxMetric: "it keeps a history of passes",
    wrappers.Running: "it scores only the last batches",
}
_ORDERLESS = (dim_zero_sum, dim_zero_max, dim_zero_min)
# Larger states go to rank 0 alone.
_SHARED_BYTES = 4096
# Larger inputs, such as a language model's logits, are not doubled to float64.
_WIDENED_ELEMENTS = 2**22
_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _State:
    """One rank's states, in the order of `_Tree.slots`. A list state is (batch order, item) pairs."""

    values: list[Any]
    # The first batch's arguments, where the merge has to be put to the test.
    sample: _Call | None = None


@dataclass
class _Tree:
    """A fresh copy of a metric, and the states of every metric inside it."""

    root: Any
    slots: list[tuple[Metric, str]] = field(init=False)

    def __post_init__(self) -> None:
        self.slots = [(metric, name) for metric in self.metrics() for name in metric._defaults]

    def metrics(self) -> list[Metric]:
        # A wrapper's `_defaults` are those of the metric inside it.
        return [
            module
            for module in self.root.modules()
            if isinstance(module, Metric) and not isinstance(module, wrappers.ClasswiseWrapper)
        ]

    def values(self) -> list[Any]:
        return [getattr(metric, name) for metric, name in self.slots]

    def attributes(self) -> list[Any]:
        """Marks of the attributes that are not states, to see whether `update` changes them."""
        return [
            (name, _mark(value))
            for metric in self.metrics()
            for name, value in vars(metric).items()
            if name not in metric._defaults and name not in ("_update_count", "_computed")
        ]

    def compute(self) -> Any:
        for metric in self.metrics():
            metric._update_count = 1
            metric._computed = None
        return plain(self.root.compute())


def _mark(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, list | dict | set):
        return len(value)
    return value if isinstance(value, int | float | str) else id(value)


def _fresh(template: nn.Module, device: torch.device | None) -> _Tree:
    """An empty copy that never communicates. The user's own metric is left as it is."""
    groups = [getattr(module, "process_group", None) for module in template.modules()]
    root = copy.deepcopy(template, {id(group): None for group in groups if group is not None})
    for module in root.modules():
        if isinstance(module, MetricCollection):
            # Groups are guessed from the first batch, so ranks could guess differently.
            module._enable_compute_groups = module._groups_checked = False
            module._groups = {}
        elif isinstance(module, Metric):
            module.distributed_available_fn = bool
    tree = _Tree(root)
    for metric, name in tree.slots:
        default = metric._defaults[name]
        if isinstance(default, Tensor) and default.is_floating_point():
            metric._defaults[name] = default = default.double()
        setattr(metric, name, copy.deepcopy(default))
    root.to(device)
    return tree


def _refuse_unmergeable(template: nn.Module) -> None:
    for module in template.modules():
        reason = next((why for kind, why in _UNMERGEABLE.items() if isinstance(module, kind)), None)
        loose = [
            v for k, v in vars(module).items() if k != "_modules" and isinstance(v, list | dict)
        ]
        if isinstance(module, Metric | WrapperMetric) and any(
            isinstance(leaf, Metric) for leaf in leaves(loose)
        ):
            reason = "it holds metrics in a plain list or dict, not in a ModuleList or ModuleDict"
        if reason:
            raise _refusal(module, reason)


def _refusal(metric: nn.Module, reason: str) -> SyncValError:
    return SyncValError(
        f"{type(metric).__name__} cannot be merged exactly across ranks: {reason}. "
        "Collect(fn, compute=...) can score any metric from the rows."
    )


class TorchMetricAccumulator(Accumulator):
    def __init__(self, template: nn.Module, device: torch.device | None) -> None:
        _refuse_unmergeable(template)
        self._template = template
        self._device = device
        self._tree = tree = _fresh(template, device)
        self._orders: list[list[tuple[int, int]]] = [[] for _ in tree.slots]
        self._sample: _Call | None = None
        self._updated = False
        tensors = [
            (value, metric._reductions[name])
            for (metric, name), value in zip(tree.slots, tree.values(), strict=True)
            if isinstance(value, Tensor)
        ]
        self._custom = any(reduction not in _ORDERLESS for _, reduction in tensors)
        self._has_network = any(True for _ in tree.root.parameters())
        self._float64_inputs = not self._has_network and any(
            value.is_floating_point() for value, _ in tensors
        )
        self.at_root = (
            self._custom
            or self._has_network
            or len(tensors) < len(tree.slots)
            or rough_bytes(tree.values()) > _SHARED_BYTES
        )

    def update(self, place: Place, /, *args: Any, **kwargs: Any) -> None:
        tree = self._tree
        if self._float64_inputs:
            args, kwargs = map_tensors((args, kwargs), self._widen)
        if self._updated:
            tree.root.update(*args, **kwargs)
        else:
            before = tree.attributes()
            tree.root.update(*args, **kwargs)
            if self._custom or tree.attributes() != before:
                self._sample = map_tensors((args, kwargs), Tensor.clone)
            self._updated = True
        for (metric, name), orders in zip(tree.slots, self._orders, strict=True):
            value = getattr(metric, name)
            if isinstance(value, list):
                self.held_bytes += rough_bytes(value[len(orders) :])
                orders += [place.order] * (len(value) - len(orders))
            elif isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8:
                setattr(metric, name, value.double())

    def _widen(self, tensor: Tensor) -> Tensor:
        fits = self._custom or tensor.numel() <= _WIDENED_ELEMENTS
        return tensor.double() if fits and tensor.is_floating_point() else tensor

    def state(self) -> _State | None:
        if not self._updated:
            return None
        values = [
            list(zip(orders, value, strict=True)) if isinstance(value, list) else value
            for orders, value in zip(self._orders, self._tree.values(), strict=True)
        ]
        return _State(to_host(values), to_host(self._sample))

    def compute(self, states: Sequence[_State | None]) -> Any:
        present = [state for state in states if state is not None]
        samples = [state.sample for state in present if state.sample is not None]
        if len(present) == 1 and self._updated:
            # Nothing to merge, so attributes outside the states are right as they are.
            if not self._has_network:
                self._tree.root.cpu()
            return self._merged(self._tree, [present[0].values])
        if samples:
            self._test_merge(samples[0], samples[-1])
        return self._merged(self._fed(samples[:1]), [state.values for state in present])

    def _fed(self, calls: Sequence[_Call]) -> _Tree:
        """A fresh copy that has seen `calls`. On the CPU, all ranks compute the same bits."""
        device = self._device if self._has_network and self._device else torch.device("cpu")
        tree = _fresh(self._template, device)
        for call in calls:
            args, kwargs = map_tensors(call, lambda tensor: tensor.to(device, copy=True))
            tree.root.update(*args, **kwargs)
        return tree

    def _merged(self, tree: _Tree, states: Sequence[list[Any]]) -> Any:
        for (metric, name), column in zip(tree.slots, zip(*states, strict=True), strict=True):
            value = _merge(list(column), metric._reductions[name], to_host(metric._defaults[name]))
            setattr(metric, name, map_tensors(value, lambda t: t.to(metric.device)))  # noqa: B023
        return tree.compute()

    def _test_merge(self, first: _Call, second: _Call) -> None:
        """Refuse the metric unless merging three uneven parts equals one run over all of them."""
        parts = [[first], [second, first], [second, second, second]]
        states = [
            [
                [((index, 0), item) for item in value] if isinstance(value, list) else value
                for value in to_host(self._fed(part).values())
            ]
            for index, part in enumerate(parts)
        ]
        whole = self._fed([call for part in parts for call in part]).compute()
        try:
            agree = _close(self._merged(self._fed([first]), states), whole)
        except Exception:
            agree = False
        if not agree:
            raise _refusal(
                self._template,
                "on sample batches, merging its states as its `dist_reduce_fx` says gave another "
                "result than one process got",
            )


def _merge(column: list[Any], reduction: Any, default: Any) -> Any:
    """One state from the ranks that had data, as one process would hold it."""
    if isinstance(column[0], list):
        pairs = sorted((pair for pairs in column for pair in pairs), key=itemgetter(0))
        items = [item for _, item in pairs]
        if reduction not in (None, dim_zero_cat):
            return reduction(items) if len(column) > 1 and items else items
        return items
    column = [torch.as_tensor(value) for value in column]
    if reduction is dim_zero_sum:
        # Each rank began at the default, which one process counts once. Counts become float64
        # because torchmetrics would divide integers in float32.
        total = sum(column[1:], column[0]) - (len(column) - 1) * default
        return total if total.is_complex() else total.double()
    if len(column) == 1:
        return column[0].clone()
    if reduction is dim_zero_cat:
        return dim_zero_cat(column)
    stacked = torch.stack(torch.broadcast_tensors(*column))
    return stacked if reduction is None else reduction(stacked)


def _close(one: Any, other: Any) -> bool:
    ones, others = list(leaves(one)), list(leaves(other))
    return len(ones) == len(others) and all(
        bool(np.isclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True))
        if isinstance(a, int | float) and isinstance(b, int | float)
        else a == b
        for a, b in zip(ones, others, strict=True)
    )
