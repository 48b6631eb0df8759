"""Streams the rows of a pass into Parquet files, which no reader accepts until they are whole."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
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
from ray_syncval._base.warn import warn
from ray_syncval._data.share import Share
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition, StepTrace
from ray_syncval._metrics.columns import (
    COLUMN,
    ROWLESS,
    Column,
    Form,
    Readings,
    Split,
    Splitter,
    check_guesses,
    copied,
    guess_caveats,
)
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._tensors.batches import Path, children, contents, leaves, plain, to_host, widened

# Not Parquet, so a reader fails on it. Unlike a rename, that works on object stores too.
_INCOMPLETE = "incomplete.parquet"


class Destination(NamedTuple):
    fs: FileSystem
    path: str
    name: str  # For the caller: the absolute path, or the URI.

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
        yield Destination(fs, path, text if "://" in text else path)
    except BaseException:
        names = [name for name in storage.names_in(fs, path) if name.startswith(("part-", "set="))]
        if not any(storage.discard(fs, posixpath.join(path, name)) for name in names):
            alone = kind == FileType.NotFound and storage.names_in(fs, path) == [_INCOMPLETE]
            storage.discard(fs, path if alone else marker)
        raise
    if error := storage.discard(fs, marker):
        warn(
            f"The predictions are whole, but {marker} could not be deleted: {error}. Delete it to "
            "read them."
        )


_VERSION = {b"ray_syncval.predictions": b"1"}
_GROUP_BYTES = 16 * 2**20
_GROUP_BATCHES = 1024
_ROWS_FIRST = (
    "`predictions` has one line for each row, but the {} of a batch of {} rows does not have that "
    "length. Have `step` return it as tensors with the rows first, and reshape it for a metric in "
    "a pair (metric, lambda output, target: ...)."
)
_LEFT_OUT = (
    "`predictions` leaves out {}, for not having one entry for each row in every batch. To keep "
    "what is concatenated over a batch, have `step` split it into a list with one item a row."
)


class PredictionWriter:
    """A `PassObserver`. It holds one row group at most."""

    def __init__(self, where: Destination, rank: int, sets: Iterable[str | None]) -> None:
        self._where = where
        self._rank = rank
        self._sets = sorted(sets, key=str)  # The order of a pass.
        self._open = ExitStack()

    def start(self, scorer: Scorer, share: Share) -> None:
        self._where.require_shared()
        scorer.follows_rows = True
        self._splitter = Splitter(strict=False)
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._steps: set[StepTrace | None] = set()
        # Each part's path, with whether it had the length of a batch. One may have it by chance.
        self._fits: set[tuple[Path, bool]] = set()
        # A file has one schema, so a batch with a new key or a wider type begins another.
        self._files: list[tuple[str, pa.Schema]] = []
        self._scores: dict[str, tuple[Tensor, Tensor]] = {}
        self._names = [n for n in scorer.names() if scorer.observe_rows(n, partial(self._note, n))]
        taken = {"index", "output", "target", "set", *(f"{name}_weight" for name in self._names)}
        if clash := taken.intersection(self._names):
            raise SetupError(f"`predictions` has a column {min(clash)!r}. Rename that metric.")

    def _note(self, name: str, totals: Tensor, weights: Tensor) -> None:
        self._scores[name] = copied((totals, weights))

    def batch(self, position: BatchPosition, output: Any, target: Any) -> None:
        # A target may be the whole batch, of any type. An output must never be stored as null.
        given = {"output": contents(output), "target": leaves(target)}
        arrays = [name for name, parts in given.items() if any(map(_is_array, parts))]
        self._steps.add(position.step)
        tag, self._scores = (position, self._scores, arrays), {}
        for each in self._splitter.split(
            tag, ((output, target), {}), position.asked, position.squares
        ):
            self._hold(each)
        if self._held_bytes >= _GROUP_BYTES or len(self._held) >= _GROUP_BATCHES:
            self._flush(self._schema())

    def _hold(self, batch: Split) -> None:
        (position, scores, arrays), count = batch.tag, batch.rows
        if count > (position.asked or count):
            raise SetupError(_ROWS_FIRST.format("output", position.asked))
        columns, parts = {"index": _index(position, count)}, iter(batch.columns)
        for name, form in zip(("output", "target"), batch.form.parts[0].parts, strict=True):
            if (column := self._arrow(form, parts, (name,))) is None and name in arrays:
                raise SetupError(_ROWS_FIRST.format(name, count))
            columns[name] = pa.nulls(count) if column is None else column
        for name in self._names:
            score = weight = pa.nulls(count, pa.float64())
            length = len(scores[name][0]) if name in scores else None
            if length not in (None, 1):  # One value may be the whole batch's.
                self._fits |= {((each,), length == count) for each in (name, f"{name}_weight")}
            if length == count:
                totals, weights = to_host(scores[name])
                score = pa.array((totals / weights).numpy(), mask=(weights == 0).numpy())
                weight = _nested(weights)
            columns |= {name: score, f"{name}_weight": weight}
        self._held.append(pa.table(columns))
        self._held_bytes += self._held[-1].nbytes

    def _arrow(self, form: Form, columns: Iterator[Column], path: Path) -> pa.Array | None:
        """Tensors become lists, and containers structs. None for a part without rows."""
        if form in (COLUMN, ROWLESS):
            self._fits.add((path, form == COLUMN))
        if form == COLUMN:
            return _stored(next(columns), path)
        parts = zip(map(str, form.keys), form.parts, strict=True)
        found = {key: self._arrow(part, columns, (*path, key)) for key, part in parts}
        fields = {key: column for key, column in found.items() if column is not None}
        return pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else None

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        """Read waiting batches as any rank's were read, and give all files one schema."""
        for readings, steps in exchange.all_gather(lambda: (self._splitter.readings, self._steps)):
            self._splitter.readings.known.update(readings.known)
            self._steps = self._steps | steps

        def own_schema() -> tuple[pa.Schema, Readings, set[tuple[Path, bool]]]:
            for each in self._splitter.rest():
                self._hold(each)
            return self._schema(), self._splitter.readings, self._fits

        schemas, readings, fits = zip(*exchange.all_gather(own_schema), strict=True)
        check_guesses(readings)
        for each in guess_caveats(readings) if exchange.rank == 0 else ():
            warn(f"`predictions`: {each.message}", each.name)
        self._fits = set().union(*fits)
        misfits = (path for path, fits in self._fits if not fits)
        lost = sorted(".".join(path) for path in misfits if path[1:] or (path, True) in self._fits)
        if lost and exchange.rank == 0:
            warn(_LEFT_OUT.format(", ".join(lost)), "unclear-rows")
        exchange.all_gather(lambda: self._complete(_unified(schemas, self._fits)))
        self._sets.remove(name)

    def close(self) -> None:
        """After a failure, let go of the file."""
        with suppress(OSError):
            self._open.close()

    def _schema(self) -> pa.Schema:
        check_guesses([self._splitter.readings])
        schemas = [schema for _, schema in self._files] + [t.schema for t in self._held]
        return _unified(schemas, self._fits)

    def _complete(self, schema: pa.Schema) -> None:
        if schema.names and not _keeps_indices([each for each in self._steps if each]):
            schema = schema.set(0, pa.field("index", pa.null()))
        self._flush(schema)
        fs = self._where.fs
        for path in [path for path, own in self._files if own != schema]:
            self._begin_file(schema)
            with fs.open_input_file(path) as stream:
                source = pq.ParquetFile(stream)
                for group in range(source.num_row_groups):
                    self._writer.write_table(_conformed(source.read_row_group(group), schema))
            storage.delete(fs, path)
        self._open.close()

    def _flush(self, schema: pa.Schema) -> None:
        if self._held:
            table = pa.concat_tables(_conformed(each, schema) for each in self._held)
            self._held, self._held_bytes = [], 0
            self._begin_file(schema)
            self._writer.write_table(table)

    def _begin_file(self, schema: pa.Schema) -> None:
        """Unless the open one has that schema."""
        if self._files and self._files[-1][1] == schema:
            return
        self._open.close()
        fs, directory, _ = self._where
        if (name := self._sets[0]) is not None:
            directory = posixpath.join(directory, f"set={quote(name, safe='')}")
            fs.create_dir(directory)
        number = f"-{len(self._files)}" if self._files else ""
        path = posixpath.join(directory, f"part-{self._rank:05d}{number}.parquet")
        stream = self._open.enter_context(fs.open_output_stream(path))
        writer = pq.ParquetWriter(stream, schema.with_metadata(_VERSION))
        self._writer = self._open.enter_context(writer)
        self._files.append((path, schema))


