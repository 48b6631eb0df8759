"""`Collect`: every row's value, in dataset order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition, Build, Metric, require_callable
from ray_syncval._metrics.lazy_items import LazyItems
from ray_syncval._metrics.row_store import Chunk, Column, DatasetOrder, RowStore, order_caveats
from ray_syncval._tensors.values import plain

# The forms of a single column: as `fn` returned it, and as a list of tensors that we stacked.
_AS_GIVEN, _STACKED = "as given", "stacked"
# Past this many tensors, or tuples of them, `compute` gets a list that makes them as it is read.
_MOST_MADE = 100_000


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


class CollectAccumulator(RowStore):
    def __init__(self, collect: Collect) -> None:
        super().__init__()
        self._collect = collect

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
        if isinstance(items, list | tuple):
            self._keep(position, *_packed(items))
        else:
            self._keep(position, _AS_GIVEN, [items])

    def state(self) -> list[Chunk]:
        return self._host_chunks()

    def compute(self, states: Sequence[list[Chunk]]) -> Any:
        chunks = [chunk for state in states for chunk in state]
        compute = self._collect.compute
        order = DatasetOrder(chunks)
        if compute is not None and order.count > _MOST_MADE and _are_like_tensors(chunks):
            with suppress(Exception):  # It may want a real list. Any other error comes again.
                return plain(compute(_lazy_items(order, chunks[0])))
        items = order.listed(
            _unpacked(chunk.form, iter(chunk.columns), compute is not None) for chunk in chunks
        )
        return items if compute is None else plain(compute(items))

    def caveats(self, states: Sequence[list[Chunk]]) -> Iterator[Caveat]:
        return order_caveats([chunk for state in states for chunk in state])


def _are_like_tensors(chunks: Sequence[Chunk]) -> bool:
    """Whether the items are tensors of one shape and type, or like tuples of such tensors."""
    form, columns = chunks[0].form, chunks[0].columns
    if not all(isinstance(column, Tensor) for chunk in chunks for column in chunk.columns):
        return False
    kinds = {(c.form, *((each.shape[1:], each.dtype) for each in c.columns)) for c in chunks}
    is_tensor = form == _STACKED or (form == _AS_GIVEN and columns[0].ndim > 1)
    return len(kinds) == 1 and (is_tensor or (form[0] is tuple and set(form[2]) == {_STACKED}))


def _lazy_items(order: DatasetOrder, like: Chunk) -> Any:
    columns = [order.joined(number) for number in range(len(like.columns))]
    return LazyItems(
        order.count,
        lambda rows: _unpacked(like.form, (column[rows] for column in columns), tensors=True),
        columns[0] if like.form in (_AS_GIVEN, _STACKED) else None,
    )


def _packed(items: Sequence[Any]) -> tuple[Any, list[Column]]:
    """Items as a form and columns. Like tensors, also in tuples or dicts, become one tensor."""
    first = items[0] if items else None
    if (outline := _outline(first)) is None or len(set(map(_outline, items))) > 1:
        return _AS_GIVEN, [list(items)]
    if isinstance(first, Tensor):
        return _STACKED, [torch.stack(list(items))]
    kind, keys = outline
    forms, columns = zip(*(_packed([item[key] for item in items]) for key in keys), strict=True)
    return (kind, keys, forms), [column for part in columns for column in part]


def _outline(item: Any) -> Any:
    if type(item) is Tensor:
        return (item.shape, item.dtype, item.device) if item.layout == torch.strided else None
    if type(item) in (tuple, dict) and item:
        return type(item), tuple(item) if isinstance(item, dict) else range(len(item))
    return None


def _unpacked(form: Any, columns: Iterator[Column], tensors: bool) -> Iterable[Any]:
    """A chunk's items, as plain values unless `tensors`."""
    if form not in (_AS_GIVEN, _STACKED):
        kind, keys, forms = form
        rows = zip(*[_unpacked(part, columns, tensors) for part in forms], strict=True)
        return rows if kind is tuple else (dict(zip(keys, row, strict=True)) for row in rows)
    column = next(columns)
    if not tensors or (form == _AS_GIVEN and getattr(column, "ndim", None) == 1):
        return list(plain(column))
    return _rows_of(column) if isinstance(column, Tensor) else list(column)


def _rows_of(tensor: Tensor) -> Sequence[Tensor]:
    """What `unbind` gives, without autograd's record of each view, which would double its size."""
    if tensor.ndim > 1 and tensor.numel():
        return tensor.flatten(0, 1).unsafe_split(tensor.shape[1])
    return [row.data for row in tensor.unbind()]
