"""Merges the ranks' reports into one, by name and by rule. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from operator import mul, ne
from typing import Any, Literal, TypeAlias

from ray_syncval._base.errors import SetupError, by_rank
from ray_syncval._base.exact import exact_sum


@dataclass(frozen=True)
class WeightedBy:
    """A rule for `reduce`: the mean in which each rank counts by its own value of `key`.

    `key` is looked up beside the value first, then in the dicts around it. "a/b" is a nested key.
    A rank whose weight is 0 is left out, whatever its value.

    Example:
        >>> reduce_metrics({"loss": 0.5, "rows": 3}, {"loss": WeightedBy("rows"), "rows": "sum"})
        {'loss': 0.5, 'rows': 3}
    """

    key: str

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise SetupError(f"WeightedBy takes the name of a reported key, not {self.key!r}.")


Rule: TypeAlias = Literal["mean", "sum", "min", "max", "rank0"] | WeightedBy
Rules: TypeAlias = Mapping[str, "Rule | str | Rules"]
_NAMED_RULES = ("mean", "sum", "min", "max", "rank0")
# The dicts around a value, innermost first, each as a list with one entry a rank.
Scopes: TypeAlias = tuple[Sequence[dict[Any, Any]], ...]
_NUMBERS = {int, float}


def flatten_rules(rules: Rules | None, prefix: str = "") -> dict[str, Rule]:
    """The rules by path, such as "val/loss", checked."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping):
        raise SetupError(
            f"`reduce` maps keys to rules, as in {{'rows': 'sum'}}. It cannot be {rules!r}."
        )
    flat: dict[str, Any] = {}
    for key, rule in rules.items():
        if isinstance(rule, WeightedBy) or (isinstance(rule, str) and rule in _NAMED_RULES):
            flat[f"{prefix}{key}"] = rule
        elif isinstance(rule, Mapping):
            flat.update(flatten_rules(rule, f"{prefix}{key}/"))
        else:
            raise SetupError(
                f"{rule!r} is not a rule for {key!r}. "
                f"Use one of {', '.join(map(repr, _NAMED_RULES))} or WeightedBy(key)."
            )
    return flat


