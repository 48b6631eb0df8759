"""Keeps what `compare` needs of a pass: each mean's sums over a fixed number of buckets of rows."""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_syncval._base.errors import LimitError, describe
from ray_syncval._data.share import Share
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._results.intervals import BUCKETS, RowSums, buckets_of, scrambled, slots_of, summed
from ray_syncval._results.selection import flatten

FIRST_FEW = 4
# A loop may report the tuned metric under another name, and then it could be any of them.
_WITHOUT_TUNED = 32
# Batches wait on their device until there are this many, or this many rows.
_FOLD_BATCHES = 1024
_FOLD_ROWS = 65_536
_NO_MEAN = "it is not a mean over rows, as a torch loss or a `Mean` is"
_TOO_MANY = f"only the tuned metric and the first {FIRST_FEW} means over rows are kept"
_NO_INDICES = "its rows have no dataset indices, as in a stream or a presharded loader"
_NOT_BY_ROW = (
    "its values are not by row, as with a scalar for a batch or with flattened tokens. Keep the "
    "rows as the first dimension: a loss over tokens takes `output.transpose(1, 2)`"
)


class PassScore(NamedTuple):
    name: str  # Flat, with its set's name before it.
    value: float
    sums: RowSums | str  # Or why there are none.


class KeptPass(NamedTuple):
    """This rank's part of a pass over one set, which waits for a report."""

    numbers: list[tuple[str, str, float]]  # The metric, the flat name and the value.
    unkept: dict[str, str]  # Why a metric has no sums.
    data: str | None  # On rank 0, a name for the rows.
    rows: "_RankRows"


class RowSumsObserver:
    """Gives `keep` each set's pass. It never communicates, and a fault here only costs the sums."""

    def __init__(self, tuned: Collection[str], keep: Callable[[KeptPass], None]) -> None:
        self._tuned = tuned
        self._keep = keep

    def start(self, scorer: Scorer, share: Share) -> None:
        self._share = share
        self._rows = _RankRows()
        names = scorer.names()
        tuned = [n for n in names if any(f"/{key}".endswith(f"/{n}") for key in self._tuned)]
        room = FIRST_FEW if tuned else _WITHOUT_TUNED
        self._unkept: dict[str, str] = {}
        for name in names:
            if room <= 0 and name not in tuned:
                self._unkept[name] = _TOO_MANY
            elif scorer.observe_rows(name, partial(self._rows.add_values, name)):
                room -= 1
            else:
                self._unkept[name] = _NO_MEAN

    def batch(self, position: BatchPosition, output: Any, target: Any) -> None:
        self._rows.add_batch(position.rows, target)

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        numbers = [
            (metric, key, value)
            for metric, score in scores.items()
            for key, value in flatten({metric: score}, "" if name is None else f"{name}/").items()
            if isinstance(value, int | float)
        ]
        data = None
        try:
            data = None if exchange.rank else self._share.identity()
        except Exception as error:
            self._rows.why_not = _failed(error)
        self._keep(KeptPass(numbers, self._unkept, data, self._rows))


def gather_scores(
    exchange: Exchange, passes: Sequence[KeptPass], reported: Collection[float | None]
) -> list[PassScore]:
    """On rank 0, the scores of `passes` whose value was reported. Every rank must make the call.

    However many passes and sets there were, their sums travel together, and only if they count.
    """
    wanted = {
        str(number): each
        for number, each in enumerate(passes)
        if any(value in reported for _, _, value in each.numbers)
    }
    sent: list[dict[str, Any]] = []

    def take(found: list[dict[str, Any]]) -> dict[str, Any]:
        sent.extend(found)
        return {}

    try:
        exchange.at_root({number: each.rows.state() for number, each in wanted.items()}, take)
    except LimitError:  # All ranks raise it together.
        sent = [
            {number: {"why_not": "its rows are over `max_exchange_bytes`"} for number in wanted}
        ]

    def sums(number: str, metric: str, score: float) -> RowSums | str:
        try:
            return _merged(metric, score, [own[number] for own in sent], wanted[number].data)
        except Exception as error:
            return _failed(error)

    return [
        PassScore(key, value, each.unkept.get(metric) or sums(number, metric, value))
        for number, each in wanted.items()
        for metric, key, value in each.numbers
        if exchange.rank == 0 and value in reported
    ]


def _failed(error: Exception) -> str:
    return f"its rows could not be kept ({describe(error)})"


