"""The metrics of MONAI and torcheval."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._metrics.base import Accumulator, BatchPosition, NoData
from ray_syncval._metrics.changes import attribute_marks, changed
from ray_syncval._metrics.objects import empty_copy, require_unchanged, unmergeable_error
from ray_syncval._metrics.rows import Chunk, DatasetOrder, RowStore
from ray_syncval._tensors.batches import map_tensors, plain, rough_bytes, to_host

_BUFFERS = ("_buffers", "_synced", "_synced_tensors")


class _MonaiState(NamedTuple):
    chunks: list[Chunk]
    changed: list[str]


class MonaiAccumulator(RowStore):
    def __init__(self, template: Any) -> None:
        super().__init__()
        self._metric = empty_copy(template)
        self._at_first = attribute_marks(self._metric, _BUFFERS)

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        metric = self._metric
        metric(*args, **kwargs)
        # Not by `get_buffer`, which gathers from the other ranks.
        buffers, metric._buffers = metric._buffers, None
        if buffers and any(buffers):
            if len(set(map(len, buffers))) > 1:
                raise unmergeable_error(metric, "its buffers grow at different rates")
            self._keep(position, None, [torch.stack(rows) for rows in buffers])

    def state(self) -> _MonaiState:
        names = changed(self._at_first, attribute_marks(self._metric, _BUFFERS))
        return _MonaiState(self._host_chunks(), list(names))

    def compute(self, states: Sequence[_MonaiState]) -> Any:
        metric = self._metric
        require_unchanged(metric, [state.changed for state in states])
        if not (chunks := [chunk for state in states for chunk in state.chunks]):
            raise NoData("It has no data: no batch gave it a row.")
        columns = list(map(DatasetOrder(chunks).joined, range(len(chunks[0].columns))))
        if any(isinstance(column, list) for column in columns):
            raise SetupError("It keeps rows of different shapes, which MONAI cannot aggregate.")
        metric._buffers = [[] for _ in columns]
        metric._synced_tensors, metric._synced = columns, True
        return _unwrapped(plain(metric.aggregate()))


def _unwrapped(result: Any) -> Any:
    """MONAI wraps a lone score in a tensor, and that in a list. Tune needs it bare."""
    if not isinstance(result, list | tuple):
        return result
    return _unwrapped(result[0]) if len(result) == 1 else [_unwrapped(part) for part in result]


class _TorchevalState(NamedTuple):
    # Stretches of the data, each with the order of its first batch and the metric's states.
    parts: list[tuple[tuple[int, int], dict[str, Any]]]
    changed: list[str]


class TorchevalAccumulator(Accumulator):
    at_root = True

    def __init__(self, template: Any, device: torch.device | None) -> None:
        for kind in type(template).__mro__:
            if kind.__module__.startswith("torcheval.metrics.window"):
                raise unmergeable_error(template, "it scores only the last batches")
        self._template = template
        self._metric = empty_copy(template).to(device or "cpu")
        states = self._metric.state_dict()
        self._states = set(states)
        self._at_first = attribute_marks(self._metric, self._states)
        # A list that grows has an order, so each batch is then a part of its own.
        self._by_batch = any(isinstance(value, list) and not value for value in states.values())
        self._parts: list[tuple[tuple[int, int], dict[str, Any]]] = []
        self._open: tuple[int, int] | None = None
        self._bytes = 0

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

    def state(self) -> _TorchevalState:
        names = changed(self._at_first, attribute_marks(self._metric, self._states))
        self._close_part()
        return _TorchevalState(to_host(self._parts), list(names))

    def compute(self, states: Sequence[_TorchevalState]) -> Any:
        require_unchanged(self._template, [state.changed for state in states])
        parts = sorted((part for state in states for part in state.parts), key=itemgetter(0))
        whole, other = self._metric.to("cpu"), empty_copy(self._template).to("cpu")
        for number, (_, values) in enumerate(parts):
            for name, value in map_tensors(values, Tensor.clone).items():
                setattr(other if number else whole, name, value)
            if number:
                whole.merge_state([other])
        return plain(whole.compute())
