"""Streams the rows of a pass into Parquet files, which no reader accepts until they are whole."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSystem, FileType, LocalFileSystem
from torch import Tensor

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import logger
from ray_syncval._data.share import Share
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._tensors.batches import leaves, plain, widened

# Not Parquet, so a reader fails on it. Unlike a rename, that works on object stores too.
_INCOMPLETE = "incomplete.parquet"


class Destination(NamedTuple):
    fs: FileSystem
    path: str

    def require_shared(self) -> None:
        try:
            storage.require_marker(self.fs, posixpath.join(self.path, _INCOMPLETE))
        except SetupError:
            raise SetupError(
                f"Its node does not share {self.path!r} with the caller. Give `predictions` a "
                "path that every node mounts, or a URI such as s3://bucket/predictions."
            ) from None


@contextmanager
def claimed(given: str | os.PathLike[str]) -> Iterator[Destination]:
    """A new or empty directory to write to. If the block fails, what it wrote is removed."""
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given)):
        raise SetupError(f"`predictions` takes the path or URI of a directory, not {given!r}.")
    if "://" in text:
        fs, path = FileSystem.from_uri(text)
    else:
        fs, path = LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    path = path.rstrip("/")
    kind = fs.get_file_info(path).type
    if kind == FileType.File or storage.names_in(fs, path):
        raise SetupError(f"`predictions` would overwrite {text!r}. Delete it, or name a new path.")
    marker = posixpath.join(path, _INCOMPLETE)
    storage.write(fs, marker, b"`evaluate` is still writing these predictions, or it was killed.\n")
    try:
        yield Destination(fs, path)
    except BaseException:
        names = [name for name in storage.names_in(fs, path) if name.startswith(("part-", "set="))]
        if not any(storage.discard(fs, posixpath.join(path, name)) for name in names):
            alone = kind == FileType.NotFound and storage.names_in(fs, path) == [_INCOMPLETE]
            storage.discard(fs, path if alone else marker)
        raise
    if error := storage.discard(fs, marker):
        logger.warning(
            "The predictions are whole, but %s could not be deleted: %s. Delete it to read them.",
            marker,
            error,
        )


def count_rows(*values: Any) -> int:
    """The rows of a batch that has no indices, by the first of the values that shows them."""
    for value in values:
        if isinstance(value, list) and not all(map(_is_array, value)):
            return len(value)
        if (first := next(filter(_is_array, leaves(value)), None)) is not None:
            return len(first)
    raise SetupError("`predictions` needs an output or a target with one entry for each row.")


def column(name: str, value: Any, rows: int) -> pa.Array:
    """Tensors become lists, and dicts and tuples structs. A batch's scalar is left out."""
    if (found := _column(value, rows)) is not None:
        return found
    if not any(map(_is_array, leaves(value))) and not isinstance(value, list):
        return pa.nulls(rows)
    raise SetupError(
        f"`predictions` has one line for each row, but the {name} of a batch of {rows} rows does "
        "not have that length. Have `step` return it with the rows first, and reshape it for a "
        "metric in a pair (metric, lambda output, target: ...)."
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _column(value: Any, rows: int) -> pa.Array | None:
    if _is_array(value):
        return _nested(value) if len(value) == rows else None
    if isinstance(value, list | tuple) and value:
        if all(_is_array(item) and len(item) == rows for item in value):
            value = dict(enumerate(value))
        elif len(value) == rows and (isinstance(value, list) or isinstance(value[0], str)):
            return pa.array(plain(list(value)))
        else:
            value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return None
    fields = {str(k): c for k, item in value.items() if (c := _column(item, rows)) is not None}
    return pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else None


def _nested(values: Any) -> pa.Array:
    """Lists of no fixed length, as padding differs between batches."""
    if isinstance(values, Tensor):
        values = widened(values).detach().cpu().numpy()
    result = pa.array(values.flatten())  # A copy: the model may write to its output again.
    for depth in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:depth]) + 1) * values.shape[depth]
        result = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), result)
    return result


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
