"""Storing Tune's own files. None of these tests starts a cluster."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem as Disk
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem
from ray.train._internal.storage import _FilesystemSyncer
from ray.tune.execution.experiment_state import _ExperimentCheckpointManager

from ray_syncval._ray.driver.snapshots import store_whole_snapshots, upload_whole_files


class NoRename(Disk):
    def mv(self, *args, **options):
        raise OSError(errno.ENOSYS, "This mount cannot rename")


class NoRenameOrDelete(NoRename):
    def rm(self, *args, **options):
        raise PermissionError("This key may not delete")

    rm_file = _rm = rm


class Full(Disk):
    def _open(self, path, *args, **options):
        super()._open(path, *args, **options).close()
        raise OSError(errno.ENOSPC, "No space left")


class FullAtRename(Disk):
    def mv(self, *args, **options):
        raise OSError(errno.ENOSPC, "No space left")


class Slow(Disk):
    def _open(self, *args, **options):
        time.sleep(0.1)
        return super()._open(*args, **options)


def files_in(directory):
    files = filter(os.path.isfile, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_text() for path in files}


@pytest.fixture
def folders(tmp_path):
    source, stored = tmp_path / "staging", tmp_path / "stored"
    (source / "trial").mkdir(parents=True)
    (source / "state.json").write_text("new")
    (source / "trial" / "empty.csv").touch()
    (source / "trial" / "latest-run").symlink_to("gone")
    stored.mkdir()
    (stored / "state.json").write_text("the old one")
    return source, stored


@pytest.mark.parametrize("fs", [LocalFileSystem(), PyFileSystem(FSSpecHandler(NoRename()))])
def test_every_file_is_stored_and_nothing_else(folders, fs):
    source, stored = folders
    upload_whole_files(str(source), fs, str(stored))
    assert files_in(stored) == {"state.json": "new", "trial/empty.csv": ""}


def test_a_partial_file_that_cannot_be_deleted_stops_no_upload(folders):
    source, stored = folders
    upload_whole_files(str(source), PyFileSystem(FSSpecHandler(NoRenameOrDelete())), str(stored))
    assert files_in(stored).items() > {"state.json": "new", "trial/empty.csv": ""}.items()


@pytest.mark.parametrize("disk", [Full, FullAtRename])
def test_a_full_disk_leaves_the_old_snapshot(folders, disk):
    source, stored = folders
    with pytest.raises(OSError, match="No space"):
        upload_whole_files(str(source), PyFileSystem(FSSpecHandler(disk())), str(stored))
    assert files_in(stored) == {"state.json": "the old one"}


def test_a_reader_that_holds_an_event_file_open_sees_new_events(folders):
    source, stored = folders
    name = "trial/events.out.tfevents.1"
    (source / name).write_text("one")
    upload_whole_files(str(source), LocalFileSystem(), str(stored))
    with (stored / name).open() as reader:
        assert reader.read() == "one"
        (source / name).write_text("one two")
        upload_whole_files(str(source), LocalFileSystem(), str(stored))
        assert reader.read() == " two"


def test_the_snapshot_is_not_rewritten_while_it_is_uploaded(folders):
    source, stored = folders
    fs = PyFileSystem(FSSpecHandler(Slow()))
    storage = SimpleNamespace(
        storage_filesystem=fs,
        syncer=_FilesystemSyncer(fs),
        experiment_driver_staging_path=str(source),
        experiment_fs_path=str(stored),
    )
    (source / "trial" / "latest-run").unlink()
    manager = _ExperimentCheckpointManager(storage=storage, checkpoint_period=0)
    store_whole_snapshots(manager)
    stored_at_each_save = []

    def save():
        stored_at_each_save.append((stored / "state.json").read_text())
        (source / "state.json").write_text(f"save {len(stored_at_each_save)}")

    manager.sync_up_experiment_state(save)
    manager.sync_up_experiment_state(save)
    manager.sync_up_experiment_state(save, force=True, wait=True)
    assert stored_at_each_save[0] == "the old one" and stored_at_each_save[1] == "save 1"
    assert (stored / "state.json").read_text() == f"save {len(stored_at_each_save)}"
