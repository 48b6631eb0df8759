"""Turns a batch's output or target into an Arrow column."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._tensors.values import leaves, plain, widened


def count_rows(*values: Any) -> int:
    """The rows of a batch that has no indices, by the first of the values that shows them."""
    for value in values:
        if isinstance(value, list) and not all(map(_is_array, value)):
            return len(value)
        if (first := next(filter(_is_array, leaves(value)), None)) is not None:
            return len(first)
    raise SetupError("`predictions` needs an output or a target with one entry for each row.")


def column(name: str, value: Any, rows: int) -> pa.Array:
    """Tensors become lists, and dicts and tuples structs. A batch's scalar is left out."""
    if (found := _column(value, rows)) is not None:
        return found
    if not any(map(_is_array, leaves(value))) and not isinstance(value, list):
        return pa.nulls(rows)
    raise SetupError(
        f"`predictions` has one line for each row, but the {name} of a batch of {rows} rows does "
        "not have that length. Have `step` return it with the rows first, and reshape it for a "
        "metric in a pair (metric, lambda output, target: ...)."
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _column(value: Any, rows: int) -> pa.Array | None:
    if _is_array(value):
        return _nested(value) if len(value) == rows else None
    if isinstance(value, list | tuple) and value:
        if all(_is_array(item) and len(item) == rows for item in value):
            value = dict(enumerate(value))
        elif len(value) == rows and (isinstance(value, list) or isinstance(value[0], str)):
            return pa.array(plain(list(value)))
        else:
            value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    fields = {str(k): c for k, item in value.items() if (c := _column(item, rows)) is not None}
    return pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else None


def _nested(values: Any) -> pa.Array:
    """Lists of no fixed length, as padding differs between batches."""
    if isinstance(values, Tensor):
        values = widened(values).detach().cpu().numpy()
    result = pa.array(values.flatten())  # A copy: the model may write to its output again.
    for depth in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:depth]) + 1) * values.shape[depth]
        result = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), result)
    return result
