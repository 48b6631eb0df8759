"""torcheval's metrics, merged by their own `merge_state`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ray_syncval._metrics.base import Accumulator, BatchPosition
from ray_syncval._metrics.marks import Attributes, require_unchanged
from ray_syncval._metrics.metric_objects import empty_copy, unmergeable_error
from ray_syncval._tensors.values import map_tensors, plain, rough_bytes, to_host


class _State(NamedTuple):
    # Stretches of the data, each with the order of its first batch and the metric's states.
    parts: list[tuple[tuple[int, int], dict[str, Any]]]
    changed: list[str]


class TorchevalAccumulator(Accumulator):
    def __init__(self, template: Any, device: torch.device | None) -> None:
        for kind in type(template).__mro__:
            if kind.__module__.startswith("torcheval.metrics.window"):
                raise unmergeable_error(template, "it scores only the last batches")
        self._template = template
        self._metric = empty_copy(template).to(device or "cpu")
        states = self._metric.state_dict()
        self._attributes = Attributes(self._metric, skipped=states)
        # A list that grows has an order, so each batch is then a part of its own.
        self._by_batch = any(isinstance(value, list) and not value for value in states.values())
        self._parts: list[tuple[tuple[int, int], dict[str, Any]]] = []
        self._open: tuple[int, int] | None = None
        self._bytes = 0

    @property
    def at_root(self) -> bool:
        return True

    def held_bytes(self) -> int:
        return self._bytes

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        self._metric.update(*args, **kwargs)
        self._open = self._open or position.order
        if self._by_batch:
            self._close_part()

    def _close_part(self) -> None:
        if self._open is not None:
            self._parts.append((self._open, states := self._metric.state_dict()))
            self._bytes += rough_bytes(states)
            self._metric.reset()
            self._open = None

    def state(self) -> _State:
        changed = self._attributes.changed()
        self._close_part()
        return _State(to_host(self._parts), changed)

    def compute(self, states: Sequence[_State]) -> Any:
        require_unchanged(self._template, [state.changed for state in states])
        parts = sorted((part for state in states for part in state.parts), key=itemgetter(0))
        whole, other = self._metric.to("cpu"), empty_copy(self._template).to("cpu")
        for number, (_, values) in enumerate(parts):
            for name, value in map_tensors(values, Tensor.clone).items():
                setattr(other if number else whole, name, value)
            if number:
                whole.merge_state([other])
        return plain(whole.compute())
