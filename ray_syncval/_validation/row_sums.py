"""Keeps what `compare` needs of a pass: each mean's sums over a fixed number of buckets of rows."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_syncval._base.errors import LimitError, describe
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._results.buckets import BUCKETS, RowSums, scrambled, slots_of, to_buckets
from ray_syncval._results.selection import flatten
from ray_syncval._sharding.base import Share

FIRST_FEW = 4
# A loop may report the tuned metric under another name, and then it could be any of them.
_WITHOUT_TUNED = 32
# Batches wait on their device until there are this many, or this many rows.
_FOLD_BATCHES = 1024
_FOLD_ROWS = 65_536
_NO_MEAN = "it is not a mean over rows, as a torch loss or a `Mean` is"
_TOO_MANY = f"only the tuned metric and the first {FIRST_FEW} means over rows are kept"
_NO_INDICES = "its rows have no dataset indices, as in a stream or a presharded loader"
_NOT_BY_ROW = "its function gives no value for each row, but a scalar for a batch, for instance"


class PassScore(NamedTuple):
    name: str  # Flat, with its set's name before it.
    value: float
    sums: RowSums | str  # Or why there are none.


class RowSumsObserver:
    """Gives rank 0's `keep` the scores of each set. A fault in here only costs the sums."""

    def __init__(self, tuned: Collection[str], keep: Callable[[list[PassScore]], None]) -> None:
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
        states: list[dict[str, Any]] = []
        try:
            exchange.at_root(self._rows.state(), lambda found: states.extend(found) or {})
        except LimitError:  # All ranks raise it together.
            states = [{"why_not": "its rows are over `max_exchange_bytes`"}]
        if exchange.rank:
            return
        kept = []
        for metric, score in scores.items():
            for key, value in flatten({metric: score}, "" if name is None else f"{name}/").items():
                if isinstance(value, int | float):
                    sums = self._unkept.get(metric) or self._sums(metric, value, states)
                    kept.append(PassScore(key, value, sums))
        self._keep(kept)

    def _sums(self, metric: str, score: float, states: list[dict[str, Any]]) -> RowSums | str:
        try:
            return _merged(metric, score, states, self._share.identity())
        except Exception as error:
            return _failed(error)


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
    slots = np.concatenate([state["slots"] for state in states]).astype(np.int64)
    parts = np.concatenate([state["sums"][metric] for state in states], axis=1)
    totals, weights = (to_buckets(slots, part) for part in parts)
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
        self._why_not: str | None = None
        self._counts = np.zeros(2 * BUCKETS, dtype=np.int64)
        self._sums: dict[str, NDArray[np.float64] | None] = {}
        self._shapes: set[tuple[int, ...] | None] = set()
        self._checksum = 0
        self._indices: list[Any] = []
        self._targets: list[Tensor] = []
        self._batches = 0
        self._values: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add_values(
        self, name: str, position: BatchPosition, totals: Tensor | None, weights: Tensor | None
    ) -> None:
        if totals is None or weights is None:
            self._sums[name] = None
        elif self._why_not is None:
            self._values.setdefault(name, []).append((totals, weights))

    def add_batch(self, rows: Sequence[Any] | None, target: Any) -> None:
        if rows is None:
            self._why_not = _NO_INDICES
        elif self._why_not is None:
            self._guarded(self._add_batch, rows, target)

    def state(self) -> dict[str, Any]:
        if self._why_not is None:
            self._guarded(self._fold)
        slots = np.flatnonzero(self._counts)
        return {
            "why_not": self._why_not,
            "rows": int(self._counts.sum()),
            "slots": slots.astype(np.int16),
            "sums": {name: s if s is None else s[:, slots] for name, s in self._sums.items()},
            "shapes": self._shapes,
            "checksum": self._checksum,
        }

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self._why_not = _failed(error)

    def _add_batch(self, rows: Sequence[Any], target: Any) -> None:
        self._indices.extend(rows)
        plain = type(target) is Tensor and target.layout == torch.strided and not target.is_nested
        if plain and (shape := target.shape)[:1] == (len(rows),) and 0 not in shape:
            self._shapes.add(tuple(shape[1:]))
            # One value a row is enough. It is copied, as a loader may use its buffer again.
            middle = (
                target if len(shape) == 1 else target[(slice(None), *(n // 2 for n in shape[1:]))]
            )
            self._targets.append(middle.clone())
        else:
            self._shapes.add(None)
        self._batches += 1
        if self._batches >= _FOLD_BATCHES or len(self._indices) >= _FOLD_ROWS:
            self._fold()

    def _fold(self) -> None:
        indices, targets, values = np.array(self._indices), self._targets, self._values
        self._indices, self._targets, self._values, self._batches = [], [], {}, 0
        if not len(indices):
            return
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            self._why_not = "its dataset's indices are not integers"
            return
        slots = slots_of(indices.astype(np.int64))
        self._counts += np.bincount(slots, minlength=2 * BUCKETS)
        for name, batches in values.items():
            if (sums := self._sums.setdefault(name, np.zeros((2, 2 * BUCKETS)))) is not None:
                for own, parts in zip(sums, zip(*batches, strict=True), strict=True):
                    own += np.bincount(slots, torch.cat(parts).numpy(force=True), 2 * BUCKETS)
        if None not in self._shapes:
            bits = torch.cat(targets).real.float().numpy(force=True).view(np.uint32)
            self._checksum += int(scrambled(scrambled(indices) + bits).sum())
