"""Counts rows, and holds the total against what the user expects."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import caveat
from ray_syncval._sharding.options import DataOptions
from ray_syncval._tensors.values import leaves

WHOLE_LOADER = (
    "Give every rank a loader over the whole dataset, with no sampler or Subset that splits it, "
    "and pass presharded=False."
)
_UNCOUNTED = (
    "The validation rows cannot be counted: the loader does not say how many a batch has, and "
    "the target has no one length."
)


def rows_in(target: Any, batch: Any) -> int | None:
    """A batch's rows by its target's length, or by its own if `step` gave no target."""
    try:
        if target is None:
            return _common(_length(leaf, None) for leaf in leaves(batch) if _is_array(leaf))
        return _length(target, batch)
    except Exception:  # Other people's array types. A count must not break a pass.
        return None


def _length(value: Any, batch: Any) -> int | None:
    if _is_array(value):
        return int(value.size(0) if isinstance(value, Tensor) else len(value))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        found = (_length(column, batch) for column in value.values())
        return _common(length for length in found if length is not None)
    if not isinstance(value, list | tuple):
        return None
    inner = _common(_length(item, None) if _is_array(item) else None for item in value)
    if inner is None or inner == len(value):
        return len(value)
    # Arrays of one length are either rows or columns. The rest of the batch may tell which.
    own = {id(item) for item in value}
    others = (leaf for leaf in leaves(batch) if _is_array(leaf) and id(leaf) not in own)
    hint = _length(next(others, None), None)
    return hint if hint in (inner, len(value)) else None


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    shape = getattr(value, "shape", None) if hasattr(type(value), "__array__") else None
    return shape is not None and len(shape) > 0


def _common(lengths: Iterable[int | None]) -> int | None:
    found = set(lengths)
    return found.pop() if len(found) == 1 else None


def total_of(counts: Iterable[int | None]) -> int | None:
    """The sum, unless a count is unknown."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def unconfirmed(total: int | None, hint: str = "") -> str:
    """The warning for presharded data that nothing vouches for."""
    doubt = (
        "nothing shows that the ranks' shares hold every row once. Libraries drop or repeat rows "
        f"to make shares equal.{hint}"
    )
    if total is None:
        return (
            f"{_UNCOUNTED} With presharded=True, {doubt} Have `step` return a target with one "
            "item for each row, and pass expected_rows."
        )
    return (
        f"The presharded validation data gave {total} rows in all, and {doubt} Pass expected_rows "
        "with the number of rows that the data should have, and any other count is refused. "
        "To SyncValTrainer, that is val_expected_rows."
    )


def check_total(total: int | None, doubt: str | None, options: DataOptions, seat: int) -> None:
    """Refuse another total than the expected one. With none expected, give the `doubt`."""
    expected = options.expected_rows
    if expected is not None and total is not None:
        if total != expected:
            raise _miscount(total, expected, options)
    elif seat == 0 and expected is not None:
        caveat(
            "uncounted-rows",
            f"{_UNCOUNTED} So expected_rows={expected} was not checked. Have `step` return a "
            "target with one item for each row.",
        )
    elif seat == 0 and doubt:
        caveat("unconfirmed-rows", doubt)


def _miscount(total: int, expected: int, options: DataOptions) -> SetupError:
    if total > expected:
        cause = "Look for a sampler that pads, and for ranks or workers that read the same rows."
    elif options.max_batches is not None:
        cause = f"Only the rows of the first {options.max_batches} batches count (max_batches)."
    else:
        cause = "Look for drop_last=True, which some libraries turn on themselves: set it to False."
    return SetupError(
        f"The validation data gave {total} rows, but expected_rows is {expected}. {cause}"
    )


def warn_of_drop_last(dropped: int | None, rows: int | None) -> None:
    lost = f"the last {dropped} of its {rows} rows" if dropped else "the rows of a last short batch"
    caveat(
        "drop-last",
        f"The validation loader has drop_last=True, so {lost} are not scored. Set drop_last=False.",
    )


def drop_last_error() -> SetupError:
    return SetupError(
        "With presharded data, drop_last=True would drop other rows at each world size. "
        "Set drop_last=False for the validation data."
    )


def warn_of_repeats() -> None:
    # No count, which would differ from pass to pass and so be logged again.
    caveat(
        "repeated-rows",
        "The validation sampler repeats rows, as one with replacement does, and each counts as "
        "often as it is drawn. To score every row once, remove the sampler.",
    )
