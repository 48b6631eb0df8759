"""Merges the ranks' reports into one, by name and by rule. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, TypeAlias

from ray_syncval._errors import SyncValError, by_rank
from ray_syncval._exact import exact_sum


@dataclass(frozen=True)
class WeightedBy:
    """A rule for `reduce`: the mean in which each rank counts by its own value of `key`.

    `key` is looked up beside the value first, then in the dicts around it. "a/b" is a nested key.
    A rank whose weight is 0 is left out, whatever its value.
    """

    key: str

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise SyncValError(f"WeightedBy takes the name of a reported key, not {self.key!r}.")


Rule: TypeAlias = Literal["mean", "sum", "min", "max", "rank0"] | WeightedBy
Rules: TypeAlias = Mapping[str, "Rule | str | Rules"]
_NAMED_RULES = ("mean", "sum", "min", "max", "rank0")
# The dicts around a value, innermost first, each as a list with one entry a rank.
_Scopes: TypeAlias = tuple[Sequence[Mapping[Any, Any]], ...]


def flatten_rules(rules: Rules | None, prefix: str = "") -> dict[str, Rule]:
    """The rules by path, such as "val/loss", checked."""
    if rules is None:
        return {}
    if not isinstance(rules, Mapping):
        raise SyncValError(
            f"`reduce` maps keys to rules, as in {{'rows': 'sum'}}. It cannot be {rules!r}."
        )
    flat: dict[str, Any] = {}
    for key, rule in rules.items():
        if isinstance(rule, Mapping):
            flat.update(flatten_rules(rule, f"{prefix}{key}/"))
        elif isinstance(rule, WeightedBy) or (isinstance(rule, str) and rule in _NAMED_RULES):
            flat[f"{prefix}{key}"] = rule
        else:
            raise SyncValError(
                f"{rule!r} is not a rule for {key!r}. "
                f"Use one of {', '.join(map(repr, _NAMED_RULES))} or WeightedBy(key)."
            )
    return flat


@dataclass
class Merge:
    """One merge, and what it noticed that the user should hear of."""

    rules: Mapping[str, Rule]
    averaged: list[str] = field(default_factory=list)
    picked: list[str] = field(default_factory=list)
    filler: list[str] = field(default_factory=list)
    weightless: list[str] = field(default_factory=list)
    used_rules: set[str] = field(default_factory=set)

    def __call__(self, reports: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
        return self._dicts((reports,), "", None)

    def _dicts(self, scopes: _Scopes, prefix: str, inherited: Rule | None) -> dict[Any, Any]:
        reports = scopes[0]
        keys: dict[Any, Any] = {}
        for report in reports:
            keys.update(report)
        merged = {}
        for key in keys:
            column = [report.get(key) for report in reports]
            path = f"{prefix}{key}"
            rule = self.rules.get(path)
            if rule is None:
                rule = inherited
            else:
                self.used_rules.add(path)
            value = self._column(column, path, rule, scopes)
            if value is not None:
                merged[key] = value
        return merged

    def _column(self, column: list[Any], path: str, rule: Rule | None, scopes: _Scopes) -> Any:
        """Merge one key. `column` has each rank's value, and None where it has none."""
        values = [value for value in column if value is not None]
        if not values:
            return None
        kinds = set(map(type, values))
        if dict in kinds:
            if len(kinds) > 1:
                found = [None if value is None else type(value).__name__ for value in column]
                raise SyncValError(f"{path!r} is a dict on some ranks only ({by_rank(found)}).")
            return self._dicts(([value or {} for value in column], *scopes), f"{path}/", rule)
        if rule is None:
            return self._unruled(column, values, kinds, path)
        if rule == "rank0":
            return values[0]
        if isinstance(rule, WeightedBy):
            return self._weighted(column, path, rule, scopes)
        return _combine(values, rule, None, path)

    def _unruled(self, column: list[Any], values: list[Any], kinds: set[type], path: str) -> Any:
        if _all_equal(values):
            return values[0]
        if kinds <= {int, float} or (bool not in kinds and all(issubclass(k, Real) for k in kinds)):
            self.averaged.append(path)
            if column[0] is not None and not any(values[1:]):
                self.filler.append(path)
            return exact_sum(values) / len(values)
        self.picked.append(path)
        return values[0]

    def _weighted(self, column: list[Any], path: str, rule: WeightedBy, scopes: _Scopes) -> Any:
        values, weights = [], []
        for rank, value in enumerate(column):
            if value is None:
                continue
            found = (_look_up(scope[rank], rule.key) for scope in scopes)
            weight = next((weight for weight in found if weight is not None), None)
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                problem = "did not report it" if weight is None else f"reported {weight!r} for it"
                raise SyncValError(
                    f"{path!r} is weighted by {rule.key!r}, which must be a number that is not "
                    f"negative, but rank {rank} {problem}."
                )
            if weight:
                values.append(value)
                weights.append(weight)
        if not values:
            self.weightless.append(path)
            return math.nan
        return _combine(values, "mean", weights, path)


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


def _combine(values: list[Any], rule: str, weights: list[float] | None, path: str) -> Any:
    """Apply an arithmetic rule to numbers, or item by item to lists of one length."""
    if all(isinstance(value, Real) for value in values):
        if rule == "sum":
            return exact_sum(values)
        if any(value != value for value in values):
            return math.nan
        if rule != "mean":
            return min(values) if rule == "min" else max(values)
        if _all_equal(values):
            return float(values[0])
        if weights is None:
            return exact_sum(values) / len(values)
        return exact_sum([v * w for v, w in zip(values, weights, strict=True)]) / exact_sum(weights)
    if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values):
        return [_combine(list(items), rule, weights, path) for items in zip(*values, strict=True)]
    raise SyncValError(
        f"The rule for {path!r} needs numbers, or lists of numbers of one length, but the ranks "
        f"reported {str(values)[:200]}. The rule 'rank0' takes any value."
    )
