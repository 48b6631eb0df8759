"""`save_checkpoint` and `load_checkpoint`."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import ray.train
from pyarrow.fs import LocalFileSystem
from ray.train import Checkpoint

from ray_syncval._base.errors import SetupError
from ray_syncval._checkpoints import transfer
from ray_syncval._checkpoints.files import Stored
from ray_syncval._checkpoints.pending import is_temporary
from ray_syncval._ray.context import current_context, training_config


def save_checkpoint(**named: Any) -> Checkpoint:
    """Save objects with a state dict, and plain values, as a checkpoint for `report`.

    Every rank must make the call, and report what it gets. State that differs between ranks is
    stored for each, and equal state once. What DDP keeps in step is rank 0's. Saving changes no
    state. The files are temporary, and go once they are uploaded.

    Args:
        named: Models (plain, DDP, compiled, FSDP, tensor-parallel or DeepSpeed), optimizers,
            schedulers or anything else with `state_dict` and `load_state_dict`; and numbers,
            strings, tensors, and lists and dicts of them. A trainer with `val_data` scores the one
            named `model`.

    Raises:
        SyncValError: On every rank, if any rank fails, or if a value could not be loaded safely.

    Example:
        >>> checkpoint = save_checkpoint(model=nn.Linear(2, 1), epoch=3)
        >>> list(torch.load(f"{checkpoint.path}/model.pt", weights_only=True))
        ['weight', 'bias']
    """
    pending = transfer.save(current_context().exchange("save_checkpoint"), named, training_config())
    checkpoint = Checkpoint.from_directory(pending.directory)
    pending.attach(checkpoint)
    return checkpoint


def load_checkpoint(
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
    *,
    keep: Collection[str] = (),
    **objects: Any,
) -> dict[str, Any]:
    """Load what `save_checkpoint` saved into `objects`, and return its plain values.

    Tensors among those values are on the CPU. At a first start it changes nothing, and returns
    `{}`. Every rank must make the call. The model's wrappers need not be those of the save, nor the
    world size, unless each rank saved its own state. An optimizer or scheduler that was built with
    other values than the saved one, as under PBT, goes on as if it had had them from the start.

    Args:
        checkpoint: A Checkpoint, or its path or URI. In a training function, the default is the
            one that the run resumes from.
        keep: Optimizer settings, such as `["lr"]`, that stay as the loop has set them by hand
            since an earlier save or load. A mutation needs no such list.
        objects: Any of the saved objects, under the same names.

    Raises:
        SyncValError: On every rank, if any rank fails, or if a name was not saved.

    Example:
        >>> checkpoint = save_checkpoint(model=nn.Linear(2, 1), epoch=3)
        >>> load_checkpoint(checkpoint, model=nn.Linear(2, 1))
        {'epoch': 3}
    """
    exchange = current_context().exchange("load_checkpoint")
    with ExitStack() as downloads:

        def find() -> Stored | None:
            found = _resumed() if checkpoint is None else as_checkpoint(checkpoint)
            if found is None:
                return None
            if is_temporary(found) and (exchange.size > 1 or not os.path.isdir(found.path)):
                raise SetupError(
                    "What `save_checkpoint` returns is one rank's temporary part. Report it, and "
                    "load the stored checkpoint, which ray.train.get_checkpoint() then gives."
                )
            stored = Stored(found.filesystem, found.path)
            if stored.is_local or stored.manifest().is_split:
                return stored
            # All ranks need the same files, and Ray downloads them once for a node.
            return Stored(LocalFileSystem(), downloads.enter_context(found.as_directory()))

        return transfer.load(exchange, find, objects, keep, training_config())


def as_checkpoint(given: Any) -> Checkpoint:
    if isinstance(given, Checkpoint):
        return given
    if not isinstance(given, str | os.PathLike):
        hint = " Pass its `checkpoint`." if hasattr(given, "checkpoint") else ""
        raise SetupError(
            f"The first argument is a {type(given).__name__}, not a Checkpoint or its path.{hint}"
        )
    path = os.fspath(given)
    if "://" in path:
        return Checkpoint(path)
    return Checkpoint.from_directory(os.path.abspath(os.path.expanduser(path)))


def _resumed() -> Checkpoint | None:
    try:
        found: Checkpoint | None = ray.train.get_checkpoint()
    except DeprecationWarning:  # Ray raises it in a plain Tune function.
        from ray import tune

        found = tune.get_checkpoint()
    except RuntimeError as error:
        raise SetupError(
            "There is no checkpoint to load: none was passed, and this is not a training function."
        ) from error
    return found