@dataclass
class Merge:
    """One merge, and what it noticed that the user should hear of."""

    rules: Mapping[str, Rule]
    picked: list[str] = field(default_factory=list)
    filler: list[str] = field(default_factory=list)
    weightless: list[str] = field(default_factory=list)
    unlike_copies: list[str] = field(default_factory=list)
    used_rules: set[str] = field(default_factory=set)

    def __call__(self, reports: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
        return self._dicts((reports,), "", None)

    def without_copies(
        self, reports: Sequence[dict[Any, Any]], members: Sequence[Sequence[int]]
    ) -> list[dict[Any, Any]]:
        """Move the values of ranks that share a batch to the first of them, each value once."""
        kept: list[dict[Any, Any]] = [{} for _ in reports]
        for ranks in members:
            kept[ranks[0]] = self._one_copy([reports[rank] for rank in ranks], "", None)
        return kept

    def _one_copy(self, column: Sequence[Any], path: str, rule: Rule | None) -> Any:
        values = [value for value in column if value is not None]
        if values and all(type(value) is dict for value in values):
            copy = {}
            for key, inner in zip(*_columns_of(values), strict=True):
                at = f"{path}/{key}" if path else str(key)
                copy[key] = self._one_copy(inner, at, self.rules.get(at, rule))
            return copy
        if values and rule in ("min", "max"):
            return _apply_rule(values, str(rule), None, path)
        if values and rule != "rank0" and not _all_equal([*map(_comparable, values)]):
            self.unlike_copies.append(path)
        return values[0] if values else None

    def _dicts(self, scopes: Scopes, prefix: str, inherited: Rule | None) -> dict[Any, Any]:
        keys, columns = _columns_of(scopes[0])
        rules = self.rules
        # Most reports are floats and a few counts, and then a column's types need no other look.
        kinds = set(map(type, chain.from_iterable(map(dict.values, scopes[0]))))
        numbers = kinds <= _NUMBERS and all(len(report) == len(keys) for report in scopes[0])
        weights: dict[str, list[Any] | None] = {}
        merged = {}
        for key, column in zip(keys, columns, strict=True):
            path = f"{prefix}{key}"
            rule = inherited
            if path in rules:
                rule = rules[path]
                self.used_rules.add(path)
            value: Any
            if rule is None and numbers:
                value = column[0]
                if column.count(value) != len(column):
                    value = self._average(column, value, path)
            elif type(rule) is WeightedBy and (numbers or set(map(type, column)) <= _NUMBERS):
                if rule.key not in weights:
                    weights[rule.key] = _positive_weights(rule.key, scopes)
                if found := weights[rule.key]:
                    value = _mean(column, found)
                else:
                    value = self._weighted(column, path, rule, scopes)
            elif (value := self._column(column, path, rule, scopes)) is None:
                continue
            merged[key] = value
        return merged

    def _column(self, column: Sequence[Any], path: str, rule: Rule | None, scopes: Scopes) -> Any:
        """Merge one key. `column` has each rank's value, and None where it has none."""
        values = [value for value in column if value is not None]
        if not values:
            return None
        kinds = set(map(type, values))
        if dict in kinds:
            if len(kinds) > 1:
                found = [None if value is None else type(value).__name__ for value in column]
                raise SetupError(f"{path!r} is a dict on some ranks only ({by_rank(found)}).")
            return self._dicts(([value or {} for value in column], *scopes), f"{path}/", rule)
        if rule is None:
            return self._unruled(column, values, kinds, path)
        if rule == "rank0":
            return values[0]
        if isinstance(rule, WeightedBy):
            return self._weighted(column, path, rule, scopes)
        return _apply_rule(values, rule, None, path)

    def _unruled(
        self, column: Sequence[Any], values: list[Any], kinds: set[type], path: str
    ) -> Any:
        if _all_equal(values):
            return values[0]
        if kinds <= {int, float} or (bool not in kinds and all(issubclass(k, Real) for k in kinds)):
            return self._average(values, column[0], path)
        self.picked.append(path)
        return values[0]

    def _average(self, values: Sequence[Any], on_rank_zero: Any, path: str) -> float:
        if not values[-1] and on_rank_zero is not None and not any(values[1:]):
            self.filler.append(path)
        return exact_sum(values) / len(values)

    def _weighted(self, column: Sequence[Any], path: str, rule: WeightedBy, scopes: Scopes) -> Any:
        values, weights = _weighed(column, path, rule, scopes)
        if not values:
            self.weightless.append(path)
            return math.nan
        return _apply_rule(values, "mean", weights, path)


def _columns_of(reports: Sequence[dict[Any, Any]]) -> tuple[list[Any], Iterable[Sequence[Any]]]:
    """Every key, and its value on each rank, or None."""
    keys = list(reports[0])
    if all(list(report) == keys for report in reports[1:]):
        return keys, zip(*map(dict.values, reports), strict=True)
    keys = list(dict.fromkeys(chain.from_iterable(reports)))
    return keys, ([report.get(key) for report in reports] for key in keys)


def _weighed(
    column: Sequence[Any], path: str, rule: WeightedBy, scopes: Scopes
) -> tuple[list[Any], list[float]]:
    """The values whose weight is not 0, and their weights."""
    values, weights = [], []
    for rank, value in enumerate(column):
        if value is None:
            continue
        weight = _weight(rule.key, rank, scopes)
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            problem = "did not report it" if weight is None else f"reported {weight!r} for it"
            raise SetupError(
                f"{path!r} is weighted by {rule.key!r}, which must be a number that is not "
                f"negative, but rank {rank} {problem}."
            )
        if weight:
            values.append(value)
            weights.append(weight)
    return values, weights


def _weight(key: str, rank: int, scopes: Scopes) -> Any:
    for scope in scopes:
        if (weight := _look_up(scope[rank], key)) is not None:
            return weight
    return None


def _positive_weights(key: str, scopes: Scopes) -> list[Any] | None:
    """Each rank's weight, unless one is missing, zero or wrong."""
    weights = [_weight(key, rank, scopes) for rank in range(len(scopes[0]))]
    return weights if all(type(w) in _NUMBERS and 0 < w < math.inf for w in weights) else None


def _look_up(report: Any, path: str) -> Any:
    if not isinstance(report, dict):
        return None
    if path in report:
        return report[path]
    head, _, rest = path.partition("/")
    return _look_up(report.get(head), rest) if rest else None


def _all_equal(values: list[Any]) -> bool:
    try:
        return values.count(values[0]) == len(values)
    except Exception:  # Some objects, such as data frames, have no plain answer to ==.
        return False


def _comparable(value: Any) -> Any:
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def _mean(values: Sequence[Any], weights: Sequence[float] | None) -> float:
    if values.count(values[0]) == len(values):
        return float(values[0])
    if weights is None:
        return exact_sum(values) / len(values)
    return exact_sum(list(map(mul, values, weights))) / exact_sum(weights)


def _apply_rule(values: list[Any], rule: str, weights: list[float] | None, path: str) -> Any:
    """Apply an arithmetic rule to numbers, or item by item to lists of one length."""
    if set(map(type, values)) <= _NUMBERS or all(isinstance(value, Real) for value in values):
        if rule == "sum":
            return exact_sum(values)
        if rule == "mean":
            return _mean(values, weights)
        if any(map(ne, values, values)):
            return math.nan
        return min(values) if rule == "min" else max(values)
    if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values):
        return [
            _apply_rule(list(items), rule, weights, path) for items in zip(*values, strict=True)
        ]
    raise SetupError(
        f"The rule for {path!r} needs numbers, or lists of numbers of one length, but the ranks "
        f"reported {str(values)[:200]}. The rule 'rank0' takes any value."
    )
