"""Takes a checkpoint's files out of the loop's reach, for an upload in the background."""

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def stage(source: str, paths: Sequence[str], node: str, *, move: bool) -> str | None:
    """A new directory with those of `source`'s files, or None if there is no room for one.

    With `move`, `source` is deleted, and files on the disk of the temporary directory are not
    copied. Paths that end in a slash are directories. A process has one such directory at a time.
    """
    staged = None
    try:
        clear_staged(node)
        staged = tempfile.mkdtemp(prefix=f"{_prefix(node)}{os.getpid()}-")
        root = Path(source).resolve()
        # Deleting a link to a directory leaves its files where the loop can write to them.
        links = move and not os.path.islink(source.rstrip("/"))
        for path in paths:
            target = Path(staged, path)
            (target if path.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
            if not path.endswith("/") and not (links and _link(root / path, target)):
                shutil.copyfile(root / path, target)
    except OSError:
        if staged is not None:
            shutil.rmtree(staged, ignore_errors=True)
        return None
    if move:
        shutil.rmtree(source, ignore_errors=True)
    return staged


def clear_staged(node: str) -> None:
    """Delete what this process has staged, and what killed workers of its Ray node have left."""
    prefix = _prefix(node)
    with suppress(OSError):
        for directory in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            pid = directory.name.removeprefix(prefix).partition("-")[0]
            if pid.isdecimal() and not _is_another_process(int(pid)):
                shutil.rmtree(directory, ignore_errors=True)


def _prefix(node: str) -> str:
    """Hosts may share a temporary directory, and a process id means something on one node only."""
    return f"syncval-upload-{node[:16]}-"


def _is_another_process(pid: int) -> bool:
    if os.name == "posix":  # Elsewhere, signal 0 is no mere question.
        try:
            os.kill(pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return pid != os.getpid()


def _link(file: Path, target: Path) -> bool:
    """Link a file that has no other name, through which the loop could still change it."""
    facts = file.lstat()
    if stat.S_ISREG(facts.st_mode) and facts.st_nlink == 1 and file.resolve() == file:
        with suppress(OSError):
            os.link(file, target)
            return True
    return False
