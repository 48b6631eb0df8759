"""`ByGroup`: any metric, for each group of rows."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import LimitError, SetupError, describe, kind_of
from ray_syncval._base.warn import Caveat
from ray_syncval._metrics.base import (
    Accumulator,
    BatchPosition,
    Build,
    Metric,
    NoData,
    Trace,
    require_callable,
)
from ray_syncval._metrics.columns import (
    Readings,
    Split,
    Splitter,
    check_guesses,
    guess_caveats,
    taken,
)
from ray_syncval._tensors.batches import plain

MOST_GROUPS = 1000


@dataclass(frozen=True)
class ByGroup(Metric):
    """`metric` for each group of rows, where `key(output, target)` gives each row's group.

    `metric` is anything that `validate` takes, and gets only its group's rows. The result has each
    group's score under "groups" and its number of rows under "rows", by the group's name as text,
    and the lowest and highest score under "min" and "max". More than 1,000 groups are refused.

    Example:
        >>> by_size = ByGroup(nn.L1Loss(), lambda output, target: output > 1)
        >>> scores = validate(model, loader, {"error": by_size})["error"]
        >>> scores["groups"], scores["rows"], scores["max"]
        ({'False': 1.0, 'True': 2.5}, {'False': 1, 'True': 2}, 2.5)
    """

    metric: Any
    key: Callable[..., Any]

    def __post_init__(self) -> None:
        require_callable("ByGroup", key=self.key)

    def _accumulator(self, build: Build) -> Accumulator:
        return GroupAccumulator(lambda: build(self.metric), self.key)


class _Group(NamedTuple):
    """A key as every rank can compare it, even if it is NaN. The key 1 is not the key "1"."""

    text: str
    kind: str


class _GroupsState(NamedTuple):
    states: dict[_Group, Any]
    rows: dict[_Group, int]
    readings: Readings


class GroupAccumulator(Accumulator):
    at_root = follows_rows = True

    def __init__(self, make: Callable[[], Accumulator], key: Callable[..., Any]) -> None:
        self._make = make
        self._key = key
        self._empty = make()
        self._accumulators: dict[_Group, Accumulator] = {}
        self._rows: Counter[_Group] = Counter()
        self._splitter = Splitter(counted=True)
        self._unscored: list[str] = []

    def held_bytes(self) -> int:
        return sum(each.held_bytes() for each in self._accumulators.values())

    def settings(self) -> str:
        return self._empty.settings()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        keys = as_keys(self._key(*args, **kwargs))
        members: dict[_Group, list[int]] = {}
        for row, key in enumerate(keys):
            members.setdefault(group_of(key), []).append(row)
        self._rows.update({group: len(rows) for group, rows in members.items()})
        _require_few(len(self._rows))
        tag = position, members
        self._deal(self._splitter.split(tag, (args, kwargs), len(keys), position.squares))

    def _deal(self, batches: list[Split]) -> None:
        for (position, members), count, form, columns in batches:
            for group, rows in members.items():
                own = position
                if position.rows is not None:
                    is_known = len(position.rows) == count and not position.is_shuffled
                    indices = [position.rows[row] for row in rows] if is_known else position.rows
                    own = BatchPosition(
                        position.order,
                        indices,
                        None if is_known else Trace(None, (), True, count, len(rows)),
                    )
                args, kwargs = form.filled(taken(column, rows) for column in columns)
                self._of(group).update(own, *args, **kwargs)

    def _of(self, group: _Group) -> Accumulator:
        if group not in self._accumulators:
            self._accumulators[group] = self._make()
        return self._accumulators[group]

    def state(self) -> _GroupsState:
        self._deal(self._splitter.rest())
        states = {group: self._of(group).state() for group in self._rows}
        return _GroupsState(states, dict(self._rows), self._splitter.readings)

    def _by_group(self, states: Sequence[_GroupsState]) -> dict[_Group, list[Any]]:
        """Each group's state on each rank. That of a rank without the group is an empty one."""
        groups = {group for state in states for group in state.rows}
        _require_few(len(groups))
        empty = self._empty.state()
        return {
            group: [state.states.get(group, empty) for state in states]
            for group in sorted(groups, key=_natural_order)
        }

    def compute(self, states: Sequence[_GroupsState]) -> dict[str, Any]:
        check_guesses([state.readings for state in states])
        scores, valueless = {}, 0
        for group, column in self._by_group(states).items():
            try:
                scores[group] = self._of(group).compute(column)
            except NoData:
                scores[group], valueless = math.nan, valueless + 1
            except Exception as error:
                raise kind_of(error)(f"In group {group.text!r}: {describe(error)}") from error
        if valueless == len(scores):
            raise NoData("It has no data: no group had a value to score.")
        names = _names(scores)
        self._unscored = [names[group] for group, score in scores.items() if _is_nan(score)]
        return {
            "groups": {names[group]: score for group, score in scores.items()},
            "rows": {names[g]: sum(state.rows.get(g, 0) for state in states) for g in scores},
            "min": _extreme(min, list(scores.values())),
            "max": _extreme(max, list(scores.values())),
        }

    def caveats(self, states: Sequence[_GroupsState]) -> Iterator[Caveat]:
        yield from guess_caveats([state.readings for state in states])
        for group, column in self._by_group(states).items():
            yield from self._of(group).caveats(column)
        if self._unscored:
            yield Caveat(
                "nan-group",
                f'The score of group {self._unscored[0]!r} is NaN, so "min" and "max" are too. '
                "Have `key` put its rows in another group.",
            )


