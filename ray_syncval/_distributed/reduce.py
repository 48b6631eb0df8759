"""Reduces a dict of values over all ranks."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from numbers import Real
from operator import mul
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError, by_rank, odd_ranks
from ray_syncval._base.exact import compress, exact_sum
from ray_syncval._base.warn import caveat, logger, process_warnings
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import ParallelGroups, Ranks, RunLayout, given_ranks, layout_of
from ray_syncval._distributed.rules import (
    Merge,
    Rule,
    Rules,
    Scopes,
    WeightedBy,
    all_equal,
    apply_rule,
    columns_of,
    flatten_rules,
    weighed,
)
from ray_syncval._tensors.batches import plain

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


T = TypeVar("T")


def reduce_over(
    exchange: Exchange,
    values: Mapping[str, Any],
    rules: Rules | None,
    extra: Callable[[], T],
    *,
    data_parallel: Any = None,
    run_layout: RunLayout | None = None,
) -> tuple[dict[str, Any], list[T], set[str]]:
    """The reduced values, every rank's `extra()` from the same exchange, and the rules used."""
    exchange.require_group()
    own: dict[str, Rule] = {}
    layout = run_layout.last if run_layout else None
    group = None

    def message() -> tuple[dict[str, Any], bytes, Ranks | None, T]:
        nonlocal group
        report = _as_report(values)
        own.update(flatten_rules(rules))
        group = given_ranks(data_parallel, run_layout)
        return report, _packed(own), group, extra()

    def combine(reports: list[dict[str, Any]]) -> dict[str, Any]:
        if len(group) < exchange.size if group else layout and layout.shared:
            raise NoTally("Ranks that share a batch must be compared one by one.")
        return tally(reports, own)

    sent = exchange.all_gather(message, lambda sent: sent[0], combine=combine)
    reports, packed, groups, extras = zip(*sent, strict=True)
    if packed.count(packed[0]) != len(packed):
        _require_same_rules(packed)
    if any(groups):
        layout = layout_of([ParallelGroups(given=group) for group in groups], exchange.rank)
        if run_layout and data_parallel is None:
            run_layout.declared = layout
    tallied = reports[-1] is None
    merge = TallyMerge(own) if tallied else Merge(own)
    if layout and layout.shared:
        reduced = merge(merge.without_copies(reports, layout.members))
    else:
        reduced = merge(reports[:1] if tallied else reports)
    if run_layout and not layout:
        run_layout.summed_blindly |= any(own[path] == "sum" for path in merge.used_rules)
    if exchange.rank == 0:
        _tell(merge)
    return reduced, list(extras), merge.used_rules


def _packed(rules: dict[str, Rule]) -> bytes:
    """The rules in a form that other ranks can compare without decoding it."""
    if not rules:
        return b""
    return pickle.dumps(
        {path: (r.key,) if isinstance(r, WeightedBy) else r for path, r in rules.items()}
    )


def _require_same_rules(packed: Sequence[bytes]) -> None:
    """Equal rules are packed differently if, for one, they were given in another order."""
    found = []
    for data in packed:
        rules = sorted(pickle.loads(data).items()) if data else []
        found.append({path: WeightedBy(*r) if isinstance(r, tuple) else r for path, r in rules})
    if found.count(found[0]) != len(found):
        different = by_rank([str(rules) for rules in found])
        raise SetupError(
            f"The ranks gave different `reduce` rules ({different}).", ranks=odd_ranks(found)
        )


def _as_report(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise SetupError(f"Metrics must be a dict, not a {type(values).__name__}.")
    return {
        key if type(key) is str else plain(key): value if type(value) is float else _as_value(value)
        for key, value in values.items()
    }


def _as_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _as_report(value)
    if isinstance(value, Tensor | np.ndarray) and all(length == 1 for length in value.shape):
        return value.item()
    return plain(value)


def _tell(merge: Merge) -> None:
    for keys, message in (
        (
            merge.averaged,
            "%s differed between ranks and had no rule in `reduce`, so the plain mean was taken. "
            "That may not be the score of the whole data: no rule can undo rows that a sampler "
            "padded, or a mean of batch means. For a validation score use `validate`, or the "
            "trainer's `val_data`.",
        ),
        (
            merge.picked,
            "%s differed between ranks and had no rule in `reduce`. Only single numbers are "
            "averaged, so the lowest rank's value was taken.",
        ),
        (
            merge.filler,
            "%s had a value on rank 0 and exactly 0 on every other rank, and was averaged. "
            'If the zeros are filler, give it the rule "rank0" in `reduce`, or report None.',
        ),
        (merge.weightless, "%s had weight 0 on every rank, so it is NaN."),
    ):
        if new := [key for key in keys if process_warnings.is_first((message, key))]:
            logger.warning(message, ", ".join(map(repr, new)))
    if new := [key for key in merge.unlike_copies if process_warnings.is_first(("copies", key))]:
        caveat(
            "copies-differ",
            f"{', '.join(map(repr, new))} differed between ranks that share a batch, so the lowest "
            "rank's value was taken. Report the whole batch's value there, or None.",
        )
