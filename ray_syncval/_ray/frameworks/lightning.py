"""Which of a Lightning trainer's `callback_metrics` are older than its weights, as an epoch ends.

Lightning keeps each key's last value for ever and notes no step with it, so the age is worked out
from where the key was logged. In doubt a value counts as old.
"""

from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from ray_syncval._ray.frameworks.stale import Metrics, without


class LightningReports:
    def __init__(self) -> None:
        # Each trainer's step and values at its last report.
        self._reported: WeakKeyDictionary[object, tuple[int, Metrics]] = WeakKeyDictionary()

    def fresh_metrics(self, frame: FrameType, metrics: Metrics) -> Metrics:
        trainer = frame.f_locals["trainer"]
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
        (new if _has_just_validated(trainer) else old).update(_keys(validation, logged))
    for logged in training.values():
        is_new = _is_current(logged, epoch_loop.batch_progress.current.completed)
        (new if is_new else old).update(_keys(training, logged))
    return old - new


def _keys(results: Any, logged: Any) -> set[str]:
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
