"""Reduces the scores that a loop has worked out by itself, from its rank's validation rows.

A mean is weighted by each rank's rows. A score from scikit-learn may be no mean, so it is worked
out again from the arrays of all ranks, and so is a mean of batch means from the batches' numbers.
"""

import inspect
import math
import re
import sys
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial, reduce, wraps
from importlib import import_module
from itertools import product
from operator import getitem, mul
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from ray_syncval._base.errors import LimitError
from ray_syncval._base.exact import exact_sum
from ray_syncval._base.libraries import replaced, while_imported
from ray_syncval._base.warn import warn
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._distributed.reduce import reduce_over
from ray_syncval._distributed.rules import Rules, flatten_rules
from ray_syncval._tensors.batches import plain

T = TypeVar("T")
Path = tuple[Any, ...]  # The keys that lead to a number in nested dicts.
# A loop may read and score many times between two reports. Only the last ones are remembered.
_MOST_KEPT = 64
_MOST_CLASSES = 1024
# What loops make of a score before they report it. Of several that fit, the first is taken.
_FORMS: list[Callable[[float], float]] = [
    lambda score: score,
    lambda score: 100 * score,
    lambda score: math.sqrt(abs(score)),
    lambda score: -score,
    lambda score: 1 - score,
    lambda score: round(100 * float(score), 2),
    *(partial(lambda digits, score: round(float(score), digits), each) for each in (6, 5, 4, 3)),
]
# The curves whose area a loop takes with `auc`, and where x and y are in their results.
_CURVES = {"roc_curve": (0, 1), "precision_recall_curve": (1, 0)}


class BatchNumbers:
    """The numbers that a loop takes out of tensors in one read, by the line of its code."""

    def __init__(self) -> None:
        self.sizes: Sequence[int] = ()  # Of the read's batches.
        # Bounded, as a loader's forked workers go on taking numbers for as long as they live.
        self._taken: dict[object, deque[float]] = defaultdict(lambda: deque(maxlen=2**18))

    def watching(self) -> AbstractContextManager[None]:
        def noting(method: Any) -> Any:
            @wraps(method)
            def take(tensor: Tensor) -> Any:
                number = method(tensor)
                if not is_compiling() and isinstance(number, int | float):
                    self._taken[(caller := sys._getframe(1)).f_code, caller.f_lineno].append(number)
                return number

            return take

        return replaced(Tensor, item=noting(Tensor.item), __float__=noting(Tensor.__float__))

    def over_rows(self, value: float) -> tuple[float, int] | None:
        """If `value` is the mean of a number from each batch, its mean over rows, and the rows."""
        rows = sum(self.sizes)
        for scale, each in product((1, 100), self._series):
            if math.isclose(scale * sum(each), value * len(each)):
                return scale * sum(map(mul, each, self.sizes)) / rows, rows
        return None

    @cached_property
    def _series(self) -> list[list[float]]:
        """Those with one number for each batch. A line may take several in turn."""
        batches, found = len(self.sizes), []
        while self._taken and batches > 1:
            line = [*self._taken.popitem()[1]]
            step, spare = divmod(len(line), batches)
            if step <= _MOST_KEPT and not spare:
                found += [line[start::step] for start in range(step)]
        return found


class _Rows(NamedTuple):
    """A rank's part of a validation read."""

    own: int  # Those that no other rank has.
    read: int  # With the repeats that had to stay at its end.


class _Call(NamedTuple):
    """A call of one of scikit-learn's scores on this rank."""

    function: str
    arrays: dict[str, NDArray[Any]]  # Copies of the arguments that have an entry for each row.
    options: dict[str, Any]
    results: dict[Path, float]


class _Recipe(NamedTuple):
    """How a value came from a call. It is the same on all ranks that ran the same code."""

    function: str
    options: str
    result: Path
    form: int


class _Proof(NamedTuple):
    call: int
    length: int  # Of its arrays.
    is_result: bool  # The value is the very object that the call returned, and not only equal.


class _Part(NamedTuple):
    """The start of a call's arrays, which has a rank's own rows."""

    rank: int
    call: int
    length: int


class _Values(NamedTuple):
    """What a rank that has validated adds to the exchange."""

    rows: list[_Rows]  # Of each read, and then of all together, as one score may span them.
    numbers: dict[Path, float]
    proofs: dict[Path, dict[_Recipe, _Proof]]
    means: dict[Path, tuple[float, int]]  # For a mean of batch means, `BatchNumbers.over_rows`.


