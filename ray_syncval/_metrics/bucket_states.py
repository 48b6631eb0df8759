"""A torchmetrics metric's state for each bucket of rows. They merge as those of ranks do."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.utilities.data import dim_zero_sum

from ray_syncval._metrics.torchmetric import MetricCopy, merge_state
from ray_syncval._tensors.batches import leaves, rough_bytes, to_host

States = dict[int, list[Any]]  # By bucket, the values of a `MetricCopy`.


class BucketMetric:
    """One copy of the metric, into which each bucket's state is put in turn."""

    def __init__(self, template: nn.Module, buckets: int) -> None:
        self._template = template
        self._own: MetricCopy | None = None
        defaults = [getattr(each, "_defaults", {}) for each in template.modules()]
        self.held_bytes = buckets * rough_bytes(defaults)

    def update(self, states: States, bucket: int, args: Any, kwargs: Any) -> None:
        """It runs where its arguments are. What a state grows by goes to the host."""
        tensors = (each for each in leaves((args, kwargs)) if isinstance(each, Tensor))
        device = next((each.device for each in tensors), torch.device("cpu"))
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            own = self._own = self._own or MetricCopy(self._template, device)
            if bucket not in states:
                own.root.to(device).reset()
                states[bucket] = [[] if isinstance(v, list) else v for v in own.values()]
            values = states[bucket]
            for (metric, name), value in zip(own.slots, values, strict=True):
                setattr(metric, name, [] if isinstance(value, list) else value)
            own.update(*args, **kwargs)
            for slot, value in enumerate(own.values()):
                if isinstance(value, list):
                    values[slot] += to_host(value)
                    self.held_bytes += rough_bytes(value)
                else:
                    values[slot] = value

    def scorer(self, ranks: Sequence[States]) -> Callable[[Collection[int]], Any]:
        """A function that gives the result for some buckets, from all ranks' states."""
        own = self._own or MetricCopy(self._template, None)
        own.root.cpu()
        columns: list[dict[int, list[Any]]] = [{} for _ in own.slots]
        for bucket, values in (each for states in ranks for each in states.items()):
            for (metric, name), column, value in zip(own.slots, columns, values, strict=True):
                parts = column.setdefault(bucket, [])
                parts.append([(bucket, value)] if isinstance(value, list) else value)
                if isinstance(value, Tensor) and metric._reductions[name] is dim_zero_sum:
                    parts[:] = [merge_state(metric, name, parts)]  # Once, not for each score.

        def score(kept: Collection[int]) -> Any:
            pairs = zip(own.slots, columns, strict=True)
            merged = [merge_state(*slot, [p for k in kept for p in its[k]]) for slot, its in pairs]
            return own.compute(merged)

        return score