def as_keys(given: Any) -> list[Any]:
    """Each row's group, from what a `key` returned. A last batch of one row may be squeezed."""
    if isinstance(given, Tensor | np.ndarray | np.generic):
        if math.prod(given.shape[1:]) == 1:
            return list(given.reshape(-1).tolist())
    elif isinstance(given, list | tuple):
        if any(isinstance(key, Tensor | np.ndarray) and math.prod(key.shape) > 1 for key in given):
            raise SetupError(
                "Its `key` returned several columns, and ByGroup needs one group for each row. "
                "To group by two things at once, return list(zip(first, second))."
            )
        return [plain(key) for key in given]
    raise SetupError(
        f"Its `key` returned {str(given)[:80]}. ByGroup needs a list, tensor or array with one "
        "group for each row."
    )


def group_of(key: Any) -> _Group:
    text = str(_unsigned(key))
    if text.startswith("<") and text.endswith(f" at {id(key):#x}>"):  # Another on each rank.
        raise SetupError(f"Its `key` gave {text} as a group. Give a string or a number.")
    return _Group(text, "str" if isinstance(key, str) else type(key).__name__)


def _unsigned(key: Any) -> Any:
    """Rounding gives -0.0, which equals 0.0 but has another text."""
    if type(key) in (list, tuple):
        return type(key)(map(_unsigned, key))
    return key + 0.0 if type(key) is float else key


def _require_few(count: int) -> None:
    if count > MOST_GROUPS:
        raise LimitError(
            f"Its `key` gives more than {MOST_GROUPS:,} groups, the most that ByGroup takes. "
            "Put the rows in fewer groups, or use Collect for a value for each row."
        )


def _natural_order(group: _Group) -> tuple[float, _Group]:
    """Numbers by their value, and then the rest by their text."""
    is_number = group.kind in ("int", "float") and group.text != "nan"
    return float(group.text) if is_number else math.inf, group


def _names(scores: Mapping[_Group, Any]) -> dict[_Group, str]:
    """Each group's text, changed only where Tune would take two groups' scores for one."""
    names = {group: group.text for group in scores}
    taken = {group.text for group in scores if group.kind == "str"}
    for group in scores:
        if group.kind != "str":
            while names[group] in taken:
                names[group] += f" ({group.kind})"
            taken.add(names[group])
    paths = [path for group, score in scores.items() for path in _paths(names[group], score)]
    if len(set(paths)) == len(paths):
        return names
    return {group: name.replace("%", "%25").replace("/", "%2F") for group, name in names.items()}


def _paths(name: str, score: Any) -> Iterator[str]:
    """The keys that Tune flattens a score to."""
    if isinstance(score, dict):
        for key, part in score.items():
            yield from _paths(f"{name}/{key}", part)
    else:
        yield name


def _is_nan(score: Any) -> bool:
    return isinstance(score, float) and math.isnan(score)


def _extreme(pick: Callable[..., Any], scores: list[Any]) -> Any:
    """The lowest or highest score: for each key if they are dicts, and None if not numbers."""
    if all(isinstance(score, int | float) for score in scores):
        return math.nan if any(map(_is_nan, scores)) else pick(scores)
    if not all(isinstance(score, dict) for score in scores):
        return math.nan if any(map(_is_nan, scores)) else None
    keys = dict.fromkeys(key for score in scores for key in score)
    return {key: _extreme(pick, [score[key] for score in scores if key in score]) for key in keys}