def _index(position: BatchPosition, count: int) -> pa.Array:
    """Each row's index, or null where it is not known for certain."""
    if position.rows is None or position.is_shuffled or len(position.rows) != count:
        return pa.nulls(count, pa.int64() if position.rows is None else pa.null())
    indices = pa.array([plain(row) for row in position.rows])
    if position.trace is None:
        return indices
    return indices.take(pa.array(np.arange(count), mask=~np.array(position.trace.proven)))


def _keeps_indices(steps: list[StepTrace]) -> bool:
    """Rows with equal targets are known to be in place only if others show that none is moved."""
    if not all(each.copied for each in steps):
        return not any(each.moved and each.proven for each in steps)
    keeps_order = any(each.telling for each in steps) and not any(each.moved for each in steps)
    return keeps_order or all(each.proven for each in steps)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _without(fields: Iterable[pa.Field], lost: set[Path], path: Path = ()) -> Iterator[pa.Field]:
    """Parts of structs are left out, and whole columns become null."""
    for field in fields:
        own = (*path, field.name)
        if own not in lost and not pa.types.is_struct(field.type):
            yield field
        elif own not in lost and (kept := list(_without(field.type, lost, own))):
            yield field.with_type(pa.struct(kept))
        elif not path:
            yield field.with_type(pa.null())


