"""Sums for a score that is no mean, from its value with each bucket of rows left out."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.columns import Split, Splitter, taken
from ray_syncval._metrics.rows import Chunk, DatasetOrder, RowStore
from ray_syncval._metrics.scorer import accumulator_for
from ray_syncval._results.intervals import (
    FEW_BUCKETS,
    PAIRS_OF_PARTS,
    PARTS,
    Floats,
    few_buckets_of,
    in_runs,
    jackknife_sums,
    part_sums,
    scrambled,
)
from ray_syncval._results.selection import finite, flatten
from ray_syncval._tensors.batches import rough_bytes, to_host
from ray_syncval._validation.model import preserved_randomness

ASK = "Pass resample=True to `SyncValTrainer` or `validate`"
_TOO_LARGE = f"its state is too large to keep for each bucket of rows unasked. {ASK}"
# Of the inputs that a rank keeps as they are, and of the rows in a state that is scored many times.
_FEW_BYTES = 2**23
_AT_ONCE = 4  # That many times as much is folded at once, as each fold updates every bucket.
_MOST_BYTES = 2**28  # Of one metric's states on a rank, unless the user has asked for more.
_NOT_THE_USERS = ("update", "compute", "dist_sync_fn", "distributed_available_fn")
# One call's form and columns. The last has the id of each row and that of its batch.
_Batch = tuple[Any, list[Any]]
_Score = Callable[[Collection[int]], Any]  # The result for the rows of some buckets.


def is_free(metric: Any) -> bool:
    """Whether scoring it again runs no code of the user's, and no network."""
    if not is_instance(metric, "torchmetrics", "Metric", "MetricCollection"):
        return False
    held = (pair for each in metric.modules() for pair in vars(each).items())
    code = [*metric.modules(), *(v for k, v in held if callable(v) and k not in _NOT_THE_USERS)]
    homes = {str(getattr(each, "__module__", "")).partition(".")[0] for each in code}
    return homes <= {"torchmetrics", "torch"} and not any(True for _ in metric.parameters())


class Kept(NamedTuple):
    """What a rank sends."""

    chunks: list[Chunk]
    states: dict[int, list[Any]]  # By bucket, of the rows that were folded.
    sizes: Floats  # How many those are.