class OwnScores:
    """One run's, on each rank. `settle` is `OwnReads.settle`."""

    def __init__(
        self, layout: RunLayout | None = None, settle: Callable[[], Iterable[BatchNumbers]] = tuple
    ) -> None:
        self._settle = settle
        self._layout = layout
        self._rows: deque[_Rows] = deque(maxlen=_MOST_KEPT)
        self._calls: deque[_Call] = deque(maxlen=_MOST_KEPT)
        # Once the reads have had their report, only the values in it can still be from them.
        self._reported: set[str] | None = None
        self._scoring = threading.local()

    def note_read(self, rows: int, padding: int = 0) -> None:
        """The loop has read this many rows to validate, of which the last `padding` are repeats."""
        if self._reported is not None:
            self._reported = None
            self._rows.clear()
            self._calls.clear()
        self._rows.append(_Rows(rows - padding, rows))

    def _reads(self) -> list[_Rows]:
        total = sum(each.own for each in self._rows)
        return [*self._rows, _Rows(total, total)]

    def reduce(
        self,
        exchange: Exchange,
        values: Mapping[str, Any],
        rules: Rules | None,
        extra: Callable[[], T],
        *,
        data_parallel: Any = None,
        is_report: bool = False,
    ) -> tuple[dict[str, Any], list[T], set[str]]:
        """As `reduce_over`, but for the values without a rule that follow a validation read."""

        def with_values() -> tuple[_Values | None, T]:
            return self._values(values, rules, is_report) if self._rows else None, extra()

        self._settle()
        reduced, sent, used = reduce_over(
            exchange,
            values,
            rules,
            with_values,
            data_parallel=data_parallel,
            run_layout=self._layout,
        )
        ranks = [own for own, _ in sent if own]
        # The rows of a rank that validates alone say nothing about the others' values.
        if len(ranks) == len(sent) and len({len(own.rows) for own in ranks}) == 1:
            reads = [*zip(*(own.rows for own in ranks), strict=True)]
            found = _weighted(ranks, reads) | self._pooled(exchange, ranks, reads)
            for (*outer, key), value in found.items():
                holder = reduce(getitem, outer, reduced)
                holder[key] = value
        return reduced, [each for _, each in sent], used

    def _values(self, values: Mapping[str, Any], rules: Rules | None, is_report: bool) -> _Values:
        numbers = dict(_unruled_numbers(values, flatten_rules(rules)))
        proofs = _proofs(numbers, self._calls)
        if self._reported is not None:
            numbers = {
                at: n for at, n in numbers.items() if repr(n) in self._reported or at in proofs
            }
        elif is_report:
            self._reported = set(map(repr, numbers.values()))
        means = {
            at: mean
            for read in self._settle()  # The latest that fits is kept.
            for at, number in numbers.items()
            if (mean := read.over_rows(number))
        }
        return _Values(self._reads(), numbers, proofs, means)

    def _pooled(
        self, exchange: Exchange, ranks: Sequence[_Values], reads: Sequence[Sequence[_Rows]]
    ) -> dict[Path, float]:
        """The score of all ranks' arrays, for each value that is proved to be that of its own."""
        paths = dict.fromkeys(at for own in ranks for at in own.proofs)
        proved = {at: recipes for at in paths if (recipes := _proved(at, ranks, reads))}
        if not proved:
            return {}
        needed = (part for each in proved.values() for parts in each.values() for part in parts)
        calls = {str(p.call): self._calls[p.call] for p in needed if p.rank == exchange.rank}

        def score(sent: list[dict[str, _Call]]) -> dict[Path, float]:
            @cache
            def results(parts: tuple[_Part, ...]) -> dict[Path, float]:
                own = [(sent[part.rank][str(part.call)], part.length) for part in parts]
                first = own[0][0]
                arrays = {
                    name: np.concatenate([call.arrays[name][:length] for call, length in own])
                    for name in first.arrays
                }
                function = getattr(import_module("sklearn.metrics"), first.function)
                return _results(first.function, function(**arrays, **first.options))

            found = {}
            with warnings.catch_warnings(), self._unwatched():
                warnings.simplefilter("ignore")  # The loop's own calls have given them.
                for at, recipes in proved.items():
                    with suppress(Exception):  # The ranks' arrays may not fit together.
                        scores = [_FORMS[r.form](results(p)[r.result]) for r, p in recipes.items()]
                        # A value may equal several scores, as accuracy does a micro average.
                        if np.allclose(scores, scores[0], 1e-12, 0, equal_nan=True):
                            found[at] = scores[0]
            return found

        try:
            return exchange.at_root(calls, score)
        except LimitError:  # All ranks raise it together.
            warn(
                "The arrays that the ranks gave to scikit-learn are over `max_exchange_bytes`, so "
                "a mean of the ranks' scores was reported. Raise that limit.",
                name="inexact-validation",
            )
            return {}

    def watching(self) -> AbstractContextManager[None]:
        """A block in which the loop's calls of scikit-learn are noted. It imports nothing."""
        return while_imported("sklearn.metrics", self._watch_scores)

    def _watch_scores(self) -> ExitStack:
        """The loop may hold a score since before the run, so its name cannot be replaced.

        Each is wrapped by a check of its arguments, though, and what that calls can be.
        """
        undo = ExitStack()
        for name, outer in vars(import_module("sklearn.metrics")).items():
            inner = getattr(outer, "__wrapped__", None)
            for cell in getattr(outer, "__closure__", None) or () if inner else ():
                if cell.cell_contents is inner and (by_row := _row_arguments(inner)):
                    cell.cell_contents = self._noting(name, inner, by_row)
                    undo.callback(setattr, cell, "cell_contents", inner)
        return undo

    def _noting(self, name: str, function: Any, by_row: list[str]) -> Callable[..., Any]:
        bind = inspect.signature(function).bind

        @wraps(function)
        def score(*args: Any, **kwargs: Any) -> Any:
            self._settle()
            if not self._rows or getattr(self._scoring, "is_inside", False):
                return function(*args, **kwargs)
            with self._unwatched():  # One score calls another.
                result = function(*args, **kwargs)
            with suppress(Exception):  # What is no array, such as a sparse matrix, proves nothing.
                self._note_call(name, bind(*args, **kwargs).arguments, by_row, result)
            return result

        return score

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._scoring.is_inside = True
        try:
            yield
        finally:
            self._scoring.is_inside = False

    def _note_call(self, name: str, given: dict[str, Any], by_row: list[str], result: Any) -> None:
        length = len(given[by_row[0]])
        covers = any(rows.own and not length % rows.read for rows in self._reads())
        if covers and (results := _results(name, result)):
            names = [each for each in by_row if given.get(each) is not None]
            arrays = {each: self._copy_of(np.asarray(given.pop(each))) for each in names}
            self._calls.append(_Call(name, arrays, given, results))

    def _copy_of(self, array: NDArray[Any]) -> NDArray[Any]:
        """The loop may reuse its own. Scores of the same predictions share one copy."""
        held = {id(each): each for call in self._calls for each in call.arrays.values()}
        same = (h for h in held.values() if h.dtype == array.dtype and np.array_equal(h, array))
        copy = next(same, None)
        return array.copy() if copy is None else copy


