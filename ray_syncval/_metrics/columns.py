"""Takes a batch's nested values apart into columns of rows, and puts columns together again."""

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import Squares
from ray_syncval._tensors.batches import (
    children,
    count_rows,
    is_listed,
    leaves,
    map_leaves,
    possible_rows,
    rough_bytes,
)

# A tensor, an array or a list, with one entry for each row.
Column = Any

_PICK = "Leave it out with a pair, as in (metric, lambda output, target: (output[...], target))."
_UNCLEAR = "In `step`, stack rows into one tensor, and put separate tensors in a tuple or a dict."
# Without other evidence, a list this short is taken for several outputs or targets.
_MOST_PARTS = 3
# How many batches, and how many bytes of them, may wait for one that shows how to read them.
_MOST_WAITING, _MOST_WAITING_BYTES = 16, 2**26


@dataclasses.dataclass(frozen=True)
class Form:
    """A nested value without its columns."""

    kind: str  # "column", "none", "rowless", "sequence" or "named".
    parts: tuple["Form", ...] = ()
    keys: tuple[Any, ...] = ()
    # Not compared, since a class that was defined in a function is another one on each rank.
    holder: Any = dataclasses.field(default=None, compare=False)

    @classmethod
    def like(cls, value: Any, parts: Mapping[Any, "Form"]) -> "Form":
        kind = "sequence" if isinstance(value, list | tuple) else "named"
        return cls(kind, tuple(parts.values()), tuple(parts), type(value))

    def filled(self, columns: Iterator[Any]) -> Any:
        if self.kind in ("column", "none"):
            return next(columns) if self.kind == "column" else None
        parts, holder = [part.filled(columns) for part in self.parts], self.holder
        if self.kind == "sequence":
            return holder(*parts) if hasattr(holder, "_fields") else holder(parts)
        named = dict(zip(self.keys, parts, strict=True))
        if not dataclasses.is_dataclass(holder):
            return self.holder(named) if issubclass(holder, OrderedDict | UserDict) else named
        if issubclass(self.holder, Mapping):  # Such as the outputs of Transformers' models.
            return self.holder(**named)
        value = object.__new__(self.holder)
        for name, part in named.items():
            object.__setattr__(value, name, part)
        return value


COLUMN, _NONE = Form("column"), Form("none")
ROWLESS = Form("rowless")  # An array or a list of another length, unless that is refused.
_TWO_COLUMNS = Form.like((), {0: Form.like((), {0: COLUMN, 1: COLUMN}), 1: Form.like({}, {})})


def copied(value: Any) -> Any:
    """A view would keep a whole output alive, and a model may reuse its buffers."""
    if isinstance(value, Tensor):
        return (value if type(value) is Tensor else value.as_subclass(Tensor)).detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if children(value) is None else map_leaves(value, copied)


def taken(column: Column, rows: Any) -> Column:
    if isinstance(column, list):
        return [column[row] for row in rows]
    if isinstance(column, Tensor):
        return column[torch.as_tensor(rows, device=column.device)]
    return column[rows]


def stacked(rows: Sequence[Any]) -> tuple[Form, list[Column]]:
    """Rows as columns. Like tensors, also in tuples or dicts, become one tensor."""
    first = rows[0] if rows else None
    if (outline := _outline(first)) is None or any(_outline(row) != outline for row in rows):
        return COLUMN, [list(rows)]
    if isinstance(first, Tensor):
        return COLUMN, [torch.stack(list(rows))]
    parts = {key: stacked([row[key] for row in rows]) for key in outline[1]}
    form = Form.like(first, {key: form for key, (form, _) in parts.items()})
    return form, [column for _, columns in parts.values() for column in columns]


def _outline(row: Any) -> Any:
    if type(row) is Tensor:
        return (row.shape, row.dtype, row.device) if row.layout == torch.strided else None
    if type(row) in (tuple, dict) and row:
        return type(row), tuple(row) if isinstance(row, dict) else range(len(row))
    return None


