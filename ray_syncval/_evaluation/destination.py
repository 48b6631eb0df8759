"""The directory of the predictions, which no Parquet reader accepts until they are whole."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import logger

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
