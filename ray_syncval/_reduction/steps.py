"""Lines up the values that the ranks log, by key and by count, and reduces each step."""

import math
import pickle
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from numbers import Integral, Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import warn_once
from ray_syncval._exchange.layout import RunLayout
from ray_syncval._reduction.rules import Merge, Rule, WeightedBy
from ray_syncval._results.log_files import Point


class Entry(NamedTuple):
    """One value that a rank has logged."""

    key: str
    value: Any
    weight: Any
    time: float


def loggable(key: str, value: Any) -> Any:
    """`value` in a form that any rank can reduce and store, as a later fault would lose others."""
    if value is None or isinstance(value, Tensor | bool):
        return value
    if isinstance(value, list | tuple):
        return [loggable(key, item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # Of a subclass too, such as an enum.
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    # Such as NumPy's and TensorFlow's.
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufU":
        return array
    raise SetupError(
        f"`log` takes numbers, text, tensors and lists of them, but {key!r} holds a "
        f"{type(value).__name__}. Log a number from it, such as a metric's compute(), or its str()."
    )


def rule_for(key: str, rules: Mapping[str, Rule]) -> tuple[str, Rule] | None:
    """A flat key's own rule, or that of the nearest dict around it, with the rule's path."""
    while key and key not in rules:
        key = key.rpartition("/")[0]
    return (key, rules[key]) if key else None


def weight_key(key: str, rule: WeightedBy, keys: Mapping[str, object]) -> str:
    """Where a flat key's weight is: beside it, or in a dict around it."""
    outer = key.split("/")[:-1]
    for depth in range(len(outer), -1, -1):
        if (found := "/".join([*outer[:depth], rule.key])) in keys:
            return found
    raise SetupError(f"{key!r} is weighted by {rule.key!r}, so log both in one call.")


class StepTable:
    """Holds the values since the last report in a temporary database, which spills to disk.

    Until a report, nobody knows whether a rank that lacks a step is late or will never log it. So a
    step that has waited long enough is given out as it is, and again if another value comes.
    """

    def __init__(
        self,
        ranks: int,
        rules: Mapping[str, Rule],
        steps: Mapping[str, int],
        layout: RunLayout | None = None,
    ) -> None:
        self._layout = layout or RunLayout()
        self._ranks = ranks
        self._rules = rules
        self._first = Counter(steps)  # Each key's first step after the last report.
        self._counts: dict[str, Counter[int]] = defaultdict(Counter)
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript("""
            CREATE TABLE logged (key, step, rank, entry, PRIMARY KEY (key, step, rank));
            CREATE TABLE waiting (key, step, since, ranks, PRIMARY KEY (key, step));
        """)

    def add(self, rank: int, entries: Iterable[Entry], now: float) -> None:
        rows = []
        for entry in entries:
            counts = self._counts[entry.key]
            rows.append((entry.key, self._first[entry.key] + counts[rank], pickle.dumps(entry[1:])))
            counts[rank] += 1
        self._db.executemany(f"INSERT INTO logged VALUES (?, ?, {rank:d}, ?)", rows)
        self._db.executemany(
            "INSERT INTO waiting VALUES (?, ?, ?, 1) "
            "ON CONFLICT (key, step) DO UPDATE SET ranks = ranks + 1",
            [(key, step, now) for key, step, _ in rows],
        )

    def take(self, since: float) -> Iterator[Point]:
        """The steps that every rank has logged, and those that have waited since that time."""
        due, values = "(ranks = ? OR since <= ?)", (self._ranks, since)
        found = self._db.execute(
            f"SELECT key, step, entry, rank FROM waiting JOIN logged USING (key, step) WHERE {due} "
            "ORDER BY key, step, rank",
            values,
        )
        for (key, step), rows in groupby(found, itemgetter(0, 1)):
            entries = self._once({row[3]: Entry(key, *pickle.loads(row[2])) for row in rows})
            yield Point(key, step, self._reduced(entries), entries[0].time)
        self._db.execute(f"DELETE FROM waiting WHERE {due}", values)

    def take_all(self) -> Iterator[Point]:
        """Everything, for a point that all ranks have reached. After it they count alike again."""
        yield from self.take(math.inf)
        self._first = Counter(self.next_steps())
        self._counts.clear()
        self._db.execute("DELETE FROM logged")

    def next_steps(self) -> dict[str, int]:
        """The first step of each key that no rank has logged yet."""
        logged = {key: max(counts.values()) for key, counts in self._counts.items()}
        return dict(self._first + Counter(logged))

    def close(self) -> None:
        self._db.close()

    def _once(self, by_rank: Mapping[int, Entry]) -> list[Entry]:
        """Of ranks that share a batch, only the first to have logged counts towards a sum."""
        entries = list(by_rank.values())
        if (found := rule_for(entries[0].key, self._rules)) is None or found[1] != "sum":
            return entries
        if (layout := self._layout.declared or self._layout.last) is None:
            self._layout.summed_blindly = True
        if not (layout and layout.shared):
            return entries
        by_seat: dict[int, Entry] = {}
        for rank, entry in by_rank.items():
            by_seat.setdefault(layout.seat_of[rank], entry)
        return list(by_seat.values())

    def _reduced(self, entries: list[Entry]) -> Any:
        key = entries[0].key
        rules: dict[str, Rule] = {"weight": "rank0"}
        if found := rule_for(key, self._rules):
            rules["value"] = WeightedBy("weight") if isinstance(found[1], WeightedBy) else found[1]
        try:
            return Merge(rules)([{"value": e.value, "weight": e.weight} for e in entries])["value"]
        except SetupError:
            warn_once(
                f"The rule in `reduce` does not fit what was logged as {key!r}, so the "
                "lowest rank's value is kept."
            )
            return entries[0].value