class Split(NamedTuple):
    tag: Any  # What the caller gave with the batch.
    rows: int
    form: Form  # Of `(args, kwargs)`.
    columns: list[Column]


class Readings(NamedTuple):
    """Whether each part of the batches, by its path, holds rows."""

    known: dict[str, bool]
    guessed: dict[str, bool]
    doubtful: set[str]  # Guesses with nothing in their favour.


class _Unclear(Exception):
    """A batch can be read in two ways."""


class Splitter:
    """Splits the batches of one metric on one rank.

    A list of n tensors of n rows each may hold rows or columns. Unless its collate shows which,
    such a batch waits for another that does, and is guessed at only if none comes.
    """

    def __init__(self, *, strict: bool = True, counted: bool = False) -> None:
        self._strict = strict  # Whether parts without rows are refused.
        self._counted = counted  # Whether `asked` is known to be the number of rows.
        self.readings = Readings({}, {}, set())
        self._waiting: list[tuple[Any, Any, int | None]] = []
        self._guessing = self._count_is_guessed = False
        self._squares: Squares | None = None

    def split(self, tag: Any, call: Any, asked: int | None, squares: Squares | None) -> list[Split]:
        """The batches that can now be split. `call` is `(args, kwargs)`, of about `asked` rows."""
        self._squares = squares
        try:
            return [self._split(tag, call, asked)]
        except _Unclear:
            self._waiting.append((tag, copied(call), asked))
        size = rough_bytes([call for _, call, _ in self._waiting])
        is_full = len(self._waiting) > _MOST_WAITING or size > _MOST_WAITING_BYTES
        return self.rest() if is_full else []

    def rest(self) -> list[Split]:
        """The batches that still wait, read as the others were, or else by a guess."""
        waiting, self._waiting, self._guessing = self._waiting, [], True
        ready = [self._split(*each) for each in waiting]
        self._guessing = False
        return ready

    def _split(self, tag: Any, call: Any, asked: int | None) -> Split:
        args, kwargs = call
        if asked != 1 and not kwargs and tuple(map(type, args)) == (Tensor, Tensor):
            shape = args[0].shape[:1]  # The usual batch, without a walk.
            if shape == args[1].shape[:1] > (1,) and (not self._counted or shape == (asked,)):
                self.readings.known.setdefault("output", True)
                self.readings.known.setdefault("target", True)
                return Split(tag, shape[0], _TWO_COLUMNS, list(args))
        numbered = [f"argument {number}" for number in range(len(args))]
        names = ["output", "target"] if len(args) == 2 else numbered
        named = dict(zip(names, args, strict=True)) | kwargs
        count = asked if self._counted and asked is not None else self._count(named, asked)
        columns: list[Column] = []
        forms = [self._form(value, name, count, columns) for name, value in named.items()]
        by_place = Form.like(args, dict(enumerate(forms[: len(args)])))
        by_name = Form.like(kwargs, dict(zip(kwargs, forms[len(args) :], strict=True)))
        return Split(tag, count, Form.like(call, {0: by_place, 1: by_name}), columns)

    def _count(self, named: dict[str, Any], asked: int | None) -> int:
        self._count_is_guessed = False
        values = list(reversed(named.values()))  # A target shows its rows most plainly.
        count = count_rows(*values, asked=asked)
        # `squeeze` takes the first dimension from a batch of one row. Flattened tokens look alike.
        if asked == 1 and (not self._strict or any(1 in possible_rows(each) for each in values)):
            return 1
        may_be_one = asked == 1 or (count is None and asked is None)
        if may_be_one and any(getattr(leaf, "ndim", None) == 0 for leaf in leaves(values)):
            return 1
        if count is None and not self._strict:  # Both may hold parts of other lengths.
            count = next((asked for leaf in leaves(values) if asked in possible_rows(leaf)), None)
        if count is None:
            raise SetupError("It got no tensor, array or list with an entry for each row.")
        for name, value in named.items() if count != asked else ():
            if is_listed(value) and count_rows(*values, asked=len(value)) == len(value) != count:
                if (is_rows := self._reading(name)) is None and not self._guessing:
                    raise _Unclear
                self._count_is_guessed = is_rows is None
                return len(value) if is_rows else count
        return count

    def _form(self, value: Any, path: str, count: int, columns: list[Column]) -> Form:
        if value is None:
            return _NONE
        items = children(value)
        if items is not None and not (is_listed(value) and self._holds_rows(value, path, count)):
            parts = {key: self._form(v, f"{path}[{key!r}]", count, columns) for key, v in items}
            return Form.like(value, parts)
        if items is not None:
            value = list(value)
        elif not isinstance(value, Tensor | np.ndarray):
            return self._without_rows(f"{path} is {str(value)[:60]}, which has no rows.")
        elif count != 1:
            self.readings.known.setdefault(path, value.shape[:1] == (count,))
        elif value.shape[:1] != (1,) and (self._strict or self._settled(path, True)):
            value = value[None]  # It was squeezed.
        if not getattr(value, "ndim", 1):
            return self._without_rows(f"{path} is {str(value)[:60]}, which has no rows.")
        if len(value) != count:
            self._without_rows(f"{path} has {len(value)} rows in a batch of {count}.")
            return ROWLESS
        columns.append(value)
        return COLUMN

    def _without_rows(self, complaint: str) -> Form:
        if self._strict:
            raise SetupError(f"{complaint} {_PICK}")
        return _NONE

    def _holds_rows(self, items: Sequence[Any], path: str, count: int) -> bool:
        possible = [possible_rows(item) for item in items if item is not None]
        if not any(possible):
            return True
        if len(items) != count or not all(count in each for each in possible):
            found = self.readings.guessed if self._count_is_guessed else self.readings.known
            return found.setdefault(path, len(items) == count)
        squares = list(self._squares(count)) if self._squares and count > 1 else []
        for own, is_rows in squares:
            if own[0] is items[0] and is_rows is not None:
                self.readings.doubtful.discard(path)
                return self.readings.guessed.setdefault(path, is_rows)
        kinds = {(type(i), getattr(i, "dtype", None), getattr(i, "ndim", None)) for i in items}
        if len(kinds) > 1 and len(possible) == count and self._reading(path) is None:
            return False
        # A tuple is taken for columns, but may have been made from one of the batch's rows.
        may_be_rows = isinstance(items, list) or any(each is not False for _, each in squares)
        if may_be_rows and self._reading(path) is None:
            self.readings.doubtful.add(path)
        is_long = isinstance(items, list) and count > _MOST_PARTS
        return self._settled(path, count == 1 or is_long or isinstance(items[0], Mapping))

    def _reading(self, path: str) -> bool | None:
        return self.readings.known.get(path, self.readings.guessed.get(path))

    def _settled(self, path: str, guess: bool) -> bool:
        if (reading := self._reading(path)) is not None:
            return reading
        if not self._guessing:
            raise _Unclear
        self.readings.guessed[path] = guess
        return guess


def check_guesses(ranks: Sequence[Readings]) -> None:
    """Refuse if any rank's other batches show that a guess was wrong."""
    for path, guess in (pair for each in ranks for pair in each.guessed.items()):
        if any(each.known.get(path, guess) != guess for each in ranks):
            raise SetupError(
                f"{path} is a list that holds rows in one batch, and whole tensors in another, "
                f"as far as their lengths show. {_UNCLEAR}"
            )


def guess_caveats(ranks: Sequence[Readings]) -> Iterator[Caveat]:
    for own in ranks:
        for path, guess in own.guessed.items():
            if path in own.doubtful and not any(path in each.known for each in ranks):
                yield Caveat(
                    "unclear-rows",
                    f"{path} is a list of n items that are each n long, in batches of n rows. Each "
                    f"item was taken for {'one row' if guess else 'the whole batch'}. {_UNCLEAR}",
                )
