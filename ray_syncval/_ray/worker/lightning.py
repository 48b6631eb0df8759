"""Which of a Lightning trainer's `callback_metrics` are older than its weights, or not exact.

Lightning keeps each key's last value for ever and notes no step with it, so the age is worked out
from where the key was logged. In doubt a value counts as old.
"""

from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler

from ray_syncval._base.libraries import require_version
from ray_syncval._ray.context import origin_of
from ray_syncval._ray.worker.doubts import (
    EXACT_MARK,
    Doubt,
    Metrics,
    has_running_statistics,
    without,
)


def package_of(trainer: Any) -> str | None:
    """The name under which a trainer's Lightning is installed. None if it is no such trainer."""
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ == "Trainer" and package in ("lightning", "pytorch_lightning"):
            require_version(package)
            return package
    return None


def evaluation_loops(trainer: Any) -> list[Any]:
    """Those of `fit`, `validate` and `test`."""
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


class LightningReports:
    def __init__(self) -> None:
        # Each trainer's step and values at its last report.
        self._reported: WeakKeyDictionary[object, tuple[int, Metrics]] = WeakKeyDictionary()

    def fresh_metrics(self, frame: FrameType, metrics: Metrics) -> Metrics:
        trainer = frame.f_locals["trainer"]
        package_of(trainer)
        values = dict(trainer.callback_metrics)
        step, earlier = self._reported.get(trainer, (None, {}))
        self._reported[trainer] = trainer.global_step, values
        # Logging makes a new tensor, so one that was reported before has not been logged since.
        moved = step != trainer.global_step
        carried = {key for key in values if moved and values[key] is earlier.get(key)}
        return without(
            metrics,
            (carried | _logged_too_early(trainer)) - {"epoch", "step"},
            "Log a score at the end of every reported epoch: in the validation loop, or in a "
            "callback before RayTrainReportCallback. The module's own `on_train_epoch_end` runs "
            "after it.",
        )


def _logged_too_early(trainer: Any) -> set[str]:
    epoch_loop = trainer.fit_loop.epoch_loop
    old: set[str] = set()
    new: set[str] = set()
    training, validation = trainer.fit_loop._results, epoch_loop.val_loop._results
    for logged in validation.values():
        (new if _has_just_validated(trainer) else old).update(keys_of(validation, logged))
    for logged in training.values():
        is_new = _is_current(logged, epoch_loop.batch_progress.current.completed)
        (new if is_new else old).update(keys_of(training, logged))
    return old - new


def keys_of(results: Any, logged: Any) -> set[str]:
    return {key for on_step in (True, False) for key in results._forked_name(logged, on_step)}


def _is_current(logged: Any, batches: int) -> bool:
    """Whether a training hook has logged the value in this epoch, and up to its end."""
    if logged.has_reset:
        return False
    hook = logged.meta.fx
    if hook.startswith("on_train_") and hook != "on_train_epoch_end":
        return bool(logged.update_count >= batches and hook.startswith("on_train_batch"))
    return True


def _has_just_validated(trainer: Any) -> bool:
    """Whether the validation loop ran after the last training batch."""
    loop = trainer.fit_loop.epoch_loop
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        return False
    # A request to stop brings on a validation, unless it came after the epoch's last batch.
    stopping = trainer.should_stop
    trainer.should_stop = stopping and not loop._is_training_done
    try:
        return bool(loop._should_check_val_fx(trainer.fit_loop._data_fetcher))
    finally:
        trainer.should_stop = stopping


def doubt_of_trainer(trainer: Any) -> Doubt | None:
    if not hasattr(trainer, "test_loop"):  # It is of Lightning 1, or not yet set up.
        return None
    loops = [loop for loop in evaluation_loops(trainer) if getattr(loop, "_results", None)]
    doubts = [doubt for loop in loops if (doubt := doubt_of_loop(loop))]
    keys = frozenset(key for doubt in doubts for key in doubt.keys)
    return doubts[0]._replace(keys=keys) if doubts else None


def doubt_of_loop(loop: Any) -> Doubt | None:
    trainer, results = loop.trainer, loop._results
    ranks = trainer.world_size
    if ranks == 1 or hasattr(loop, EXACT_MARK) or getattr(loop, "_combined_loader", None) is None:
        return None
    loaders = zip(loop._combined_loader.flattened, loop._max_batches, strict=False)
    faults = [fault for loader, most in loaders if (fault := _fault_of(loader, most, ranks))]
    tensors = [logged.meta for logged in results.values() if logged.is_tensor]
    if hooked := sorted(meta.name for meta in tensors if meta.fx.endswith("_epoch_end")):
        faults.append(f"a hook works out {hooked}, perhaps from its own rank's rows")
    unsynced = {meta.name for meta in tensors if meta.on_epoch and not meta.sync.should}
    if own := sorted(unsynced - set(hooked)):
        faults.append(f"each rank logs {own} from its own rows")
    shares_buffers = getattr(trainer.strategy.model, "broadcast_buffers", False)
    if not shares_buffers and has_running_statistics(trainer.lightning_module):
        faults.append("each rank scores with its own BatchNorm statistics")
    if not faults:
        return None
    return Doubt(
        "Lightning",
        f"The validation of the Lightning trainer is not exact: {'; '.join(dict.fromkeys(faults))}"
        ". Add `trainer = ray_syncval.lightning.with_exact_validation(trainer)` before it is used.",
        frozenset(key for logged in results.values() for key in keys_of(results, logged)),
    )


def _fault_of(loader: Any, most: float, ranks: int) -> str | None:
    """Why the ranks may not read the rows that one device would, each once."""
    sampler: Any = getattr(loader, "sampler", None)
    origin = origin_of(loader)
    if origin and origin.split == "equal":
        return f"Ray drops up to {ranks - 1} rows of the dataset {origin.name!r} to split it evenly"
    if not isinstance(sampler, DistributedSampler):
        return f"nothing shows that {ranks} ranks read equal shares, with every row once"
    whole: Any = sampler.dataset
    batch = loader.batch_size or 1
    read = min(len(sampler), int(min(most, len(loader))) * batch) * ranks
    return (
        None if read == len(whole) else f"{ranks} ranks read {read} rows of a set of {len(whole)}"
    )
