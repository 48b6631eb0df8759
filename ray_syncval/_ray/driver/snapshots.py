"""Stores Tune's snapshot and logs so that a kill or a full disk cannot leave half a file.

A restore that finds half a snapshot starts the sweep anew. Tune can store one in two ways: it
rewrites its local copy while that is being uploaded, and it copies over the stored one. An object
store shows only whole objects, so the second matters for disks and network mounts.
"""

from __future__ import annotations

import copy
import errno
import os
import posixpath
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pyarrow.fs import FileSystem

from ray_syncval._base import storage

if TYPE_CHECKING:
    from ray.tune.execution.experiment_state import _ExperimentCheckpointManager

PARTIAL_PREFIX = ".syncval_upload_"


def upload_whole_files(source: str, fs: FileSystem, to: str) -> None:
    # In the experiment's own directory, where none of Tune's patterns match it.
    partial = posixpath.join(to, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        for directory, _, names in os.walk(source, followlinks=True):
            target = posixpath.normpath(posixpath.join(to, os.path.relpath(directory, source)))
            fs.create_dir(target)
            for name in names:
                file, path = Path(directory, name), posixpath.join(target, name)
                if "tfevents" in name:  # A running TensorBoard would go on reading the old file.
                    _copy(file, fs, path)
                elif _copy(file, fs, partial):
                    _replace(fs, partial, path)
    finally:
        storage.discard(fs, partial)


def _copy(file: Path, fs: FileSystem, path: str) -> bool:
    """Returns False for a link that leads nowhere, a socket, or a file that has just gone."""
    try:
        if not file.is_file():
            return False
        with file.open("rb") as data, fs.open_output_stream(path, compression=None) as stream:
            stream.upload(data)
    except FileNotFoundError:
        if file.exists():
            raise
        return False
    return True


def _replace(fs: FileSystem, partial: str, path: str) -> None:
    try:
        fs.move(partial, path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        # A mounted bucket may have no rename, and shows only whole objects anyway.
        fs.copy_file(partial, path)


def store_whole_snapshots(
    manager: _ExperimentCheckpointManager,
    around_save: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Change the experiment checkpoint manager of one sweep's controller."""
    shared = manager._storage
    assert shared is not None
    if shared.storage_filesystem.type_name == "local":
        # Copies, since the controller's own is pickled, and no snapshot should name our code.
        manager._storage = own = copy.copy(shared)
        own.syncer = syncer = cast(Any, copy.copy(shared.syncer))
        syncer._sync_up_command = lambda local_path, uri, exclude=None: (
            upload_whole_files,
            {"source": local_path, "fs": shared.storage_filesystem, "to": uri},
        )
    save = manager.sync_up_experiment_state

    def save_between_uploads(
        save_fn: Callable[[], None], force: bool = False, wait: bool = False
    ) -> None:
        while is_uploading(manager):  # Ray gives up on an upload after `sync_timeout`.
            if not force:
                return
            time.sleep(0.002)

        def save_inside() -> None:
            with around_save():
                save_fn()

        save(save_inside, force=force, wait=wait)

    manager.sync_up_experiment_state = save_between_uploads  # type: ignore[method-assign]


def is_uploading(manager: _ExperimentCheckpointManager) -> bool:
    syncer: Any = manager._storage and manager._storage.syncer
    return bool(syncer._should_continue_existing_sync())