def _row_arguments(function: Any) -> list[str]:
    """Those that have an entry for each row. None for a function that scores no predictions."""
    names = list(inspect.signature(function).parameters)[:2]
    return [*names, "sample_weight"] if names[:1] in (["y_true"], ["y1"], ["labels_true"]) else []


def _unruled_numbers(
    values: Mapping[Any, Any], rules: Mapping[str, Any], outer: Path = ()
) -> Iterator[tuple[Path, float]]:
    for key, value in values.items():
        at = (*outer, plain(key))
        if "/".join(map(str, at)) in rules:
            continue
        if isinstance(value, Mapping):
            yield from _unruled_numbers(value, rules, at)
            continue
        if isinstance(value, Tensor | np.ndarray | np.generic) and not isinstance(value, float):
            value = value.item() if math.prod(value.shape) == 1 else None
        if isinstance(value, int | float):
            yield at, value


def _results(function: str, result: Any) -> dict[Path, float]:
    """The numbers that a loop may take from a call."""
    if function in _CURVES:
        result = import_module("sklearn.metrics").auc(*(result[at] for at in _CURVES[function]))
    return dict(_floats(result))


def _floats(result: Any, at: Path = ()) -> Iterator[tuple[Path, float]]:
    """The numbers in a score's result, each with its place."""
    if isinstance(result, float | np.floating):
        yield at, result if isinstance(result, float) else float(result)
    elif isinstance(result, Mapping):
        for key, each in result.items():
            yield from _floats(each, (*at, key))
    elif isinstance(result, tuple | np.ndarray) and len(result) <= _MOST_CLASSES:
        # A rank that lacks a class has the others' scores in other places, and a shorter array.
        for index, each in enumerate(result if getattr(result, "ndim", 1) == 1 else ()):
            yield from _floats(each, (*at, index, len(result)))
        if isinstance(result, np.ndarray) and result.ndim == 1 and result.dtype.kind == "f":
            yield (*at, "mean"), result.mean()


