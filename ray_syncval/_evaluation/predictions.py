"""Streams this rank's rows of a pass into a Parquet file."""

import posixpath
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from ray_syncval._base.errors import SetupError
from ray_syncval._evaluation.columns import column, count_rows
from ray_syncval._evaluation.destination import Destination
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.base import Share
from ray_syncval._tensors.values import plain

_VERSION = {b"ray_syncval.predictions": b"1"}
_GROUP_BYTES = 16 * 2**20
_GROUP_BATCHES = 1024


class PredictionWriter:
    """A `PassObserver`. It holds one row group at most."""

    def __init__(self, where: Destination, rank: int, sets: Iterable[str | None]) -> None:
        self._where = where
        self._rank = rank
        self._sets = sorted(sets, key=str)  # The order of a pass.
        self._scores: dict[str, tuple[Tensor | None, Tensor | None]] = {}
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        self._open = ExitStack()

    def start(self, scorer: Scorer, share: Share) -> None:
        self._where.require_shared()
        names = [n for n in scorer.names() if scorer.observe_rows(n, partial(self._note, n))]
        self._scores = dict.fromkeys(names, (None, None))
        taken = {"index", "output", "target", "set", *(f"{name}_weight" for name in names)}
        if clash := taken.intersection(names):
            raise SetupError(f"`predictions` has a column {min(clash)!r}. Rename that metric.")

    def _note(self, name: str, _: Any, totals: Tensor | None, weights: Tensor | None) -> None:
        self._scores[name] = totals, weights

    def batch(self, position: BatchPosition, output: Any, target: Any) -> None:
        if position.rows is None:
            index = pa.nulls(count_rows(target, output), pa.int64())
        else:
            index = pa.array([plain(row) for row in position.rows])
        rows = len(index)
        columns = {
            "index": index,
            "output": column("output", output, rows),
            "target": column("target", target, rows),
        }
        for name, (totals, weights) in self._scores.items():
            score = weight = pa.nulls(rows, pa.float64())
            if totals is not None and weights is not None and len(totals) == rows:
                score = pa.array(
                    (totals / weights).cpu().numpy(), mask=(weights == 0).cpu().numpy()
                )
                weight = column(name, weights, rows)
            columns |= {name: score, f"{name}_weight": weight}
        self._scores = dict.fromkeys(self._scores, (None, None))
        self._held.append(pa.table(columns))
        self._held_bytes += self._held[-1].nbytes
        if self._held_bytes >= _GROUP_BYTES or len(self._held) >= _GROUP_BATCHES:
            self._flush()

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        def complete() -> None:
            self._flush()
            self._writer = None
            self._open.close()

        exchange.all_gather(complete)
        self._sets.remove(name)

    def close(self) -> None:
        """After a failure, let go of the file."""
        with suppress(OSError):
            self._open.close()

    def _flush(self) -> None:
        if not self._held:
            return
        try:
            table = pa.concat_tables(self._held, promote_options="permissive")
            if self._writer is not None:
                table = table.cast(self._writer.schema)
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise SetupError(
                f"`predictions` needs outputs and targets of one form in all batches: {error}"
            ) from error
        self._held, self._held_bytes = [], 0
        if self._writer is None:
            fs, directory = self._where
            if (name := self._sets[0]) is not None:
                directory = posixpath.join(directory, f"set={quote(name, safe='')}")
                fs.create_dir(directory)
            path = posixpath.join(directory, f"part-{self._rank:05d}.parquet")
            stream = self._open.enter_context(fs.open_output_stream(path))
            writer = pq.ParquetWriter(stream, table.schema.with_metadata(_VERSION))
            self._writer = self._open.enter_context(writer)
        self._writer.write_table(table)
