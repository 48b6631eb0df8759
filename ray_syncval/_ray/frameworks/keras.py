"""Which of the logs that Ray's Keras callback reports describe other weights."""

from types import FrameType
from typing import Any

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