class Inputs(RowStore):
    """What one metric got on this rank, with the id of each row and that of its batch.

    For a metric that `is_free`, more than a few are folded into a state for each bucket.
    """

    def __init__(self, metric: Any, asked_for: bool) -> None:
        super().__init__()
        self.metric, self.asked_for = metric, asked_for
        self.by_row = True
        self.why_not: str | None = None
        self.by_bucket = None
        if is_free(metric):
            from ray_syncval._metrics.bucket_states import BucketMetric

            self.by_bucket = BucketMetric(metric, FEW_BUCKETS)
        self.folded: dict[int, list[Any]] = {}
        self._sizes = np.zeros(FEW_BUCKETS)
        self._call: Any = None
        self._splitter = Splitter()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        self._call = args, kwargs

    def add(self, position: BatchPosition, ids: Sequence[int], batch: int) -> None:
        """Keep the last call, given its rows' indices or keys, and its batch's lowest index."""
        call, self._call = self._call, None
        if call is not None:
            tag = position, ids, batch
            split = partial(self._splitter.split, tag, call, len(ids), position.squares)
            self._keep_all(split, _AT_ONCE * _FEW_BYTES)

    def fold(self) -> None:
        """Take in the calls that wait, and free the device."""
        self._keep_all(self._splitter.rest, 0 if self.folded else _FEW_BYTES)
        self.folded = to_host(self.folded)
        self._host_chunks()

    def state(self) -> Kept | str:
        """The rows after a `fold`, or why there are none."""
        return self.why_not or Kept(self._host_chunks(), self.folded, self._sizes)

    def _keep_all(self, split: Callable[[], list[Split]], most: int) -> None:
        """`most` is how many bytes may be left unfolded."""
        try:
            for (position, ids, batch), count, form, columns in () if self.why_not else split():
                places = np.full((count, 2), batch)
                if count % len(ids):
                    self.by_row = False
                else:  # Flattened tokens are several for each row.
                    places[:, 0] = np.repeat(ids, count // len(ids))
                columns = [*columns, places.astype(np.uint32)]
                if self.by_bucket and rough_bytes(columns) > most:  # Too large to copy.
                    self._fold([(form, columns)])
                else:
                    self._keep(position, form, columns)
            if self.by_bucket and self.held_bytes() > most:
                self._fold(self.compute([self._take_chunks()]))
        except Exception as error:  # The other metrics keep their sums.
            self.why_not = f"its arguments could not be split into rows ({describe(error)})"
        if self.why_not:
            self.folded.clear()
            self._take_chunks()

    def _fold(self, batches: list[_Batch]) -> None:
        assert self.by_bucket is not None
        if self.by_bucket.held_bytes > _MOST_BYTES and not self.asked_for:
            self.why_not = _TOO_LARGE
            return
        with preserved_randomness():
            for batch in batches:
                buckets = few_buckets_of(batch[1][-1][:, 0])
                self._sizes += np.bincount(buckets, minlength=FEW_BUCKETS)
                for bucket, call in _by_bucket(batch, buckets):
                    self.by_bucket.update(self.folded, bucket, *call)

    def compute(self, states: Sequence[list[Chunk]]) -> list[_Batch]:
        """All ranks' rows, as one call's form and columns for each shape that they have."""
        alike: dict[Any, list[Chunk]] = {}
        for chunk in (chunk for state in states for chunk in state):
            shapes = tuple(getattr(column, "shape", ())[1:] for column in chunk.columns)
            alike.setdefault((chunk.form, shapes), []).append(chunk)
        return [
            (chunks[0].form, [*map(DatasetOrder(chunks).joined, range(len(chunks[0].columns)))])
            for chunks in alike.values()
        ]


def drop_oldest(waiting: Iterable[Inputs]) -> None:
    """Keep the passes that wait for a report near the limit of one. The newest comes first."""
    room = _MOST_BYTES
    for each in waiting:
        if each.by_bucket and each.folded and not each.asked_for:
            if room < 0:
                each.why_not = _TOO_LARGE
                each.folded.clear()
            room -= each.by_bucket.held_bytes


def _call(batch: _Batch, is_kept: NDArray[np.bool_]) -> Any:
    (form, columns), rows = batch, np.flatnonzero(is_kept)
    return form.filled(taken(column, rows) for column in columns)


def _by_bucket(batch: _Batch, buckets: NDArray[np.int64]) -> Iterator[tuple[int, Any]]:
    return ((each, _call(batch, buckets == each)) for each in np.unique(buckets).tolist())


def resampled(
    inputs: Inputs, sent: Sequence[Kept], by_row: bool, scores: Mapping[str, float]
) -> tuple[dict[str, tuple[Floats, Floats] | None], bool]:
    """The totals and weights of each number in the pass's `scores`, by its flat name under "".

    Also whether they are those of a few parts, as for a metric that is too slow for the jackknife.
    """
    batches = inputs.compute([each.chunks for each in sent])
    places = [columns[-1] for _, columns in batches]
    ids, lowest = np.concatenate([np.empty((0, 2), np.uint32), *places]).T
    is_folded = any(each.states for each in sent)
    if is_folded or (inputs.by_bucket and by_row):  # With fewer ranks, it may be folded too.
        buckets = few_buckets_of(ids)
    else:
        buckets = in_runs(scrambled(ids) if by_row else lowest, FEW_BUCKETS)
    ends = np.cumsum([*map(len, places)], dtype=int)
    rest = list(zip(batches, np.split(buckets, ends), strict=False))
    sizes = np.sum([np.bincount(buckets, minlength=FEW_BUCKETS), *(e.sizes for e in sent)], 0)
    used = set(np.flatnonzero(sizes).tolist())

    with preserved_randomness(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        score: _Score = partial(_scored_again, inputs.metric, rest)
        # Unless some are folded, the rows can be scored again if a bucket is too small to update.
        with nullcontext() if is_folded else suppress(Exception):
            if by_bucket := inputs.by_bucket:
                states = [*(each.states for each in sent), {}]
                for bucket, call in (each for pair in rest for each in _by_bucket(*pair)):
                    by_bucket.update(states[-1], bucket, *call)
                merged, parts = by_bucket.scorer(states), sizes.reshape(PARTS, -1).sum(1)
                if not inputs.asked_for and parts.all() and _is_slow(inputs.metric, states):
                    pairs = _scores(merged, [used & each for each in PAIRS_OF_PARTS], scores)
                    return {k: part_sums(v, pairs[k], parts) for k, v in scores.items()}, True
                if is_folded or _agree(_scores(merged, [used], scores), scores):
                    score = merged
        whole = flatten({"": score(used)})
        without = [used - {each} if each in used else set() for each in range(FEW_BUCKETS)]
        left_out = _scores(score, without, scores)
    known = (key for key in scores if finite(whole.get(key)) is not None)
    return {key: jackknife_sums(whole[key], left_out[key], sizes) for key in known}, False


def _is_slow(metric: Any, states: Sequence[Mapping[int, list[Any]]]) -> bool:
    """Whether `compute` has many rows to go through, or is COCO's, which is slow with any."""
    lists = [v for own in states for values in own.values() for v in values if isinstance(v, list)]
    homes = (type(each).__module__ for each in metric.modules())
    return any(home.endswith("mean_ap") for home in homes) or rough_bytes(lists) > _FEW_BYTES


def _scores(score: _Score, sets: Sequence[set[int]], keys: Collection[str]) -> dict[str, Floats]:
    """Each number for each set of buckets, or NaN where it has no value."""
    found: list[dict[str, Any]] = [{} for _ in sets]
    for kept, own in zip(sets, found, strict=True):
        with suppress(Exception):
            own.update(flatten({"": score(kept)}) if kept else {})
    return {key: np.array([each.get(key) for each in found], float) for key in keys}


def _agree(found: Mapping[str, Floats], scores: Mapping[str, float]) -> bool:
    return all(math.isclose(found[key][0], value, rel_tol=1e-6) for key, value in scores.items())


def _scored_again(metric: Any, rows: Sequence[tuple[_Batch, Any]], kept: Collection[int]) -> Any:
    own = accumulator_for(metric, torch.device("cpu"))
    for number, (batch, buckets) in enumerate(rows):
        if (is_kept := np.isin(buckets, [*kept])).any():
            args, kwargs = _call(batch, is_kept)
            own.update(BatchPosition((0, number)), *args, **kwargs)
    return own.compute([own.state()])
