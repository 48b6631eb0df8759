"""Sums for a score that is no mean, from its value with each bucket of rows left out."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.columns import Split, Splitter, taken
from ray_syncval._metrics.rows import Chunk, DatasetOrder, RowStore
from ray_syncval._metrics.scorer import accumulator_for
from ray_syncval._results.intervals import FEW_BUCKETS, Floats, in_runs, jackknife_sums, scrambled
from ray_syncval._results.selection import finite, flatten
from ray_syncval._validation.model import preserved_randomness

ASK = "Pass resample=True to `SyncValTrainer` or `validate`"
_MOST_BYTES = 2**23  # Of one metric's inputs on a rank, unless the user has asked for more.
# The arguments of a metric's updates, and its flat score, for the rows of some buckets.
_Calls = Callable[[frozenset[int]], Iterator[tuple[Any, Any]]]
_Score = Callable[[frozenset[int]], dict[str, Any]]


def is_free(metric: Any) -> bool:
    """Whether scoring it again runs no code of the user's, no network, and not COCO's slow mAP."""
    if not is_instance(metric, "torchmetrics", "Metric", "MetricCollection"):
        return False
    homes = [type(each).__module__ for each in metric.modules()]
    is_plain = all(h.startswith("torchmetrics.") and not h.endswith("mean_ap") for h in homes)
    return is_plain and not any(True for _ in metric.parameters())


class Inputs(RowStore):
    """What one metric got on this rank, with the id of each row and that of its batch."""

    def __init__(self, metric: Any, asked_for: bool) -> None:
        super().__init__()
        self.metric = metric
        self.by_row = True
        self.why_not: str | None = None
        self._most_bytes = math.inf if asked_for else _MOST_BYTES
        self._splitter = Splitter()

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        self._call = args, kwargs

    def add(self, position: BatchPosition, ids: Sequence[int], batch: int) -> None:
        """Keep the last call, given its rows' indices or keys, and its batch's lowest index."""
        call, self._call = self._call, ((), {})
        self._keep_all(partial(self._splitter.split, (position, ids, batch), call, len(ids)))

    def state(self) -> list[Chunk] | str:
        """The rows, or why there are none."""
        self._keep_all(self._splitter.rest)
        return self.why_not or self._host_chunks()

    def _keep_all(self, split: Callable[[], list[Split]]) -> None:
        try:
            for (position, ids, batch), count, form, columns in () if self.why_not else split():
                places = np.full((count, 2), batch)
                if count % len(ids):
                    self.by_row = False
                else:  # Flattened tokens are several for each row.
                    places[:, 0] = np.repeat(ids, count // len(ids))
                self._keep(position, form, [*columns, places.astype(np.uint32)])
        except Exception as error:  # The other metrics keep their sums.
            self.why_not = f"its arguments could not be split into rows ({describe(error)})"
        if self.held_bytes() > self._most_bytes:
            self.why_not, self._chunks = f"its rows are too large to keep unasked. {ASK}", []

    def compute(self, states: Sequence[list[Chunk]]) -> list[tuple[Any, list[Any]]]:
        """All ranks' rows, as one call's form and columns for each shape that they have."""
        alike: dict[Any, list[Chunk]] = {}
        for chunk in (chunk for state in states for chunk in state):
            shapes = tuple(getattr(column, "shape", ())[1:] for column in chunk.columns)
            alike.setdefault((chunk.form, shapes), []).append(chunk)
        return [
            (chunks[0].form, [*map(DatasetOrder(chunks).joined, range(len(chunks[0].columns)))])
            for chunks in alike.values()
        ]


def jackknife(
    inputs: Inputs, states: Sequence[list[Chunk]], by_row: bool, scores: Mapping[str, float]
) -> dict[str, tuple[Floats, Floats] | None]:
    """The totals and weights of each number in the pass's `scores`, by its flat name under ""."""
    batches = inputs.compute(states)
    places = [columns.pop() for _, columns in batches]
    ids, lowest = np.concatenate(places).T
    buckets = in_runs(scrambled(ids) if by_row else lowest, FEW_BUCKETS)
    by_batch = np.split(buckets, np.cumsum([len(each) for each in places])[:-1])

    def calls(kept: frozenset[int]) -> Iterator[tuple[Any, Any]]:
        is_kept = np.array([bucket in kept for bucket in range(FEW_BUCKETS)])
        for (form, columns), its in zip(batches, by_batch, strict=True):
            if len(rows := np.flatnonzero(is_kept[its])):
                yield form.filled(taken(column, rows) for column in columns)

    sizes = np.bincount(buckets).astype(float)
    used = frozenset(range(len(sizes)))
    left_out: list[dict[str, Any]] = [{} for _ in sizes]
    with preserved_randomness(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        score: _Score = partial(_scored_again, inputs.metric, calls)
        with suppress(Exception):  # A bucket alone may be too small for it.
            if is_free(inputs.metric):
                merged = _from_states(inputs.metric, calls, len(sizes))
                whole = merged(used)
                if all(math.isclose(whole[k], v, rel_tol=1e-6) for k, v in scores.items()):
                    score = merged
        whole = score(used)
        for bucket in used:
            with suppress(Exception):  # The score has no value without that bucket.
                left_out[bucket] = score(used - {bucket})
    return {
        key: jackknife_sums(
            whole[key], np.array([each.get(key) for each in left_out], float), sizes
        )
        for key in scores
        if finite(whole.get(key)) is not None
    }


def _scored_again(metric: Any, calls: _Calls, kept: frozenset[int]) -> dict[str, Any]:
    own = accumulator_for(metric, torch.device("cpu"))
    for number, (args, kwargs) in enumerate(calls(kept)):
        own.update(BatchPosition((0, number)), *args, **kwargs)
    return flatten({"": own.compute([own.state()])})


def _from_states(metric: Any, calls: _Calls, buckets: int) -> _Score:
    """For torchmetrics: each row goes through one update, and the buckets merge as ranks do."""
    from ray_syncval._metrics.torchmetric import MetricCopy, merge_state

    own, states = MetricCopy(metric, torch.device("cpu")), []
    for bucket in range(buckets):
        own.root.reset()
        for args, kwargs in calls(frozenset([bucket])):
            own.update(*args, **kwargs)
        states.append([[(bucket, v[:])] if isinstance(v, list) else v for v in own.values()])

    def score(kept: frozenset[int]) -> dict[str, Any]:
        columns = zip(own.slots, *(states[bucket] for bucket in kept), strict=True)
        merged = [merge_state(owner, name, parts) for (owner, name), *parts in columns]
        return flatten({"": own.compute(merged)})

    return score