def _proofs(
    numbers: Mapping[Path, float], calls: Sequence[_Call]
) -> dict[Path, dict[_Recipe, _Proof]]:
    """For each number, the calls of which it is the result."""
    by_value: dict[str, list[tuple[_Recipe, int, object]]] = defaultdict(list)
    for number, call in enumerate(calls):
        options = repr((sorted(call.arrays), sorted(plain(call.options).items())))
        for place, result in call.results.items():
            for form, apply in enumerate(_FORMS):
                recipe = _Recipe(call.function, options, place, form)
                by_value[apply(result).hex()].append((recipe, number, None if form else result))
    proofs = {}
    for at, value in numbers.items():
        equal = by_value.get(value.hex(), []) if isinstance(value, float) else []
        # Two calls with one recipe and one result prove nothing, unless their arrays are equal.
        found: dict[_Recipe, dict[tuple[int, ...], _Proof]] = defaultdict(dict)
        for recipe, number, returned in [each for each in equal if each[2] is value] or equal:
            arrays = [*calls[number].arrays.values()]
            found[recipe][tuple(map(id, arrays))] = _Proof(
                number, len(arrays[0]), returned is value
            )
        if sure := {recipe: each.popitem()[1] for recipe, each in found.items() if len(each) == 1}:
            proofs[at] = sure
    return proofs


def _proved(
    at: Path, ranks: Sequence[_Values], reads: Sequence[Sequence[_Rows]]
) -> dict[_Recipe, tuple[_Part, ...]]:
    """The recipes by which every rank got that value from all of its rows in one read."""
    found = {}
    for read in reads:
        own = {rank: ranks[rank].proofs.get(at, {}) for rank, rows in enumerate(read) if rows.own}
        differs = len({ranks[rank].numbers.get(at) for rank in own}) > 1
        for recipe in next(iter(own.values()), {}):
            proofs = {rank: each[recipe] for rank, each in own.items() if recipe in each}
            per_row, *others = {each.length / read[rank].read for rank, each in proofs.items()}
            # Where the ranks agree, a constant may equal a score by chance, or the loop may have
            # gathered its arrays. Otherwise a row may have several entries, as with pixels.
            is_sure = differs or (per_row == 1 and all(p.is_result for p in proofs.values()))
            if is_sure and len(proofs) == len(own) and per_row.is_integer() and not others:
                found[recipe] = tuple(
                    _Part(rank, each.call, int(per_row) * read[rank].own)
                    for rank, each in proofs.items()
                )
    first = min((recipe.form for recipe in found), default=0)
    return {recipe: parts for recipe, parts in found.items() if recipe.form == first}


def _weighted(ranks: Sequence[_Values], reads: Sequence[Sequence[_Rows]]) -> dict[Path, float]:
    """The mean over rows, for each value that differs between ranks and is not training's."""
    paths = [at for at in ranks[0].numbers if all(at in own.numbers for own in ranks)]
    of_training, found = _of_training(paths), {}
    for at in paths:
        values = [own.numbers[at] for own in ranks]
        is_own = len(set(values)) > 1 or (len(ranks) == 1 and at in ranks[0].means)
        if is_own and any(isinstance(value, float) for value in values):
            read = next((each for each in reads if _is_share(values, each)), None)
            if read is None and at not in of_training:
                read = reads[-1]
            kept = [(v, rows.own) for v, rows in zip(values, read or (), strict=False) if rows.own]
            if all(at in own.means for own in ranks):
                kept = [own.means[at] for own in ranks]
            if kept:
                scores, weights = zip(*kept, strict=True)
                found[at] = exact_sum(list(map(mul, scores, weights))) / sum(weights)
    return found


def _is_share(values: Sequence[float], read: Sequence[_Rows]) -> bool:
    """Whether each value is a count over that rank's rows, as an accuracy is."""
    pairs = zip(values, read, strict=True)
    shares, rows = np.array([(v, each.read) for v, each in pairs if each.own]).reshape(-1, 2).T
    if not np.isfinite(shares).all() or (shares == shares.round()).all():
        return False
    return bool(np.allclose(shares * rows, (shares * rows).round(), 1e-6, 0))


_VALIDATION = {"dev", "eval", "evaluation", "test", "va", "val", "valid", "validation"}
_TRAINING = {"tr", "train", "training", "trn"}


def _of_training(paths: Sequence[Path]) -> set[Path]:
    """Those named like "train_loss", or like "loss" beside "val_loss".

    A loss cannot show where it came from. The ranks' rows differ so little that a wrong guess
    moves it far less than padding would.
    """
    words = {at: {*map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", str(at)))} for at in paths}
    named = [each | {"loss"} for each in words.values() if each & _VALIDATION]
    training = _TRAINING.union(*named)
    return {at for at in paths if words[at] & training and not words[at] & _VALIDATION}
