"""Any torchmetrics metric or collection, merged from its states instead of by its own sync."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, MetricCollection, wrappers
from torchmetrics.utilities.data import (
    dim_zero_cat,
    dim_zero_max,
    dim_zero_mean,
    dim_zero_min,
    dim_zero_sum,
)
from torchmetrics.wrappers import ClasswiseWrapper

from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition
from ray_syncval._metrics.changes import attribute_marks, changed
from ray_syncval._metrics.objects import unmergeable_error
from ray_syncval._tensors.batches import leaves, map_tensors, plain, rough_bytes, to_host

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
        return changed(self._at_first, self._attributes())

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
            (index, name): mark
            for index, metric in enumerate(self._metrics)
            for name, mark in attribute_marks(metric, {*_BOOKKEEPING, *metric._defaults}).items()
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


# The other multiclass metrics take an argmax, which is the same for logits and probabilities.
_NORMALIZING = (
    "Binary",
    "Multilabel",
    "MulticlassPrecisionRecallCurve",
    "MulticlassCalibrationError",
    "MulticlassHingeLoss",
)


def _guesses_logits(metric: nn.Module) -> bool:
    return any(
        kind.__module__.startswith("torchmetrics.classification")
        and kind.__name__.startswith(_NORMALIZING)
        for kind in type(metric).__mro__
    )


class Misuse:
    """Watches one metric's inputs on one rank, without waiting for their device."""

    def __init__(self, template: nn.Module) -> None:
        self._guesser = next(filter(_guesses_logits, template.modules()), None)
        self._averages = isinstance(template, MeanMetric)
        self._batches = 0
        self._unweighted = False
        self._logit_batches: Tensor | int = 0

    def see(self, position: BatchPosition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = args[0] if args else kwargs.get("preds", kwargs.get("value"))
        if self._guesser is not None:
            if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
                low, high = first.aminmax()
                self._logit_batches = self._logit_batches + ((low < 0) | (high > 1)).long()
                self._batches += 1
        elif self._averages and len(args) + len(kwargs) == 1:
            one_row = position.rows is not None and len(position.rows) == 1
            self._unweighted |= not one_row and not getattr(first, "ndim", 0)

    def counts(self) -> tuple[int, int, int]:
        """The batches taken for logits, those guessed at, and whether any was a bare mean."""
        return int(self._logit_batches), self._batches, self._unweighted

    def caveats(self, counts: Sequence[tuple[int, int, int]]) -> Iterator[Caveat]:
        logits, batches, unweighted = map(sum, zip(*counts, strict=True))
        if 0 < logits < batches:
            yield Caveat(
                "guessed-logits",
                f"The score from {type(self._guesser).__name__} is off. It guesses for each batch "
                "whether it has logits, and took a batch that lay within [0, 1] for probabilities. "
                "Give it probabilities: (metric, lambda output, target: (output.sigmoid(), target))"
                ", or softmax for a multiclass metric.",
            )
        if unweighted:
            yield Caveat(
                "batch-means",
                "A MeanMetric got one number for a batch, without a weight. If it is the mean of "
                "the batch's rows, you get a mean of batch means: pass (value, len(target)). For a "
                "score that is no mean over rows, such as an F1, use Whole(fn).",
            )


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
_ORDER = itemgetter(0)
_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Joined:
    """A list state as one tensor, which is much cheaper to send than one for each batch."""

    rows: Tensor
    ends: list[tuple[tuple[int, int], int]]  # Each batch's order, and the rows up to its end.


@dataclass
class _State:
    """What one rank that had data sends."""

    # In the order of the slots. A state that grows is joined, or a list of (batch order, part).
    values: list[Any]
    changes: dict[tuple[int, str], Any]
    # The first batch's arguments, where the merge has to be put to the test.
    sample: _Call | None
    guesses: tuple[int, int, int]


def _refuse_unmergeable(template: nn.Module) -> None:
    for module in template.modules():
        reason = next((why for kind, why in _UNMERGEABLE.items() if isinstance(module, kind)), None)
        loose = [
            v for k, v in vars(module).items() if k != "_modules" and isinstance(v, list | dict)
        ]
        if isinstance(module, Metric) and any(isinstance(leaf, Metric) for leaf in leaves(loose)):
            reason = "it holds metrics in a plain list or dict, not in a ModuleList or ModuleDict"
        if reason:
            raise unmergeable_error(module, reason)


class TorchMetricAccumulator(Accumulator):
    def __init__(self, template: nn.Module, device: torch.device | None) -> None:
        _refuse_unmergeable(template)
        self._template = template
        self._device = device
        self._misuse = Misuse(template)
        self._copy = own = MetricCopy(template, device)
        # For each state that grows: each batch's order, and the state's length after that batch.
        self._ends: list[list[tuple[tuple[int, int], int]]] = [[] for _ in own.slots]
        self._sample: _Call | None = None
        self._updated = False
        tensors = [
            (value, metric._reductions[name])
            for (metric, name), value in zip(own.slots, own.values(), strict=True)
            if isinstance(value, Tensor)
        ]
        self._shapes = [tuple(value.shape) for value, _ in tensors]
        self._custom = any(reduction not in _ORDERLESS for _, reduction in tensors)
        self._has_network = any(True for _ in own.root.parameters())
        self._float64_inputs = not self._has_network and any(
            value.is_floating_point() for value, _ in tensors
        )
        self._bytes = 0
        self.at_root = (
            self._custom
            or self._has_network
            or len(tensors) < len(own.slots)
            or rough_bytes(own.values()) > _SHARED_BYTES
        )

    def held_bytes(self) -> int:
        return self._bytes

    def settings(self) -> str:
        lists = len(self._copy.slots) - len(self._shapes)
        return f"with state shapes {self._shapes} and {lists} lists"

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        own = self._copy
        if self._float64_inputs:
            args, kwargs = map_tensors((args, kwargs), self._widen)
        self._misuse.see(position, args, kwargs)
        own.update(*args, **kwargs)
        if not self._updated:
            self._updated = True
            if self._custom or own.changes():
                self._sample = map_tensors((args, kwargs), Tensor.clone)
        for (metric, name), ends in zip(own.slots, self._ends, strict=True):
            value = getattr(metric, name)
            if isinstance(value, list) or (metric._reductions[name] is dim_zero_cat and value.ndim):
                self._bytes += rough_bytes(value[ends[-1][1] if ends else 0 :])
                ends.append((position.order, len(value)))

    def _widen(self, tensor: Tensor) -> Tensor:
        fits = self._custom or tensor.numel() <= _WIDENED_ELEMENTS
        return tensor.double() if fits and tensor.is_floating_point() else tensor

    def state(self) -> _State | None:
        if not self._updated:
            return None
        values = [
            _as_sent(metric, name, ends)
            for (metric, name), ends in zip(self._copy.slots, self._ends, strict=True)
        ]
        return _State(values, self._copy.changes(), to_host(self._sample), self._misuse.counts())

    def compute(self, states: Sequence[_State | None]) -> Any:
        present = [state for state in states if state is not None]
        _pool_rows(present)
        if len(states) == 1:
            # Nothing to merge, so attributes outside the states are right as they are.
            if not self._has_network:
                self._copy.root.cpu()
            return self._merged(self._copy, [present[0].values])
        samples = [state.sample for state in present if state.sample is not None]
        whole = self._fed(samples[:1])
        expected = whole.changes()
        for state in present:
            for key in sorted({*state.changes, *expected}):
                if state.changes.get(key) != expected.get(key):
                    reason = f"`update` keeps data in {key[1]!r}, which is not from `add_state`"
                    raise unmergeable_error(self._template, reason)
        if samples:
            self._test_merge(samples[0], samples[-1])
            self._test_merge(samples[-1], samples[0])
        return self._merged(whole, [state.values for state in present])

    def caveats(self, states: Sequence[_State | None]) -> Iterator[Caveat]:
        return self._misuse.caveats([state.guesses for state in states if state is not None])

    def _fed(self, calls: Sequence[_Call]) -> MetricCopy:
        """A fresh copy that has seen `calls`. On the CPU, all ranks compute the same bits."""
        device = self._device if self._has_network and self._device else torch.device("cpu")
        own = MetricCopy(self._template, device)
        for call in calls:
            args, kwargs = map_tensors(call, lambda tensor: tensor.to(device, copy=True))
            own.update(*args, **kwargs)
        return own

    def _merged(self, own: MetricCopy, states: Sequence[list[Any]]) -> Any:
        columns = zip(own.slots, zip(*states, strict=True), strict=True)
        merged = [merge_state(metric, name, list(column)) for (metric, name), column in columns]
        # torchmetrics divides integer counts in float32, and float64 ones in float64.
        widened = [
            value.double()
            if metric._reductions[name] is dim_zero_sum and _is_count(value)
            else value
            for (metric, name), value in zip(own.slots, merged, strict=True)
        ]
        try:
            return own.compute(widened)
        except Exception:  # Some metrics need their counts to stay integers.
            return own.compute(merged)

    def _test_merge(self, first: _Call, second: _Call) -> None:
        """Refuse the metric unless merging three uneven parts equals one run over all of them."""
        parts = [[first], [second, first], [first]]
        states = [_as_state(self._fed(part), index) for index, part in enumerate(parts)]
        fed = self._fed([call for part in parts for call in part])
        whole = self._merged(fed, [_as_state(fed, 0)])
        try:
            agree = _close(self._merged(self._fed([first]), states), whole)
        except Exception:
            agree = False
        if not agree:
            raise unmergeable_error(
                self._template,
                "on sample batches, merging its states as its `dist_reduce_fx` says gave another "
                "result than one process got",
            )


def _is_count(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())


def by_batch(value: Any, ends: list[tuple[tuple[int, int], int]]) -> list[Any]:
    """A state that grew, cut into what each batch added."""
    parts, start = [], 0
    for order, end in ends:
        parts.append((order, value[start:end]))
        start = max(start, end)
    return parts


def _as_sent(metric: Metric, name: str, ends: list[tuple[tuple[int, int], int]]) -> Any:
    value = to_host(getattr(metric, name))
    # Their `compute` begins by joining the list, and also takes what torchmetrics' sync has joined.
    joins = type(metric).__module__.startswith("torchmetrics.classification")
    if joins and isinstance(value, list) and value and metric._reductions[name] is dim_zero_cat:
        rows = [0, *accumulate(part.shape[0] if part.ndim else 1 for part in value)]
        return _Joined(dim_zero_cat(value), [(order, rows[end]) for order, end in ends])
    return by_batch(value, ends) if ends else value


def _pool_rows(states: Sequence[_State]) -> None:
    """Give all states the same tensor of all rows, so that their own are freed for `compute`."""
    for slot, first in enumerate(states[0].values if states else ()):
        if isinstance(first, _Joined) and first.ends:
            own = (state.values[slot] for state in states)
            pairs = sorted((p for each in own for p in by_batch(each.rows, each.ends)), key=_ORDER)
            pooled = _Joined(torch.cat([part for _, part in pairs]), [])
            for state in states:
                state.values[slot] = pooled


def _as_state(own: MetricCopy, index: int) -> list[Any]:
    """The values of a copy that has seen the `index`th stretch of the data."""
    return [[((index, 0), v)] if isinstance(v, list) else v for v in to_host(own.values())]


def merge_state(metric: Metric, name: str, column: list[Any]) -> Any:
    """One state from the ranks that had data, as one process would hold it."""
    reduction: Any = metric._reductions[name]
    default = to_host(metric._defaults[name])
    if isinstance(column[0], _Joined):
        return column[0].rows
    if isinstance(column[0], list):
        pairs = sorted((pair for pairs in column for pair in pairs), key=_ORDER)
        if isinstance(pairs[0][1], Tensor):
            return torch.cat([part for _, part in pairs])
        return [item for _, part in pairs for item in part]
    column = [torch.as_tensor(value, device="cpu") for value in column]
    if reduction is dim_zero_sum:
        # Each rank began at the default, which one process counts once.
        column = [value.long() if _is_count(value) else value for value in column]
        return sum(column[1:], column[0]) - (len(column) - 1) * default
    if reduction is dim_zero_mean and not all(torch.equal(each, column[0]) for each in column):
        raise unmergeable_error(
            metric, f"its state {name!r} is a mean over ranks, not a sum and a count"
        )
    if len(column) == 1 or reduction is dim_zero_mean:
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
