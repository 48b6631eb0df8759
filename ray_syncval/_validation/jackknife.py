"""Sums for a score that is no mean, from its value with each bucket of rows left out."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.columns import Split, Splitter, taken
from ray_syncval._metrics.rows import Chunk, DatasetOrder, RowStore
from ray_syncval._metrics.scorer import accumulator_for
from ray_syncval._results.intervals import JACKKNIFE_BUCKETS, Floats, jackknife_sums
from ray_syncval._results.selection import finite, flatten
from ray_syncval._validation.model import preserved_randomness

ASK = "Pass resample=True to `validate` or the trainer"
_UNSPLIT = "its arguments could not be split into rows ({})"
# Unless the user has asked for it, no more than this is spent on one metric in one pass.
_MOST_BYTES = 2**23
_FREE_S, _SHARE_OF_PASS = 1.0, 0.05


def is_free(metric: Any) -> bool:
    """Whether scoring it again runs no code of the user's, and no network."""
    return (
        is_instance(metric, "torchmetrics", "Metric", "MetricCollection")
        and all(type(each).__module__.startswith("torchmetrics.") for each in metric.modules())
        and not any(True for _ in metric.parameters())
    )


class Inputs(RowStore):
    """What one metric got on this rank, with the bucket of each row and that of its batch."""

    def __init__(self, metric: Any, asked_for: bool) -> None:
        super().__init__()
        self._metric = metric
        self._asked_for = asked_for
        self._splitter = Splitter()
        self.by_row = True
        self.why_not: str | None = None

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        self._call = args, kwargs

    def add(self, position: BatchPosition, by_row: NDArray[Any], by_batch: int) -> None:
        """Keep the last call, given the hashes of its batch."""
        call, self._call = self._call, ((), {})
        if self.why_not is not None:
            return
        try:
            self._keep_all(self._splitter.split((position, by_row, by_batch), call, len(by_row)))
        except Exception as error:  # The other metrics keep their sums.
            self.why_not = _UNSPLIT.format(describe(error))
        if self.held_bytes() > _MOST_BYTES and not self._asked_for:
            self.why_not, self._chunks = f"its rows are too large to keep unasked. {ASK}", []

    def _keep_all(self, batches: list[Split]) -> None:
        for (position, by_row, by_batch), count, form, columns in batches:
            buckets = np.full((count, 2), by_batch % JACKKNIFE_BUCKETS, np.uint8)
            if count % len(by_row):
                self.by_row = False
            else:  # Flattened tokens are several for each row.
                buckets[:, 0] = np.repeat(by_row % JACKKNIFE_BUCKETS, count // len(by_row))
            self._keep(position, form, [*columns, buckets])

    def state(self) -> list[Chunk]:
        self._keep_all(self._splitter.rest())
        return self._host_chunks()

    def sent(self) -> list[Chunk] | str:
        """The state, or why there is none."""
        try:
            return self.why_not or self.state()
        except Exception as error:
            return _UNSPLIT.format(describe(error))

    def compute(
        self, states: Sequence[list[Chunk]], by_row: bool = True, seconds: float = 0
    ) -> "dict[str, tuple[Floats, Floats] | None] | str":
        """The totals and weights of each number in the score, by its flat name under "".

        `seconds` is how long the pass took.
        """
        alike: dict[Any, list[Chunk]] = {}
        for chunk in (chunk for state in states for chunk in state):
            shapes = tuple(getattr(column, "shape", ())[1:] for column in chunk.columns)
            alike.setdefault((chunk.form, shapes), []).append(chunk)
        batches = [
            (chunks[0].form, [*map(DatasetOrder(chunks).joined, range(len(chunks[0].columns)))])
            for chunks in alike.values()
        ]
        buckets = [columns.pop()[:, 0 if by_row else 1] for _, columns in batches]
        sizes = np.bincount(np.concatenate(buckets), minlength=JACKKNIFE_BUCKETS).astype(float)

        def without(bucket: int) -> dict[str, Any]:
            own = accumulator_for(self._metric, torch.device("cpu"))
            for number, ((form, columns), its) in enumerate(zip(batches, buckets, strict=True)):
                if len(rows := np.flatnonzero(its != bucket)):
                    args, kwargs = form.filled(taken(column, rows) for column in columns)
                    own.update(BatchPosition((0, number)), *args, **kwargs)
            return flatten({"": own.compute([own.state()])})

        left_out: list[dict[str, Any]] = []
        with preserved_randomness(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = time.thread_time()
            whole = without(JACKKNIFE_BUCKETS)
            cost = (time.thread_time() - start) * JACKKNIFE_BUCKETS
            if cost > max(_FREE_S, _SHARE_OF_PASS * seconds) and not self._asked_for:
                return f"scoring it {JACKKNIFE_BUCKETS} more times would slow the pass. {ASK}"
            for bucket, size in enumerate(sizes):
                try:
                    left_out.append(without(bucket) if size else whole)
                except Exception:  # The score has no value without that bucket.
                    left_out.append({})
        return {
            key: jackknife_sums(value, np.array([each.get(key) for each in left_out], float), sizes)
            for key, value in whole.items()
            if finite(value) is not None
        }
