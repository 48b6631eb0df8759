"""Keeps what `compare` needs of a pass: each score's sums over a fixed number of buckets of rows.

A row's bucket is the same in every trial. It follows from the row's index, or from its key under
`resample_by`. Where values cannot be matched to rows, the buckets are whole batches, in order.
"""

import math
import zlib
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
from ray_syncval._metrics.groups import as_keys, group_of
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._results import intervals
from ray_syncval._results.intervals import BUCKETS, RowSums, scrambled, summed
from ray_syncval._results.selection import flatten
from ray_syncval._validation.collective_guard import Guard
from ray_syncval._validation.jackknife import ASK, Inputs, is_free, resampled

_FIRST_FEW = 4
# A loop may report the tuned metric under another name, and then it could be any of them.
_WITHOUT_TUNED = 32
# Batches wait on their device until there are this many, or this many rows.
_FOLD_BATCHES = 1024
_FOLD_ROWS = 65_536
_SLOTS = 2 * BUCKETS  # Those of `slots_of`.
_NO_MEAN = f"it is not a mean over rows, and so must be scored again to be resampled. {ASK}"
_TOO_MANY = f"only the tuned metric and the first {_FIRST_FEW} others are kept"
_NO_INDICES = "its rows have no dataset indices, as in a stream or a presharded loader"
_NOT_BY_ROW = (
    "it is one number for a batch, which `resample_by` cannot split into groups. Give it a value "
    "for each row, and score it with `validate`"
)


class PassScore(NamedTuple):
    name: str  # Flat, with its set's name before it.
    value: float
    sums: RowSums | str  # Or why there are none.


class KeptPass(NamedTuple):
    """This rank's part of a pass over one set, which waits for a report."""

    # The metric, the flat name under it, the whole flat name and the value.
    numbers: list[tuple[str, str, str, float]]
    unkept: dict[str, str]  # Why a metric has no sums.
    data: str | None  # On rank 0, a name for the rows.
    rows: "_RankRows"


class RowSumsObserver:
    """Gives `keep` each set's pass. It never communicates, and a fault here only costs the sums."""

    def __init__(
        self,
        tuned: Collection[str],
        keep: Callable[[KeptPass], None],
        resample: bool = False,
        resample_by: Callable[..., Any] | None = None,
    ) -> None:
        self._tuned = tuned
        self._keep = keep
        self.resample = resample
        self._key = resample_by

    def start(self, scorer: Scorer, share: Share, fed: Mapping[str, Any] | None = None) -> None:
        """`fed` has the inputs of metrics that have already seen the batches."""
        self._share = share
        self._rows = rows = _RankRows(self._key is not None)
        names = scorer.names()
        tuned = [n for n in names if any(f"/{n}/" in f"/{key}/" for key in self._tuned)]
        means, others = (_FIRST_FEW, 0) if tuned else (_WITHOUT_TUNED, _FIRST_FEW)
        others = _FIRST_FEW if self.resample else others
        self._unkept: dict[str, str] = {}
        for name, metric in scorer.metrics.items():
            if means <= 0 and name not in tuned:
                self._unkept[name] = _TOO_MANY
            elif scorer.observe_rows(name, partial(rows.add_values, name)):
                means -= 1
            elif (name in tuned or others > 0) and (self.resample or is_free(metric)):
                rows.inputs[name] = (fed or {}).get(name) or Inputs(metric, self.resample)
                scorer.observe_inputs(name, rows.inputs[name].update)
                others -= 1
            else:
                self._unkept[name] = _TOO_MANY if self.resample else _NO_MEAN

    def keys(self, output: Any, target: Any) -> list[int] | str:
        """Under `resample_by`, a hash of each row's key, or why there are none."""
        try:
            keys = as_keys(self._key(output, target)) if self._key else []
            return [zlib.crc32(ascii(tuple(group_of(key))).encode()) for key in keys]
        except Exception as error:
            return f"`resample_by` failed ({describe(error)}). It must give a key for each row"

    def batch(self, position: BatchPosition, output: Any, target: Any, keys: Any = None) -> None:
        """`keys` is for a caller that has already asked for them."""
        keys = self._rows.attempt(self.keys, output, target) if keys is None else keys
        self._rows.attempt(self._rows.add_batch, position, keys, target)

    def finish(
        self, exchange: Exchange, name: str | None, scores: dict[str, Any], *, named: bool = False
    ) -> None:
        """A `named` score has one part, which is reported under the name of the whole."""
        prefix = "" if name is None else f"{name}/"
        numbers = [
            (metric, part, prefix + metric + ("" if named else part), value)
            for metric, score in scores.items()
            for part, value in flatten({"": score}).items()
            if isinstance(value, int | float)
        ]
        data = None if exchange.rank else self._rows.attempt(self._share.identity)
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
        if any(value in reported for *_, value in each.numbers)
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

    scores = []
    for number, each in wanted.items() if exchange.rank == 0 else ():
        whole = _WholePass(each, [own[number] for own in sent])
        for metric, part, name, value in each.numbers:
            if value in reported:
                scores.append(PassScore(name, value, whole.sums(metric, part, value)))
    return scores


