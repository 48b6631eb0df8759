"""MONAI's cumulative metrics. They keep a few values for each row, and aggregate those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ray_syncval._base.errors import SetupError
from ray_syncval._metrics.base import BatchPosition, NoData
from ray_syncval._metrics.marks import Attributes, require_unchanged
from ray_syncval._metrics.metric_objects import empty_copy, unmergeable_error
from ray_syncval._metrics.row_store import Chunk, DatasetOrder, RowStore
from ray_syncval._tensors.values import plain

_BUFFERS = ("_buffers", "_synced", "_synced_tensors")


class _State(NamedTuple):
    chunks: list[Chunk]
    changed: list[str]


class MonaiAccumulator(RowStore):
    def __init__(self, template: Any) -> None:
        super().__init__()
        self._metric = empty_copy(template)
        self._attributes = Attributes(self._metric, skipped=_BUFFERS)

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        metric = self._metric
        metric(*args, **kwargs)
        # Not by `get_buffer`, which gathers from the other ranks.
        buffers, metric._buffers = metric._buffers, None
        if buffers and any(buffers):
            if len(set(map(len, buffers))) > 1:
                raise unmergeable_error(metric, "its buffers grow at different rates")
            self._keep(position, None, [torch.stack(rows) for rows in buffers])

    def state(self) -> _State:
        return _State(self._host_chunks(), self._attributes.changed())

    def compute(self, states: Sequence[_State]) -> Any:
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
