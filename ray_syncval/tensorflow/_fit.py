"""What a worker does about Keras's own `fit`: it doubts its validation, and drops old scores."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import ray.train
import tf_keras

from ray_syncval._base.libraries import is_instance, replaced
from ray_syncval._base.warn import warn
from ray_syncval._ray.worker.frameworks import without_stale

_RAYS = ("ray.train.tensorflow.keras", "ray.air.integrations.keras")


@contextmanager
def in_worker(given: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    evaluate, on_train_end = tf_keras.Model.evaluate, tf_keras.callbacks.CallbackList.on_train_end

    @wraps(evaluate)
    def doubted(model: Any, *args: Any, **kwargs: Any) -> Any:
        _doubt(model)
        return evaluate(model, *args, **kwargs)

    def end(callbacks: Any, logs: Any = None) -> None:
        report = ray.train.report

        def unscored(metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            fix = "Put ReportCheckpointCallback before EarlyStopping."
            report(without_stale(metrics, set(metrics), fix), *args, **kwargs)

        with replaced(ray.train, report=unscored if _reports_restored(callbacks) else report):
            on_train_end(callbacks, logs)

    with (
        given(),
        replaced(tf_keras.Model, evaluate=doubted),
        replaced(tf_keras.callbacks.CallbackList, on_train_end=end),
    ):
        yield


def _doubt(model: Any) -> None:
    """Keras keeps no record of the rows that each replica read, so none is shown to be exact."""
    if (replicas := model.distribute_strategy.num_replicas_in_sync) > 1:
        warn(
            f"Keras's own validation may not be exact on {replicas} replicas: nothing shows that "
            "they score every row once, a masked loss is a mean of batch means, and each has its "
            "own BatchNorm statistics. In the place of `validation_data` or `evaluate`, report "
            "ray_syncval.tensorflow.validate(model, val_set, metrics). In a callback before the "
            "one that reports: logs.update(validate(...)).",
            name="inexact-validation",
        )


def _reports_restored(callbacks: Any) -> bool:
    """Whether Ray's callback gets the last epoch's logs with an earlier epoch's weights."""
    is_restored = False
    for callback in callbacks.callbacks:
        if any(is_instance(callback, module, "ReportCheckpointCallback") for module in _RAYS):
            return is_restored
        if getattr(callback, "restore_best_weights", False) and callback.best_weights:
            is_restored = callback.best_epoch != callbacks.model.history.epoch[-1]
    return False
