"""Copying a checkpoint's files."""

import gzip

from pyarrow.fs import LocalFileSystem

from ray_syncval._results import checkpoint_files as files


def test_files_arrive_byte_for_byte_with_progress_for_each_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 100)
    source, stored, fs, steps = tmp_path / "source", tmp_path / "stored", LocalFileSystem(), []
    content = {"a.pt": bytes(range(250)), "b.gz": gzip.compress(b"text"), "empty": b""}
    source.mkdir()
    for name, data in content.items():
        (source / name).write_bytes(data)
    files.upload(fs, str(source), sorted(content), fs, str(stored), lambda: steps.append(1))
    assert {path.name: path.read_bytes() for path in stored.iterdir()} == content
    assert len(steps) == 3 + 1 + 1
