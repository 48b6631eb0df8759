"""Small operations on a pyarrow filesystem, through which all storage access goes."""

import posixpath
import time
import uuid
from contextlib import suppress

from pyarrow.fs import FileSelector, FileSystem, FileType

from ray_syncval._base.errors import SetupError

MARKER_PREFIX = ".syncval_storage_check_"
_MARKER_VERSION = b"1\n"
# Network filesystems may take a moment to show a new file.
_MARKER_PATIENCE_S = 5.0


def exists(fs: FileSystem, path: str) -> bool:
    return bool(fs.get_file_info(path).type != FileType.NotFound)


def names_in(fs: FileSystem, directory: str) -> list[str]:
    try:
        found = fs.get_file_info(FileSelector(directory, allow_not_found=True))
    except FileNotFoundError:
        return []
    return sorted(posixpath.basename(info.path.rstrip("/")) for info in found)


def read(fs: FileSystem, path: str) -> bytes:
    with fs.open_input_stream(path) as stream:
        return bytes(stream.readall())


def write(fs: FileSystem, path: str, data: bytes) -> None:
    fs.create_dir(posixpath.dirname(path))
    with fs.open_output_stream(path) as stream:
        stream.write(data)


def delete(fs: FileSystem, path: str) -> None:
    """Delete a file or a directory, if it is there."""
    with suppress(FileNotFoundError):
        kind = fs.get_file_info(path).type
        if kind == FileType.Directory:
            fs.delete_dir(path)
        elif kind != FileType.NotFound:
            fs.delete_file(path)


def discard(fs: FileSystem, path: str) -> Exception | None:
    """Delete what is no longer needed. A failure is returned, since it must not cost a result."""
    try:
        delete(fs, path)
    except Exception as error:  # A filesystem from fsspec raises its client's own errors.
        return error
    return None


def new_marker_name() -> str:
    return MARKER_PREFIX + uuid.uuid4().hex


def write_marker(fs: FileSystem, path: str) -> None:
    write(fs, path, _MARKER_VERSION)


def require_marker(fs: FileSystem, path: str) -> None:
    """Refuse to train on a node from which the driver could not read the checkpoints."""
    deadline = time.monotonic() + _MARKER_PATIENCE_S
    while not exists(fs, path):
        if time.monotonic() > deadline:
            raise SetupError(
                f"Its node does not share the storage path {posixpath.dirname(path)!r} with the "
                "driver, so checkpoints would be lost. Set RunConfig(storage_path=...) to a "
                "filesystem that every node mounts, such as NFS, or to a URI such as s3://bucket/runs."
            )
        time.sleep(0.25)
