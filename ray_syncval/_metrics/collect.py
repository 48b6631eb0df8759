"""`Collect`: every row's value, in dataset order."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._metrics.base import Accumulator, BatchPosition, Build, Metric
from ray_syncval._metrics.sums import require_callable
from ray_syncval._tensors.values import map_tensors, plain, rough_bytes, to_host

# Values wait on their device until there are this many bytes, so that few batches wait for a copy.
_DEVICE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Collect(Metric):
    """A list of everything that `fn(output, target)` returns, in dataset order.

    `fn` returns a list, tensor or array with one item for each row. Items may be strings, ragged
    tensors or anything else that can be pickled.

    With `compute`, rank 0 alone gets the list, with its tensors on the CPU, and every rank gets
    only `compute(items)`. Without it, every rank gets the list, as plain Python values.

    Example:
        >>> validate(model, loader, {"targets": Collect(lambda output, target: target)})
        {'targets': [0.0, 0.0, 0.0]}
        >>> validate(model, loader, {"top": Collect(lambda output, target: output, compute=max)})
        {'top': 3.0}
    """

    fn: Callable[..., Any]
    _: KW_ONLY
    compute: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        require_callable("Collect", fn=self.fn, compute=self.compute)

    def _accumulator(self, build: Build) -> Accumulator:
        return CollectAccumulator(self)


def _is_columns(items: Any, args: tuple[Any, ...]) -> bool:
    """Whether `items` is like (output, target), and not like the rows that `unbind` gives."""
    if not (isinstance(items, tuple) and items and args and isinstance(args[0], Tensor)):
        return False
    rows = args[0].shape[:1]
    return (len(items),) != rows and all(getattr(item, "shape", ())[:1] == rows for item in items)


class CollectAccumulator(Accumulator):
    def __init__(self, collect: Collect) -> None:
        self._collect = collect
        self._on_host: list[tuple[BatchPosition, Any]] = []
        self._recent: list[tuple[BatchPosition, Any]] = []
        self._bytes = self._host_bytes = 0

    @property
    def at_root(self) -> bool:
        return True

    def held_bytes(self) -> int:
        return self._bytes

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        items = self._collect.fn(*args, **kwargs)
        if not isinstance(items, list | tuple | Tensor | np.ndarray) or not getattr(
            items, "ndim", 1
        ):
            raise SetupError(
                f"Its function returned {str(items)[:80]}. "
                "Collect needs a list, tensor or array with one item for each row."
            )
        if _is_columns(items, args):
            raise SetupError(
                "Its function returned a tuple of whole batches. Collect needs one item for each "
                "row, as from list(zip(output, target))."
            )
        # Copies, since a view keeps a whole output alive and a model may reuse its buffers.
        items = items.copy() if isinstance(items, list | np.ndarray) else items
        items = map_tensors(items, lambda tensor: tensor.detach().clone())
        self._recent.append((position, items))
        self._bytes += rough_bytes(items)
        if self._bytes - self._host_bytes > _DEVICE_BYTES:
            self.state()

    def state(self) -> list[tuple[BatchPosition, Any]]:
        self._on_host += [(position, to_host(items)) for position, items in self._recent]
        self._recent.clear()
        self._host_bytes = self._bytes
        return self._on_host

    def compute(self, states: Sequence[list[tuple[BatchPosition, Any]]]) -> Any:
        batches = sorted((batch for state in states for batch in state), key=lambda b: b[0].order)
        compute = self._collect.compute
        items: list[Any] = []
        rows: list[Any] | None = []
        for position, batch in batches:
            keep_tensors = compute is not None and getattr(batch, "ndim", None) != 1
            items += list(batch) if keep_tensors else plain(batch)
            if rows is not None and position.rows is not None and len(position.rows) == len(batch):
                rows += position.rows
            else:
                rows = None
        if rows is not None and all(isinstance(row, Integral) for row in rows):
            items = [item for _, item in sorted(zip(rows, items, strict=True), key=itemgetter(0))]
        return items if compute is None else plain(compute(items))
