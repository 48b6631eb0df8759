"""Takes a metric's nested arguments apart into columns of rows, and puts them together again."""

import dataclasses
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import Caveat
from ray_syncval._metrics.row_store import Column

_ARRAYS = (Tensor, np.ndarray)
_PICK = "Leave it out with a pair, as in (metric, lambda output, target: (output[...], target))."
_UNCLEAR = "In `step`, stack rows into one tensor, and put separate tensors in a tuple or a dict."
# Without other evidence, a list this short is taken for several outputs or targets.
_MOST_PARTS = 3


@dataclasses.dataclass(frozen=True)
class Form:
    """A nested value without its columns."""

    kind: str  # "column", "none", "sequence" or "named".
    parts: tuple["Form", ...] = ()
    keys: tuple[Any, ...] = ()
    # Not compared, since a class that was defined in a function is another one on each rank.
    holder: Any = dataclasses.field(default=None, compare=False)

    def filled(self, columns: Iterator[Column]) -> Any:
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


_COLUMN, _NONE = Form("column"), Form("none")


class Readings(NamedTuple):
    """Whether each list, by its path, holds rows. If not, it holds several columns."""

    known: dict[str, bool]
    # For lists of n tensors of n rows each, which could be either.
    guessed: dict[str, bool]


class Splitter:
    """Splits one metric's batches on one rank."""

    def __init__(self) -> None:
        self.readings = Readings({}, {})

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], count: int
    ) -> tuple[Form, list[Column]]:
        """The form of `(args, kwargs)`, and their columns, which must have `count` rows."""
        columns: list[Column] = []
        numbered = [f"argument {number}" for number in range(len(args))]
        names = ["output", "target"] if len(args) == 2 else numbered
        by_place = [self._form(*pair, count, columns) for pair in zip(args, names, strict=True)]
        by_name = [self._form(value, name, count, columns) for name, value in kwargs.items()]
        parts = (
            Form("sequence", tuple(by_place), holder=tuple),
            Form("named", tuple(by_name), tuple(kwargs), dict),
        )
        return Form("sequence", parts, holder=tuple), columns

    def _form(self, value: Any, path: str, count: int, columns: list[Column]) -> Form:
        if value is None:
            return _NONE
        if (named := _named(value)) is not None:
            parts = [self._form(v, f"{path}[{k!r}]", count, columns) for k, v in named.items()]
            return Form("named", tuple(parts), tuple(named), type(value))
        if isinstance(value, list | tuple):
            if not self._holds_rows(value, path, count):
                parts = [self._form(v, f"{path}[{n}]", count, columns) for n, v in enumerate(value)]
                return Form("sequence", tuple(parts), holder=type(value))
            value = list(value)
        elif isinstance(value, _ARRAYS) and not value.ndim and count == 1:
            value = value[None]  # What `squeeze` leaves of a last batch of one row.
        elif not isinstance(value, _ARRAYS) or not value.ndim:
            raise SetupError(f"{path} is {str(value)[:60]}, which has no rows. {_PICK}")
        if len(value) != count:
            raise SetupError(f"{path} has {len(value)} rows in a batch of {count}. {_PICK}")
        columns.append(value)
        return _COLUMN

    def _holds_rows(self, items: Sequence[Any], path: str, count: int) -> bool:
        known, guessed = self.readings
        if hasattr(items, "_fields"):
            return False
        if not any(map(_is_nested, items)):
            return True
        present = [item for item in items if item is not None]
        if len(items) != count or not all(count in _lengths(item) for item in present):
            known[path] = len(items) == count
            return known[path]
        if path in known:
            return known[path]
        if isinstance(items, tuple) or len({_type_of(item) for item in items}) > 1:
            return False
        return guessed.setdefault(path, count == 1 or count > _MOST_PARTS)


def check_guesses(ranks: Sequence[Readings]) -> None:
    """Refuse if any rank's other batches show that a guess was wrong."""
    for path, guess in (pair for each in ranks for pair in each.guessed.items()):
        if any(each.known.get(path, guess) != guess for each in ranks):
            raise SetupError(
                f"{path} is a list that holds rows in one batch, and whole tensors in another, "
                f"as far as their lengths show. {_UNCLEAR}"
            )


def guess_caveats(ranks: Sequence[Readings]) -> Iterator[Caveat]:
    for path, guess in (pair for each in ranks for pair in each.guessed.items()):
        if not any(path in each.known for each in ranks):
            yield Caveat(
                "unclear-rows",
                f"{path} is a list of n items that are each n long, in batches of n rows. Each "
                f"item was taken for {'one row' if guess else 'the whole batch'}. {_UNCLEAR}",
            )


def count_rows(values: Iterable[Any], indexed: int | None) -> int:
    """How many rows a batch's values hold. `indexed` is how many the loader was asked for."""
    lengths = [found for value in values if value is not None and (found := _lengths(value))]
    if not lengths:
        raise SetupError("It got no tensor, array or list with an entry for each row.")
    shared = [length for length in lengths[0] if all(length in each for each in lengths)]
    return indexed if indexed in shared else (shared or lengths[0])[0]


def _lengths(value: Any) -> list[int]:
    """The numbers of rows that `value` could hold, the likeliest first."""
    if isinstance(value, _ARRAYS):
        return list(value.shape[:1])
    named = _named(value)
    if named is None and not isinstance(value, list | tuple):
        return []
    inner: list[int] | None = None
    for item in value if named is None else named.values():
        if item is not None:
            found = _lengths(item)
            if named is not None and not found:
                continue  # `split` names it.
            shared = found if inner is None else [length for length in inner if length in found]
            inner = shared if shared or named is None else inner
            if not inner:
                break
    if named is not None or hasattr(value, "_fields"):
        return inner or []
    return [*(inner or []), len(value)]


def _named(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_nested(value: Any) -> bool:
    return not isinstance(value, str | int | float) and bool(_lengths(value))


def _type_of(value: Any) -> Any:
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None)
