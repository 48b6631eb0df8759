"""The callback that a trainer has in a worker.

It keeps a report's scores with their weights, and lets a mutation take effect on a resume.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._checkpoints.settings import Resume, built_with
from ray_syncval._ray.context import current_context, training_config
from ray_syncval._ray.worker.frameworks import without_stale

_RAYS = "ray.train.lightning", "RayTrainReportCallback"
_KEY = "ray_syncval"  # In a checkpoint.


class TrialHooks:
    """Those of one call of a trainer's method, such as `fit`."""

    def __init__(self) -> None:
        self._validated_at: int | None = None  # In training batches.
        self._reported: dict[Any, tuple[int, dict[str, Any]]] = {}  # By each callback, last.
        self._has_noted = False
        self._resume: Resume | None = None

    def __reduce__(self) -> Any:
        """A process that `ddp_spawn` starts has no trial, and gets a callback that does nothing."""
        return type(self).__bases__[-1], ()

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        with ExitStack() as undo:
            if kind := getattr(sys.modules.get(_RAYS[0]), _RAYS[1], None):
                report = self._with_fresh_values(kind.on_train_epoch_end, trainer)
                undo.enter_context(replaced(kind, on_train_epoch_end=report))
            connector = type(trainer._checkpoint_connector)
            restore = self._with_mutation(connector.restore_training_state, trainer)
            undo.enter_context(replaced(connector, restore_training_state=restore))
            loop = type(trainer.fit_loop.epoch_loop)
            undo.enter_context(replaced(loop, advance=self._absent_from(loop.advance)))
            trainer.callbacks = [*trainer.callbacks, self]
            try:
                yield
            finally:
                trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def _absent_from(self, train_on_batch: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning would call and time six hooks of ours that do nothing, in every batch."""

        def advance(loop: Any, *args: Any, **kwargs: Any) -> Any:
            if self not in loop.trainer.callbacks:
                return train_on_batch(loop, *args, **kwargs)
            loop.trainer.callbacks.remove(self)
            try:
                return train_on_batch(loop, *args, **kwargs)
            finally:
                loop.trainer.callbacks.append(self)

        return advance

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._resume = Resume(_steered(trainer), config=training_config())

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        record = built_with(_steered(trainer), training_config())
        checkpoint[_KEY] = {"built_with": record, "rates": _rates(trainer)}

    def _with_mutation(self, restore: Callable[[Any], None], own: Any) -> Callable[[Any], None]:
        """No hook comes straight after the load, and a later one may set the rates by hand."""

        def restore_training_state(connector: Any) -> None:
            restore(connector)
            if connector.trainer is own and self._resume and connector._loaded_checkpoint:
                saved, rates = connector._loaded_checkpoint.get(_KEY, {}), _rates(own)
                if saved.get("rates", rates) == rates:  # Or the script has edited the checkpoint.
                    self._resume.finish(saved.get("built_with"))

        return restore_training_state

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._has_noted = False

    def on_validation_batch_end(self, trainer: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        """Whichever hook has put other weights in the module, they are there now."""
        if self._has_noted or trainer.sanity_checking:
            return
        self._has_noted, progress = True, trainer.fit_loop.epoch_loop.batch_progress
        self._validated_at = progress.total.ready
        # Ray's callback reports no score from before the epoch's end.
        is_reported = (trainer.state.fn == "fit" and progress.is_last_batch) or not any(
            is_instance(callback, *_RAYS) for callback in trainer.callbacks
        )
        if is_reported and (session := current_context().session):
            session.note_scored(module)

    def _with_fresh_values(self, report: Callable[..., None], own: Any) -> Callable[..., None]:
        def on_train_epoch_end(callback: Any, trainer: Any, pl_module: Any) -> None:
            seen = _Filtered(trainer, lambda: self._fresh(callback, trainer))
            report(callback, seen if trainer is own else trainer, pl_module)

        return on_train_epoch_end

    def _fresh(self, callback: Any, trainer: Any) -> dict[str, Any]:
        """Lightning keeps each key's last value for ever, and notes no step with it."""
        values = dict(trainer.callback_metrics)
        step, earlier = self._reported.get(callback, (None, {}))
        self._reported[callback] = trainer.global_step, values
        stale = self._logged_too_early(trainer)
        if step != trainer.global_step:  # Logging makes a new tensor.
            stale |= {key for key in values if values[key] is earlier.get(key)}
        return without_stale(
            values,
            stale - {"epoch", "step"},
            "Log a score at the end of every reported epoch: in the validation loop, or in a "
            "callback before RayTrainReportCallback. The module's own `on_train_epoch_end` runs "
            "after it.",
        )

    def _logged_too_early(self, trainer: Any) -> set[str]:
        """Worked out from where each key was logged. In doubt a value counts as old."""
        loop = trainer.fit_loop.epoch_loop
        has_just_validated = self._validated_at == loop.batch_progress.total.ready
        keys: dict[bool, set[str]] = {True: set(), False: set()}
        for results in (loop._results, loop.val_loop._results):
            for logged in results.values():
                is_new = has_just_validated
                if results.training:
                    is_new = _is_current(logged, loop.batch_progress.current.completed)
                keys[is_new].update(*(results._forked_name(logged, on) for on in (True, False)))
        return keys[False] - keys[True]


def _steered(trainer: Any) -> dict[str, Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {str(number): each for number, each in enumerate([*trainer.optimizers, *schedulers])}


def _rates(trainer: Any) -> list[float]:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return [float(group.get("lr") or 0) for group in groups]


def _is_current(logged: Any, batches: int) -> bool:
    """Whether a training hook has logged the value in this epoch, and up to its end."""
    hook = logged.meta.fx
    if hook.startswith("on_train_") and hook != "on_train_epoch_end":
        is_in_every_batch = logged.update_count >= batches and hook.startswith("on_train_batch")
        return is_in_every_batch and not logged.has_reset
    return not logged.has_reset


class _Filtered:
    """A trainer as Ray's callback sees it."""

    def __init__(self, trainer: Any, metrics: Callable[[], dict[str, Any]]) -> None:
        self._trainer, self._metrics = trainer, metrics

    def __getattr__(self, name: str) -> Any:
        return self._metrics() if name == "callback_metrics" else getattr(self._trainer, name)

    def save_checkpoint(self, path: str, **options: Any) -> None:
        """Sharded strategies write to rank 0's path, which no rank of another node reports."""
        usual = self._trainer.strategy.broadcast

        def broadcast(obj: Any, src: int = 0) -> Any:
            return obj if obj is path else usual(obj, src)

        with replaced(self._trainer.strategy, broadcast=broadcast):
            self._trainer.save_checkpoint(path, **options)