def _stored(column: Column, path: Path) -> pa.Array:
    try:
        is_objects = isinstance(column, list) or column.dtype == object
        return pa.array(map(_cell, column)) if is_objects else _nested(column)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise SetupError(
            f"`predictions` cannot store {'.'.join(path)}: {error}. Have `step` return it as "
            "tensors, numbers or strings, of one form in all rows, or leave it out."
        ) from error


def _cell(row: Any) -> Any:
    """One row as plain values. Arrow's lists have one type, so a mixed tuple becomes a struct."""
    if isinstance(row, Enum):
        return _cell(row.value)
    if isinstance(row, set | frozenset) or (isinstance(row, np.ndarray) and row.dtype == object):
        row = list(row)
    if (items := children(row)) is None:
        return os.fspath(row) if isinstance(row, os.PathLike) else plain(row)
    cells = {str(key): _cell(item) for key, item in items}
    kinds = {float if type(cell) is int else type(cell) for cell in cells.values()} - {type(None)}
    if isinstance(row, list | tuple) and len(kinds) <= 1:
        return list(cells.values())
    return cells or None


def _nested(values: Any) -> pa.Array:
    """Lists of no fixed length, as padding differs between batches."""
    if isinstance(values, Tensor):
        values = widened(values).detach().cpu().numpy()
    result = pa.array(values.flatten())  # A copy: the model may write to its output again.
    for depth in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:depth]) + 1) * values.shape[depth]
        result = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), result)
    return result


def _unified(schemas: Iterable[pa.Schema], fits: set[tuple[Path, bool]]) -> pa.Schema:
    """The widest types of these, and all the keys but those that had rows only in some batches."""
    if lost := {path for path, fit in fits if fit and (path, False) in fits}:
        schemas = [pa.schema(_without(each, lost)) for each in schemas]
    try:
        return pa.unify_schemas([pa.schema([]), *schemas], promote_options="permissive")
    except pa.ArrowException as error:
        raise SetupError(
            f"`predictions` needs outputs and targets of one form in all batches: {error}. Have "
            "`step` return tensors with the rows first, or lists with one item a row."
        ) from error


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def cast(column: pa.ChunkedArray, kind: pa.DataType) -> Any:
        if kind == pa.null():
            return pa.nulls(len(column))
        # Through Python's values, since older versions of Arrow cannot add a field to a struct.
        return column if column.type == kind else pa.array(column.to_pylist(), kind)

    return pa.Table.from_arrays(list(map(cast, table.columns, schema.types)), schema=schema)
