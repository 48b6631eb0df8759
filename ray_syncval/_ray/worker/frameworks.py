"""Watches a framework's scores on their way into a report: are they fresh, and are they exact?"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from numbers import Real
from types import FrameType
from typing import Any

import numpy as np

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import while_imported
from ray_syncval._base.warn import Caveat, warn, warn_once
from ray_syncval._ray import contract
from ray_syncval._ray.contract import callers, variables
from ray_syncval._ray.worker import transformers
from ray_syncval._ray.worker.doubts import INEXACT, Doubt, Metrics, without
from ray_syncval._tensors.batches import plain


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


# Callbacks and trainers are found on the stack, so nothing is patched and no framework is imported.
_Judge = Callable[[Any], Doubt | None]
# By module and class: the method that is a framework's evaluation loop, and what judges the object.
_WATCHED: dict[tuple[str, str], tuple[str | None, _Judge]] = {
    ("tf_keras", "Model"): ("evaluate", doubt_of_model),
    ("tf_keras.callbacks", "History"): (None, lambda kept: doubt_of_model(kept.model)),
    ("transformers.trainer", "Trainer"): ("evaluation_loop", transformers.doubt_of_trainer),
}


class FrameworkReports:
    """The reports of one run."""

    def __init__(self) -> None:
        self._filters: dict[contract.Frame, Callable[[FrameType, Metrics], Metrics]] = {
            contract.AIR_KERAS_REPORT: fresh_metrics,
            contract.KERAS_REPORT: fresh_metrics,
            contract.TRANSFORMERS_REPORT: transformers.fresh_metrics,
        }
        # By the id of what evaluated since the last report. To hold it would hold its model.
        self._pending: dict[int, Doubt | None] = {}
        self._exact_scores: set[float] = set()
        self._caveats: dict[str, Caveat] = {}

    def fresh_metrics(self, metrics: Metrics) -> Metrics:
        """`metrics` without what the calling callback carried over from earlier steps."""
        contract.require()  # The loop may have imported a framework since the last look.
        filters = {code: fn for known, fn in self._filters.items() if (code := known.code())}
        for frame in callers() if filters else ():
            if frame.f_code in filters:
                metrics = filters[frame.f_code](frame, metrics)
                break
        self._judge(metrics)
        return metrics

    def caveats(self) -> list[Caveat]:
        """One for each framework whose inexact validation has come before a report."""
        return list(self._caveats.values())

    def is_evaluating(self) -> bool:
        """Whether a framework's own evaluation loop, exact or not, is on the stack.

        The loop is remembered, as its trainer may be out of sight by the time of the report.
        """
        watched = _imported()
        for frame in callers() if watched else ():
            for kind, (method, judge) in watched.items():
                for holder in variables(frame) if frame.f_code.co_name == method else ():
                    if issubclass(type(holder), kind):
                        self._pending[id(holder)] = _judged(judge, holder)
                        return True
        return False

    def note_exact(self, scores: Mapping[str, Any]) -> None:
        """Take note of the scores of a pass, which a framework may log as its own."""
        if _imported():
            self._exact_scores.update(_rounded(scores))

    def _judge(self, metrics: Metrics) -> None:
        watched = _imported()
        if not watched or not isinstance(metrics, Mapping):
            return
        held = {id(value): value for frame in callers() for value in variables(frame)}
        doubts, self._pending = self._pending, {}
        for key, value in held.items():
            for kind, (_, judge) in watched.items():
                if issubclass(type(value), kind):
                    doubts[key] = _judged(judge, value)
        for doubt in filter(None, reversed(doubts.values())):
            # With no exact score in the run, a report rests on these under whatever names.
            reported = _rounded({key: metrics[key] for key in doubt.keys if key in metrics})
            if not self._exact_scores or reported - self._exact_scores:
                self._caveats.setdefault(doubt.framework, Caveat(INEXACT, doubt.message))


def _imported() -> dict[type, tuple[str | None, _Judge]]:
    return {
        kind: entry
        for (module, name), entry in _WATCHED.items()
        if (kind := getattr(sys.modules.get(module), name, None))
    }


def _judged(judge: _Judge, holder: Any) -> Doubt | None:
    """A judge reads a framework's private state. If that has moved, the report still counts."""
    try:
        return judge(holder)
    except Exception as error:
        warn_once(
            f"Whether the validation of this {type(holder).__name__} is exact could not be "
            f"checked: {describe(error)}"
        )
        return None


def _rounded(scores: Mapping[str, Any]) -> set[float]:
    """The single numbers among `scores` in 32 bits, in which a framework may have logged them."""
    found: set[float] = set()
    for score in scores.values():
        if isinstance(score, Mapping):
            found |= _rounded(score)
        elif isinstance(number := plain(score) if getattr(score, "ndim", 1) == 0 else score, Real):
            with np.errstate(over="ignore"):
                found.add(float(np.float32(float(number))))
    return found


# By a framework's module: ours for it, and what its `in_worker` takes before `exact`.
_FRAMEWORKS = {
    "lightning.pytorch": ("ray_syncval.lightning._trainer", "lightning.pytorch"),
    "pytorch_lightning": ("ray_syncval.lightning._trainer", "pytorch_lightning"),
    "transformers.trainer": ("ray_syncval.transformers._trainer",),
}


@contextmanager
def frameworks_in_worker(*, exact: bool) -> Iterator[None]:
    """Enter each framework's block once the loop has imported it, so that we import none."""
    with ExitStack() as undo:
        for framework, (ours, *arguments) in _FRAMEWORKS.items():
            # Our module may be the one that imports the framework, so wait until both are whole.
            enter = partial(_in_worker, framework, exact, ours, arguments)
            undo.enter_context(while_imported(ours, partial(while_imported, framework, enter)))
            undo.enter_context(while_imported(framework, partial(_load, framework, exact, ours)))
        yield


def _load(framework: str, exact: bool, ours: str) -> ExitStack:
    with _tolerating(framework, exact):
        import_module(ours)
    return ExitStack()


def _in_worker(framework: str, exact: bool, ours: str, arguments: list[str]) -> ExitStack:
    undo = ExitStack()
    with _tolerating(framework, exact):
        if hasattr(sys.modules[ours], "in_worker"):
            undo.enter_context(sys.modules[ours].in_worker(*arguments, exact))
    return undo


@contextmanager
def _tolerating(framework: str, exact: bool) -> Iterator[None]:
    """A version that we do not support must run as it does under `TorchTrainer`."""
    try:
        yield
    except Exception as error:
        if exact:
            warn(
                f"The validation of {framework} is left as it is, so its scores may count padded "
                f"rows, or be one rank's. {describe(error)}",
                name="inexact-validation",
            )
