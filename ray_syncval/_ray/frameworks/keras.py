"""Which of Keras's logs describe other weights than the checkpoint's, or may not be exact."""

from types import FrameType
from typing import Any

from ray_syncval._ray.frameworks.inexact import Doubt
from ray_syncval._ray.frameworks.stale import Metrics, without
from ray_syncval._ray.stack import callers


def fresh_metrics(frame: FrameType, metrics: Metrics) -> Metrics:
    """At the end of training, the logs are the last epoch's, but the weights may be the best's."""
    own = frame.f_locals["self"]
    if frame.f_locals["when"] != "train_end":
        return metrics
    holders: Any = (caller.f_locals.get("self") for caller in callers(frame))
    callbacks: Any = next((h.callbacks for h in holders if type(h).__name__ == "CallbackList"), [])
    for callback in callbacks:
        if callback is own:
            break
        restored = getattr(callback, "restore_best_weights", False) and callback.best_weights
        if restored and callback.best_epoch != own.model.history.epoch[-1]:
            return without(
                metrics, set(metrics), "Put ReportCheckpointCallback before EarlyStopping."
            )
    return metrics


def doubt_of_model(model: Any) -> Doubt | None:
    """Keras keeps no record of the rows that each replica read, so none is shown to be exact."""
    if getattr(model, "test_function", None) is None:
        return None
    replicas = model.distribute_strategy.num_replicas_in_sync
    if replicas == 1:
        return None
    own = [weight for weight in model.weights if "moving_" in getattr(weight, "name", "")]
    fault = (
        f"each scores with its own values of {len(own)} variables, such as {own[0].name!r}, while "
        "a checkpoint holds their mean"
        if own
        else "nothing shows that they score every row once, and a masked loss is a mean of batch "
        "means"
    )
    return Doubt(
        "Keras",
        f"Keras's own validation may not be exact on {replicas} replicas: {fault}. In the place of "
        "`validation_data` or `evaluate`, report ray_syncval.tensorflow.validate(model, val_set, "
        "metrics). In a callback before the one that reports: logs.update(validate(...)).",
        frozenset(f"val_{name}" for name in model.metrics_names),
    )
