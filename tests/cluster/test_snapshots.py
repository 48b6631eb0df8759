"""Storing Tune's own files. None of these tests starts a cluster."""

import errno
import os

import pytest
from fsspec.implementations.local import LocalFileSystem as Disk
from pyarrow.fs import FSSpecHandler, LocalFileSystem, PyFileSystem

from ray_syncval._ray.snapshots import upload_whole_files


class NoRename(Disk):
    def mv(self, *args, **options):
        raise OSError(errno.ENOSYS, "This mount cannot rename")


class Full(Disk):
    def _open(self, path, *args, **options):
        super()._open(path, *args, **options).close()
        raise OSError(errno.ENOSPC, "No space left")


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


def test_a_full_disk_leaves_the_old_snapshot(folders):
    source, stored = folders
    with pytest.raises(OSError, match="No space"):
        upload_whole_files(str(source), PyFileSystem(FSSpecHandler(Full())), str(stored))
    assert files_in(stored) == {"state.json": "the old one"}