def _failed(error: Exception) -> str:
    return f"its rows could not be kept ({describe(error)})"


class _WholePass:
    """All ranks' parts of a pass, on rank 0."""

    def __init__(self, kept: KeptPass, states: Sequence[Mapping[str, Any]]) -> None:
        self._kept = kept
        self._why_not = next((state["why_not"] for state in states if state["why_not"]), None)
        self._states = [state for state in states if state.get("rows")]
        self._is_alone = len(states) == 1
        self._jackknives: dict[Inputs, Any] = {}

    def sums(self, metric: str, part: str, score: float) -> RowSums | str:
        why_not = self._kept.unkept.get(metric) or self._why_not
        if why_not or self._kept.data is None:
            return why_not or _NO_INDICES
        try:
            return self._sums(metric, part, score)
        except Exception as error:
            return _failed(error)

    def _total(self, key: str) -> int:
        return int(sum(state[key] for state in self._states)) % 2**64

    def _sums(self, metric: str, part: str, score: float) -> RowSums | str:
        states, has_key = self._states, self._kept.rows.has_key
        # A collate that hides its rows is trusted if most batches would have shown a new order.
        in_order = not self._total("shuffled") and 2 * self._total("blind") < self._total("batches")
        by_row = (in_order or has_key) and not any(metric in state["by_batch"] for state in states)
        data = [str(self._kept.data)]
        if has_key and not by_row:
            return _NOT_BY_ROW
        if has_key:
            data.append(f"in groups {self._total('keys'):016x}")
        elif not by_row:
            if self._total("batches") == 1:
                return "it is one number for a batch, and there is one batch. Use smaller ones"
            data.append(f"in batches {scrambled(self._joined('lowest')).sum():016x}")
        if metric in self._kept.rows.inputs:
            found, in_parts = self._jackknife(metric, part, by_row)
            data += ["by the jackknife", *["in parts"] * in_parts]
        else:
            found = self._mean(metric, by_row)
        if isinstance(found, str):
            return found
        totals, weights = found
        if (weights < 0).any():
            return "some of its weights are negative"
        with np.errstate(all="ignore"):
            mean, size = totals.sum() / weights.sum(), np.abs(totals).sum() / weights.sum()
        if not math.isclose(mean, score, abs_tol=1e-4 * size):  # Lightning adds in float32.
            return "its rows' values do not add up to it"
        shapes, targets = set().union(*(state["shapes"] for state in states)), None
        if in_order and len(shapes) == 1 and None not in shapes:
            targets = str(*shapes), f"{self._total('checksum'):016x}"
        return RowSums(
            totals, weights, self._total("rows"), "; ".join(data), targets, len(data) > 1
        )

    def _joined(self, key: str) -> NDArray[Any]:
        return np.concatenate([state[key] for state in self._states])

    def _mean(self, metric: str, by_row: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        if by_row:
            key, buckets = "row_sums", intervals.buckets_of(self._joined("slots"))
        else:
            key, buckets = "batch_sums", intervals.in_runs(self._joined("lowest"), BUCKETS)
        totals, weights = np.concatenate([state[key][metric] for state in self._states], axis=1)
        return summed(buckets, totals), summed(buckets, weights)

    def _jackknife(self, metric: str, part: str, by_row: bool) -> tuple[Any, bool]:
        sent = [state["inputs"][metric] for state in self._states]
        if why_not := next((each for each in sent if isinstance(each, str)), None):
            return why_not, False
        inputs = self._kept.rows.inputs
        if (own := inputs[metric]) not in self._jackknives:  # Lightning gives each part a name.
            scores = {p: v for m, p, _, v in self._kept.numbers if inputs.get(m) is own and v == v}
            compute = partial(resampled, own, sent, by_row, scores)
            if self._is_alone:
                self._jackknives[own] = compute()
            else:
                with (guard := Guard()).installed():
                    self._jackknives[own] = guard.alone(compute)
        sums, in_parts = self._jackknives[own]
        return sums.get(part) or "it has no value without some of its rows", in_parts


class _RankRows:
    """This rank's sums, and a checksum of its targets by which to tell one split from another."""

    def __init__(self, has_key: bool) -> None:
        self.has_key = has_key
        self.inputs: dict[str, Inputs] = {}
        self.why_not: str | None = None
        self._counts = np.zeros(_SLOTS, dtype=np.int64)
        self._sums: dict[str, NDArray[np.float64]] = {}
        # Each batch's lowest index and sums. Only all ranks together can tell which sums will do.
        self._lowest = array("q")
        self._batch_sums: dict[str, list[NDArray[np.float64]]] = {}
        self._by_batch: set[str] = set()
        self._shapes: set[tuple[int, ...] | None] = set()
        self._tallies = dict.fromkeys(("batches", "shuffled", "blind", "checksum", "keys"), 0)
        # Of the batches that wait.
        self._indices, self._keys, self._sizes = array("q"), array("q"), array("q")
        self._targets: list[Tensor] = []
        self._values: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add_values(self, name: str, totals: Tensor, weights: Tensor) -> None:
        if self.why_not is None:
            self._values.setdefault(name, []).append((totals, weights))

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        """Its result, or None if this or earlier work has failed, which `why_not` then says."""
        try:
            return None if self.why_not else work(*args)
        except Exception as error:
            self.why_not = _failed(error)
            return None

    def fold(self) -> None:
        """Reduce the batches that wait to their sums, and free the device."""
        self.attempt(self._fold)
        for each in self.inputs.values():
            each.fold()

    def state(self) -> dict[str, Any]:
        self.fold()
        slots = np.flatnonzero(self._counts)
        return self._tallies | {
            "why_not": self.why_not,
            "rows": int(self._counts.sum()),
            "slots": slots.astype(np.int16),
            "row_sums": {name: sums.take(slots, 1) for name, sums in self._sums.items()},
            "lowest": np.array(self._lowest),
            "batch_sums": {name: np.hstack(sums) for name, sums in self._batch_sums.items()},
            "inputs": {name: each.state() for name, each in self.inputs.items()},
            "by_batch": self._by_batch | {n for n, each in self.inputs.items() if not each.by_row},
            "shapes": self._shapes,
        }

    def add_batch(self, position: BatchPosition, keys: list[int] | str, target: Any) -> None:
        if (rows := position.rows) is None:
            self.why_not = _NO_INDICES
            return
        count = len(rows)
        try:
            self._indices.fromlist(list(rows))
        except (TypeError, OverflowError):
            self.why_not = "its dataset's indices are not integers"
            return
        if isinstance(keys, str) or (self.has_key and len(keys) != count):
            wrong = f"`resample_by` gave {len(keys)} keys for a batch of {count} rows"
            self.why_not = keys if isinstance(keys, str) else wrong
            return
        self._keys.extend(keys)
        self._sizes.append(count)
        if position.trace is not None:
            self._tallies["shuffled"] += position.is_shuffled
            self._tallies["blind"] += not position.trace.telling
        for name, pairs in self._values.items():
            if pairs[-1][0].shape[0] != count:
                pairs[-1] = self._spread(name, pairs[-1], count)
        for each in self.inputs.values():
            each.add(position, (self._keys or self._indices)[-count:], min(rows))
        self._add_target(target, count)
        if len(self._sizes) >= _FOLD_BATCHES or len(self._indices) >= _FOLD_ROWS:
            self._fold()

    def _spread(self, name: str, pair: tuple[Tensor, Tensor], count: int) -> Any:
        """One total and weight for each row, from those of flattened tokens or of a whole batch."""
        if len(pair[0]) % count == 0:
            return [part.reshape(count, len(part) // count).sum(1) for part in pair]
        self._by_batch.add(name)
        return [torch.nn.functional.pad(part.sum(0, True), (0, count - 1)) for part in pair]

    def _add_target(self, target: Any, count: int) -> None:
        plain = type(target) is Tensor and target.layout is torch.strided and not target.is_nested
        if plain and (shape := (*target.shape,))[:1] == (count,) and 0 not in shape:
            self._shapes.add(shape[1:])
            # One value a row is enough. It is copied, as a loader may use its buffer again.
            if len(shape) > 1:
                target = target[(slice(None), *(n // 2 for n in shape[1:]))]
            self._targets.append(target.clone())
        else:
            self._shapes.add(None)

    def _fold(self) -> None:
        indices, keys, sizes = map(np.array, (self._indices, self._keys, self._sizes))
        targets, values = self._targets, self._values
        self._indices, self._keys, self._sizes = array("q"), array("q"), array("q")
        self._targets, self._values = [], {}
        if not len(indices):
            return
        hashes, starts = scrambled(indices), np.cumsum(sizes) - sizes
        if not self.has_key:
            slots = intervals.slots_of(indices, hashes)
        else:
            groups = scrambled(keys)
            slots = BUCKETS + (groups % BUCKETS).astype(np.int64)
            self._tallies["keys"] += int(groups.sum())
        self._counts += np.bincount(slots, minlength=_SLOTS)
        self._lowest.extend(np.minimum.reduceat(indices, starts).tolist())
        for name, pairs in values.items():
            parts = [torch.cat(each).numpy(force=True) for each in zip(*pairs, strict=True)]
            sums = np.array([np.bincount(slots, part, _SLOTS) for part in parts])
            self._sums[name] = sums + self._sums.get(name, 0)
            self._batch_sums.setdefault(name, []).append(np.add.reduceat(parts, starts, axis=1))
        self._tallies["batches"] += len(sizes)
        if None not in self._shapes:
            bits = torch.cat(targets).real.float().numpy(force=True).view(np.uint32)
            self._tallies["checksum"] += int(scrambled(hashes + bits).sum())
