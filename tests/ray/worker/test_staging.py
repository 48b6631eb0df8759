"""Files that are taken for an upload keep their bytes, whatever the loop does next."""

import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from ray_syncval._ray.worker.staging import clear_staged, stage


@pytest.fixture
def source(tmp_path, monkeypatch):
    for name in ("temporary", "my checkpoint/empty", "my checkpoint/sub"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    (tmp_path / "my checkpoint/sub/modèle.pt").write_text("old")
    return tmp_path / "my checkpoint"


def test_a_directory_that_stays_is_copied(source):
    staged = stage(str(source), ["empty/", "sub/modèle.pt"], "node", move=False)
    (source / "sub/modèle.pt").write_text("new")
    assert Path(staged, "sub/modèle.pt").read_text() == "old"
    assert Path(staged, "empty").is_dir()


def test_a_directory_that_goes_is_moved_without_a_copy(source):
    inode = (source / "sub/modèle.pt").stat().st_ino
    staged = stage(f"{source}/", ["sub/modèle.pt"], "node", move=True)
    assert Path(staged, "sub/modèle.pt").stat().st_ino == inode
    assert not source.exists()


@pytest.mark.parametrize("way", ["hard link", "link", "linked folder", "linked root"])
def test_a_file_with_another_name_is_copied(source, tmp_path, way):
    (tmp_path / "live").mkdir()
    (live := tmp_path / "live" / "weights").write_text("old")
    path = "weights"
    if way == "linked root":
        (source := tmp_path / "latest").symlink_to(live.parent)
    elif way == "linked folder":
        (source / "folder").symlink_to(live.parent)
        path = "folder/weights"
    else:
        (os.link if way == "hard link" else os.symlink)(live, source / path)
    staged = stage(str(source), [path], "node", move=True)
    live.write_text("new")
    assert Path(staged, path).read_text() == "old"


def test_without_room_nothing_is_touched(source, tmp_path, monkeypatch):
    (source / "link").symlink_to(source / "sub/modèle.pt")
    monkeypatch.setattr(shutil, "copyfile", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    assert stage(str(source), ["sub/modèle.pt", "link"], "node", move=True) is None
    assert (source / "sub/modèle.pt").read_text() == "old"
    assert not list((tmp_path / "temporary").iterdir())


def test_only_files_that_nobody_will_upload_are_cleared(source, monkeypatch):
    def staged_by(pid, node):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: pid)
            return Path(stage(str(source), ["sub/modèle.pt"], node, move=False))

    with subprocess.Popen(["true"]) as ended:
        pass
    living, elsewhere = staged_by(os.getppid(), "node"), staged_by(ended.pid, "other")
    killed = staged_by(ended.pid, "node")
    own = staged_by(os.getpid(), "node")
    assert not killed.exists()
    clear_staged("node")
    assert set(own.parent.iterdir()) == {living, elsewhere}
