"""Stores the files that the ranks report as one checkpoint, each file once."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence

from pyarrow.fs import FileSelector, FileSystem, FileType

_CHUNK_BYTES = 64 * 2**20
_NAME = re.compile(r"checkpoint_(\d{6,})_[0-9a-f]{8}(_.*)?")


def directory_name(index: int, attempt: str, label: str | None) -> str:
    """A name that no other report of the trial has had.

    After a crash Tune goes back to an earlier index, so an index alone would overwrite a
    checkpoint whose score is on record.
    """
    name = f"checkpoint_{index:06d}_{attempt[:8]}"
    return f"{name}_{label.replace('/', '_')}" if label else name


def index_of(name: str) -> int | None:
    """The index in a name from `directory_name`, or None for any other name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def rays_index_of(name: str) -> int | None:
    """The index in a name that Tune gave to a checkpoint of another trainable, or None."""
    match = re.fullmatch(r"checkpoint_(\d+)", name)
    return int(match[1]) if match else None


def contents(fs: FileSystem, root: str) -> list[str]:
    """Everything under `root`, as relative paths. Those of directories end in a slash."""
    info = fs.get_file_info(root)
    if info.type != FileType.Directory:
        raise FileNotFoundError(f"The checkpoint {root!r} is not a directory that exists.")
    return [
        posixpath.relpath(entry.path, info.path) + ("/" if entry.type == FileType.Directory else "")
        for entry in fs.get_file_info(FileSelector(root, recursive=True))
    ]


def owned_by(rank: int, listings: Sequence[Iterable[str] | None]) -> list[str]:
    """What `rank` uploads: of two files with one name, the lower rank's is kept."""
    taken = {path for listing in listings[:rank] for path in listing or ()}
    return sorted(path for path in listings[rank] or () if path not in taken)


def upload(
    source_fs: FileSystem,
    source: str,
    paths: Sequence[str],
    fs: FileSystem,
    destination: str,
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Copy `paths`, and call `progress` after each chunk."""
    if source == destination and source_fs.equals(fs):
        return  # Written in place. A copy onto itself would empty the file.
    for directory in sorted({"", *map(posixpath.dirname, paths)}):
        fs.create_dir(posixpath.join(destination, directory).rstrip("/"))
    for path in paths:
        if not path.endswith("/"):
            with (
                source_fs.open_input_stream(posixpath.join(source, path), None) as data,
                fs.open_output_stream(posixpath.join(destination, path), None) as stream,
            ):
                while chunk := data.read_buffer(_CHUNK_BYTES):
                    if stream.tell():  # An object store's stream would queue the whole file.
                        stream.flush()
                        progress()
                    stream.write(chunk)
            progress()
