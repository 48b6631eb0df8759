"""The row sums of a trial's reports, as Parquet in its directory.

A file holds a run of reports from one start of the workers. With each report it is written anew
under another name and the old one is deleted, so a reader always finds a whole one, and a long
trial leaves few files.
"""

import posixpath
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError
from ray_syncval._results.intervals import BUCKETS, RowSums

VERSION = 2
_DIRECTORY = "syncval"
_FILE = re.compile(r"rows-(\d+-[0-9a-f]+-\d+)-(\d+)\.parquet")
# A file is closed once it holds this many reports, or this many scores with sums.
_MOST_REPORTS = 32
_MOST_SUMS = 64
_SUMS = pa.list_(pa.float64())
_SCHEMA = pa.schema(
    {
        "checkpoint": pa.string(),
        "metric": pa.string(),
        "score": pa.float64(),
        "why_not": pa.string(),
        "rows": pa.int64(),
        "data": pa.string(),
        "target_shape": pa.string(),
        "target_checksum": pa.string(),
        "coarse": pa.bool_(),  # Version 1 lacks it.
        "totals": _SUMS,
        "weights": _SUMS,
    },
    metadata={"version": str(VERSION)},
)


class StoredScore(NamedTuple):
    """One number of one report."""

    checkpoint: str | None  # The name of the report's checkpoint, if we stored one.
    metric: str
    score: float
    sums: RowSums | str  # Or why there are none.


class RowWriter:
    """Writes the files of one start of a run's workers."""

    def __init__(self, fs: FileSystem, directory: str) -> None:
        self._fs = fs
        start = f"{time.time_ns() // 10**6}-{uuid.uuid4().hex[:8]}"
        self._stem = posixpath.join(directory, _DIRECTORY, f"rows-{start}")
        self._open: list[StoredScore] = []
        self._path: str | None = None
        self._first = self._count = 0

    def write(self, reports: Sequence[Sequence[StoredScore]]) -> None:
        """Add reports. If this fails, the next call tries them again, while there is room."""
        self._open += [score for report in reports for score in report]
        self._count += len(reports)
        path = f"{self._stem}-{self._first:06d}-{self._count:06d}.parquet"
        try:
            storage.write(self._fs, path, _encode(self._open))
            older, self._path = self._path, path
            if older is not None:
                storage.discard(self._fs, older)
        finally:
            sums = sum(isinstance(each.sums, RowSums) for each in self._open)
            if self._count - self._first >= _MOST_REPORTS or sums >= _MOST_SUMS:
                self._open, self._path, self._first = [], None, self._count


def _encode(scores: Sequence[StoredScore]) -> bytes:
    lines = []
    for checkpoint, metric, score, sums in scores:
        line: dict[str, Any] = {"checkpoint": checkpoint, "metric": metric, "score": score}
        if isinstance(sums, str):
            line["why_not"] = sums
        else:
            line.update(rows=sums.rows, data=sums.data, totals=sums.totals, weights=sums.weights)
            line["coarse"] = sums.coarse
            line["target_shape"], line["target_checksum"] = sums.targets or (None, None)
        lines.append(line)
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(lines, _SCHEMA)
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


class StoredRows(NamedTuple):
    scores: list[StoredScore]  # Of one metric, in the order of their reports.
    metrics: set[str]  # All those that have sums.


def read_rows(fs: FileSystem, directory: str, metric: str) -> StoredRows:
    root = posixpath.join(directory, _DIRECTORY)
    names = storage.names_in(fs, root)
    runs: dict[str, list[str]] = {}
    for match in filter(None, map(_FILE.fullmatch, names)):
        runs.setdefault(match[1], []).append(posixpath.join(root, match[0]))
    found = StoredRows([], set())
    for paths in runs.values():
        try:
            table = _newest_whole(fs, paths)
        except FileNotFoundError:
            if storage.names_in(fs, root) == names:
                raise
            return read_rows(fs, directory, metric)  # A running trial has just replaced it.
        if table is not None:
            _decode(table, metric, found)
    return found


def _newest_whole(fs: FileSystem, paths: Sequence[str]) -> pa.Table | None:
    for path in reversed(paths):
        data = storage.read(fs, path)
        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        except (pa.ArrowInvalid, OSError):  # Cut short by a kill, or being written.
            continue
        if (version := int(table.schema.metadata[b"version"])) > VERSION:
            raise SyncValError(
                f"{path} has format version {version}, and this ray_syncval reads up to "
                f"{VERSION}. Upgrade ray-syncval."
            )
        return table
    return None


def _decode(table: pa.Table, metric: str, found: StoredRows) -> None:
    totals, weights = (
        table[name].combine_chunks().flatten().to_numpy().reshape(-1, BUCKETS)
        for name in ("totals", "weights")
    )
    at, last = -1, np.empty(0)
    for line in table.drop_columns(["totals", "weights"]).to_pylist():
        sums = line["why_not"]
        if sums is None:
            at += 1
            found.metrics.add(line["metric"])
        if line["metric"] != metric:
            continue
        if sums is None:
            # Copies, so that the other metrics are freed. Equal weights are held once.
            last = last if np.array_equal(last, weights[at]) else weights[at].copy()
            targets = line["target_shape"] and (line["target_shape"], line["target_checksum"])
            facts = line["rows"], line["data"], targets, line.get("coarse", False)
            sums = RowSums(totals[at].copy(), last, *facts)
        found.scores.append(StoredScore(line["checkpoint"], metric, line["score"], sums))
