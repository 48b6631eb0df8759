"""A checkpoint between `save_checkpoint` and its upload: its temporary files, and its model."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ray_syncval._base.errors import SetupError, name_ranks

_ATTRIBUTE = "_syncval_pending"


class Pending:
    """The directory goes with this object at the latest, or when the process exits."""

    def __init__(self, model: Any) -> None:
        self.model = model if isinstance(model, nn.Module) else None
        self.writers: Sequence[int] = [0]  # The ranks whose parts have files.
        self.directory = Path(tempfile.mkdtemp(prefix="syncval-checkpoint-"))
        self.discard = weakref.finalize(self, _remove, self.directory, os.getpid())
        _of_process.add(self)

    def attach(self, checkpoint: Any) -> None:
        setattr(checkpoint, _ATTRIBUTE, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickled checkpoint carries no model, and owns no files.


# Temporary files belong to the process, which may outlive a run.
_of_process: weakref.WeakSet[Pending] = weakref.WeakSet()


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:  # A loader's forked worker has a copy of every object.
        shutil.rmtree(directory, ignore_errors=True)


def is_temporary(checkpoint: Any) -> bool:
    """Whether `save_checkpoint` returned it."""
    return getattr(checkpoint, _ATTRIBUTE, None) is not None


def model_of(checkpoint: Any) -> nn.Module | None:
    """The `model=` of the `save_checkpoint` call that returned it."""
    pending: Pending | None = getattr(checkpoint, _ATTRIBUTE, None)
    return pending.model if pending else None


def require_storable(checkpoint: Any, brought: Sequence[bool], *, in_place: bool) -> None:
    """Refuse a report that would not store all of it. `brought` says which ranks pass one."""
    pending: Pending | None = getattr(checkpoint, _ATTRIBUTE, None)
    if pending is None:
        return
    if in_place:
        raise SetupError(
            "The files of `save_checkpoint` are temporary, so NO_UPLOAD would lose them. "
            "Leave `checkpoint_upload_mode` out."
        )
    if not pending.directory.exists():
        raise SetupError(
            "This checkpoint was reported before, and its temporary files are gone. "
            "Call `save_checkpoint` for each report, or report no checkpoint."
        )
    if absent := [rank for rank in pending.writers if not brought[rank]]:
        raise SetupError(
            f"The checkpoint has files on {name_ranks(absent)}, which reported none, so it could "
            "not be loaded. Every rank must report what `save_checkpoint` gave it.",
            ranks=absent,
        )


def discard_pending() -> None:
    """Remove the files of every checkpoint that this process has saved."""
    for pending in list(_of_process):
        pending.discard()
