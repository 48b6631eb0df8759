"""Merges reports in stages, to the same bits and notices as `Merge` gives in one. Pure."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Real
from operator import mul
from typing import Any, NamedTuple

from ray_syncval._base.exact import compress, exact_sum
from ray_syncval._reduction.rules import (
    Merge,
    Rule,
    Scopes,
    WeightedBy,
    all_equal,
    apply_rule,
    columns_of,
    weighed,
)

_PLAIN = {int, float, bool}
# Up to here, an int is the same number as a float.
_EXACT_INTS = 2**53


class NoTally(Exception):
    """These reports need `Merge`, which sees each rank's value."""


class _Tally(NamedTuple):
    """What a rule needs to know of one key's values on some consecutive ranks."""

    first: Any  # Or the least or the greatest, under those rules.
    values: int = 1  # How many there were.
    alike: bool = True
    terms: list[float] | None = None  # Of their sum, if they are numbers.
    weights: Sequence[float] = ()  # Terms of the weights' sum.
    on_first_rank: bool = False  # Whether the first of the ranks had a value.
    nonzero_rest: bool = False  # Whether any value but the first was not 0.


def tally(reports: Sequence[dict[Any, Any]], rules: Mapping[str, Rule]) -> dict[Any, Any]:
    """One report with a tally for each value. Any of `reports` may be such a report already."""

    def of_dicts(scopes: Scopes, prefix: str, inherited: Rule | None) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, column in zip(*columns_of(scopes[0]), strict=True):
            path = f"{prefix}{key}"
            rule = rules.get(path, inherited)
            kinds = set(map(type, column)) - {type(None)}
            if not kinds:
                found[key] = None
            elif kinds == {dict}:
                found[key] = of_dicts(([each or {} for each in column], *scopes), f"{path}/", rule)
            elif dict in kinds:
                raise NoTally(f"{path!r} is a dict on some ranks only.")
            elif _Tally not in kinds:
                found[key] = _of_values(column, kinds, path, rule, scopes)
            else:
                found[key] = _of_tallies(column, path, rule)
        return found

    return of_dicts((reports,), "", None)


def _of_values(
    column: Sequence[Any], kinds: set[type], path: str, rule: Rule | None, scopes: Scopes
) -> _Tally:
    values = [value for value in column if value is not None]
    if rule == "rank0":
        return _Tally(values[0])
    if rule in ("min", "max"):
        return _Tally(apply_rule(values, str(rule), None, path))
    if any(rule is not None or issubclass(kind, Real) for kind in kinds - _PLAIN):
        raise NoTally(f"{path!r} needs arithmetic on other things than plain numbers.")
    if rule is None and not kinds <= {int, float}:
        return _Tally(values[0], len(values), all_equal(values))
    terms, weights = values, list[float]()
    if isinstance(rule, WeightedBy):
        values, weights = weighed(column, path, rule, scopes)
        terms = list(map(mul, values, weights))
    if not values:
        return _Tally(None, 0)
    return _Tally(
        values[0],
        len(values),
        all_equal(values),
        _few(terms),
        _few(weights),
        column[0] is not None,
        any(values[1:]),
    )


def _of_tallies(column: Sequence[_Tally | None], path: str, rule: Rule | None) -> _Tally:
    tallies = [each for each in column if each is not None and each.values]
    if not tallies:
        return _Tally(None, 0)
    firsts, counts, alike, terms, weights, _, nonzero = zip(*tallies, strict=True)
    if rule in ("rank0", "min", "max"):
        return _of_values(firsts, set(), path, rule, ())
    same = all(alike) and all_equal(list(firsts))
    if None in terms:
        return _Tally(firsts[0], sum(counts), same)
    return _Tally(
        firsts[0],
        sum(counts),
        same,
        _few(list(chain.from_iterable(terms))),
        _few(list(chain.from_iterable(weights))),
        column[0] is not None and column[0].on_first_rank,
        any(nonzero) or any(firsts[1:]),
    )


def _few(terms: list[float]) -> list[float]:
    """Large ints stay apart, as each is rounded if it later meets a float."""
    short = compress(terms)
    if short and type(short[0]) is int and sum(map(abs, terms)) > _EXACT_INTS:
        return terms
    return short


class TallyMerge(Merge):
    """Takes one report, which `tally` has made of all ranks'."""

    def _column(self, column: Sequence[Any], path: str, rule: Rule | None, scopes: Scopes) -> Any:
        found = column[0]
        if type(found) is not _Tally:
            return super()._column(column, path, rule, scopes)
        if not found.values:
            self.weightless.append(path)
            return math.nan
        if found.terms is None:
            if not found.alike:
                self.picked.append(path)
            return found.first
        if rule == "sum":
            return exact_sum(found.terms)
        if found.alike:
            return found.first if rule is None else float(found.first)
        if rule is None:
            self.averaged.append(path)
            if found.on_first_rank and not found.nonzero_rest:
                self.filler.append(path)
        return exact_sum(found.terms) / (exact_sum(found.weights) or found.values)