def _merged(
    metric: str, score: float, states: Sequence[Mapping[str, Any]], data: str | None
) -> RowSums | str:
    if why_not := next((state["why_not"] for state in states if state["why_not"]), None):
        return str(why_not)
    if data is None:
        return _NO_INDICES
    states = [state for state in states if state["rows"]]
    if any(state["sums"].get(metric) is None for state in states):
        return _NOT_BY_ROW
    buckets = buckets_of(np.concatenate([state["slots"] for state in states]))
    parts = np.concatenate([state["sums"][metric] for state in states], axis=1)
    totals, weights = (summed(buckets, part) for part in parts)
    if (weights < 0).any():
        return "some of its weights are negative"
    with np.errstate(all="ignore"):
        mean, size = totals.sum() / weights.sum(), np.abs(totals).sum() / weights.sum()
    if not math.isclose(mean, score, abs_tol=1e-6 * size):
        return "its rows' values do not add up to it"
    shapes = set().union(*(state["shapes"] for state in states))
    checksum = sum(state["checksum"] for state in states) % 2**64
    targets = (
        (str(*shapes), f"{checksum:016x}") if len(shapes) == 1 and None not in shapes else None
    )
    return RowSums(totals, weights, sum(state["rows"] for state in states), data, targets)


class _RankRows:
    """This rank's sums, and a checksum of its targets by which to tell one split from another."""

    def __init__(self) -> None:
        self.why_not: str | None = None
        self._counts = np.zeros(2 * BUCKETS, dtype=np.int64)
        self._sums: dict[str, NDArray[np.float64] | None] = {}
        self._shapes: set[tuple[int, ...] | None] = set()
        self._checksum = 0
        self._indices = array("q")
        self._targets: list[Tensor] = []
        self._batches = 0
        self._values: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add_values(
        self, name: str, position: BatchPosition, totals: Tensor | None, weights: Tensor | None
    ) -> None:
        if totals is None or weights is None:
            self._sums[name] = None
        elif self.why_not is None:
            self._values.setdefault(name, []).append((totals, weights))

    def add_batch(self, rows: Sequence[Any] | None, target: Any) -> None:
        if rows is None:
            self.why_not = _NO_INDICES
        elif self.why_not is None:
            try:
                self._add_batch(rows, target)
            except Exception as error:
                self.why_not = _failed(error)

    def fold(self) -> None:
        """Reduce the batches that wait to sums of a fixed size."""
        if self.why_not is None:
            try:
                self._fold()
            except Exception as error:
                self.why_not = _failed(error)

    def state(self) -> dict[str, Any]:
        self.fold()
        slots = np.flatnonzero(self._counts)
        return {
            "why_not": self.why_not,
            "rows": int(self._counts.sum()),
            "slots": slots.astype(np.int16),
            "sums": {name: s if s is None else s.take(slots, 1) for name, s in self._sums.items()},
            "shapes": self._shapes,
            "checksum": self._checksum,
        }

    def _add_batch(self, rows: Sequence[Any], target: Any) -> None:
        try:
            self._indices.fromlist(list(rows))
        except (TypeError, OverflowError):
            self.why_not = "its dataset's indices are not integers"
            return
        plain = type(target) is Tensor and target.layout is torch.strided and not target.is_nested
        if plain and (shape := (*target.shape,))[:1] == (len(rows),) and 0 not in shape:
            self._shapes.add(shape[1:])
            # One value a row is enough. It is copied, as a loader may use its buffer again.
            if len(shape) > 1:
                target = target[(slice(None), *(n // 2 for n in shape[1:]))]
            self._targets.append(target.clone())
        else:
            self._shapes.add(None)
        self._batches += 1
        if self._batches >= _FOLD_BATCHES or len(self._indices) >= _FOLD_ROWS:
            self._fold()

    def _fold(self) -> None:
        indices, targets, values = np.array(self._indices, np.int64), self._targets, self._values
        self._indices, self._targets, self._values, self._batches = array("q"), [], {}, 0
        if not len(indices):
            return
        hashes = scrambled(indices)
        slots = slots_of(indices, hashes)
        self._counts += np.bincount(slots, minlength=2 * BUCKETS)
        for name, pairs in values.items():
            if (sums := self._sums.setdefault(name, np.zeros((2, 2 * BUCKETS)))) is not None:
                for own, parts in zip(sums, zip(*pairs, strict=True), strict=True):
                    own += np.bincount(slots, torch.cat(parts).numpy(force=True), 2 * BUCKETS)
        if None not in self._shapes:
            bits = torch.cat(targets).real.float().numpy(force=True).view(np.uint32)
            self._checksum += int(scrambled(hashes + bits).sum())
