"""Stores Tune's snapshot and logs so that a kill or a full disk cannot leave half a file.

Tune copies them over the old ones, and a restore that finds half a snapshot starts the sweep anew.
An object store shows only whole objects, so this is for disks and network mounts.
"""

import copy
import os
import posixpath
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyarrow.fs import FileSystem
from ray.train._internal.storage import _FilesystemSyncer

from ray_syncval import _storage


class _WholeFileSyncer(_FilesystemSyncer):
    def _sync_up_command(
        self, local_path: str, uri: str, exclude: list[Any] | None = None
    ) -> tuple[Callable[..., Any], dict[str, Any]]:
        return upload_whole_files, {"source": local_path, "fs": self.storage_filesystem, "to": uri}


def upload_whole_files(source: str, fs: FileSystem, to: str) -> None:
    # In the experiment's own directory, where none of Tune's patterns match it.
    partial = posixpath.join(to, f".syncval_upload_{uuid.uuid4().hex}")
    try:
        for directory, _, names in os.walk(source, followlinks=True):
            target = posixpath.normpath(posixpath.join(to, os.path.relpath(directory, source)))
            fs.create_dir(target)
            for name in names:
                if _copy(Path(directory, name), fs, partial):
                    _replace(fs, partial, posixpath.join(target, name))
    finally:
        _storage.delete(fs, partial)


def _copy(file: Path, fs: FileSystem, path: str) -> bool:
    """Returns False for a link that leads nowhere, a socket, or a file that has just gone."""
    try:
        if not file.is_file():
            return False
        with file.open("rb") as data, fs.open_output_stream(path) as stream:
            stream.upload(data)
    except FileNotFoundError:
        if file.exists():
            raise
        return False
    return True


def _replace(fs: FileSystem, partial: str, path: str) -> None:
    try:
        fs.move(partial, path)
    except OSError:  # A mounted bucket may have no rename, and shows only whole objects anyway.
        fs.copy_file(partial, path)
        fs.delete_file(partial)


def store_whole_snapshots(controller: Any) -> None:
    """Safe to repeat, as it must be: a restore gives the controller a new manager."""
    manager = controller._checkpoint_manager
    storage = manager._storage
    if storage is controller._storage and storage.storage_filesystem.type_name == "local":
        # A copy, since the controller's own is pickled, and no snapshot should name our class.
        manager._storage = copy.copy(storage)
        manager._storage.syncer = _WholeFileSyncer(
            storage.storage_filesystem,
            sync_period=storage.syncer.sync_period,
            sync_timeout=storage.syncer.sync_timeout,
        )


def is_uploading(controller: Any) -> bool:
    return bool(controller._checkpoint_manager._storage.syncer._should_continue_existing_sync())
