"""A disk that is as slow as a network, for one kind of file."""

import io
import time
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FileSystem, FSSpecHandler, PyFileSystem

from benchmarks.trials.experiment import STORAGE_BYTES_PER_S


class _SlowFile(io.FileIO):
    """Keeps only the size, so that the benchmark needs no gigabytes of disk."""

    def write(self, data: Any) -> int:
        time.sleep(len(data) / STORAGE_BYTES_PER_S)
        self.truncate(self.seek(len(data), io.SEEK_CUR))
        return len(data)


class _SlowDisk(LocalFileSystem):
    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if "w" in mode and path.endswith("ballast"):
            return _SlowFile(path, "w")
        return super()._open(path, mode, **options)


def slow_storage() -> FileSystem:
    return PyFileSystem(FSSpecHandler(_SlowDisk()))
