"""Expresses Keras losses and metrics as the metrics of the torch pass."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import tensorflow as tf
import tf_keras
import torch

from ray_syncval._base.errors import SetupError, describe
from ray_syncval._metrics.collect import Collect, Whole, takes_truth_first
from ray_syncval._metrics.groups import ByGroup
from ray_syncval._metrics.means import Mean, Sum
from ray_syncval._metrics.scorer import named_metrics
from ray_syncval.tensorflow._data import as_arrays, as_tensors
from ray_syncval.tensorflow._keras import KerasMetric, aligned, loss_parts, mask_of, widened
from ray_syncval.tensorflow._replica import require_tf_keras

Function = Callable[..., Any]


def translated(metrics: Any, unscoped: Executor) -> dict[str, tuple[Any, Function]]:
    """`metrics` as the torch pass takes them."""
    result = {}
    for name, (metric, pick) in named_metrics(metrics).items():
        try:
            result[name] = _translate(metric, pick, unscoped)
        except Exception as error:
            raise SetupError(f"Metric {name!r}: {describe(error)}") from error
    return result


def _translate(metric: Any, pick: Function | None, unscoped: Executor) -> tuple[Any, Function]:
    require_tf_keras(metric)
    if isinstance(metric, torch.nn.Module):
        raise SetupError("It is from torch, and would get TensorFlow tensors. Use Keras's.")
    if isinstance(metric, tf_keras.metrics.Metric):
        if pick is None and "y_true" not in inspect.signature(type(metric).update_state).parameters:
            raise SetupError(
                f"{type(metric).__name__} does not take (y_true, y_pred). Give it its arguments "
                "in a pair (metric, lambda output, target: ...)."
            )
        return KerasMetric(metric, unscoped), _arguments(pick or _keras_order)
    if isinstance(metric, tf_keras.losses.Loss):
        if type(metric).__call__ is not tf_keras.losses.Loss.__call__:
            raise SetupError(
                f"{type(metric).__name__} reduces a batch in its own `__call__`. Implement `call` "
                "instead, or use Mean(fn, weight=...)."
            )
        return _loss(metric.call, metric.reduction == "sum", pick)
    if isinstance(metric, ByGroup):
        inner, own_pick = (
            metric.metric if isinstance(metric.metric, tuple) else (metric.metric, None)
        )
        inner, feed = _translate(inner, own_pick, unscoped)
        return ByGroup((inner, _on_tensors(feed)), _to_numpy(_on_tensors(metric.key))), _rows(pick)
    if takes_truth_first(metric):
        return _loss(metric, False, pick)
    if pick is None and (
        not isinstance(metric, Mean | Sum | Collect | Whole) or takes_truth_first(metric.fn)
    ):
        raise SetupError(
            "It is not clear whether its function takes the output or the target first. Pass a "
            "function of (y_true, y_pred), by those names, as it is. Put a function of "
            "(output, target) in Mean, Sum, Collect or Whole."
        )
    if isinstance(metric, Whole):
        return Whole(_to_numpy(_on_tensors(metric.fn))), _rows(pick)
    arguments = _arguments(pick or (lambda output, target: (output, target)))
    if isinstance(metric, Sum):
        return Sum(_to_numpy(metric.fn)), arguments
    if isinstance(metric, Collect):
        return Collect(
            _to_numpy(metric.fn), compute=metric.compute and _to_numpy(metric.compute)
        ), arguments
    mean = metric if isinstance(metric, Mean) else Mean(metric)
    return Mean(_to_numpy(mean.fn), weight=mean.weight and _to_numpy(mean.weight)), arguments


def _keras_order(output: Any, target: Any) -> tuple[Any, Any]:
    if not tf.is_tensor(output):
        raise SetupError(
            f"The output is a {type(output).__name__}. To give a Keras loss or metric a part of "
            "it, pass the pair (metric, lambda output, target: (y_true, y_pred))."
        )
    return aligned(target, output), output


def _arguments(pick: Function) -> Function:
    return lambda output, target: pick(*tf.nest.map_structure(widened, (output, target)))


def _to_numpy(function: Function) -> Function:
    return lambda *args, **kwargs: as_arrays(function(*args, **kwargs))


def _on_tensors(function: Function) -> Function:
    return lambda *args, **kwargs: function(*as_tensors(args), **as_tensors(kwargs))


def _rows(pick: Function | None) -> Function:
    """The arguments as arrays, whose rows the torch pass can join or pick from."""
    arguments = _arguments(pick or (lambda output, target: (output, target)))

    def rows(output: Any, target: Any) -> Any:
        given = arguments(output, target)
        if pick is None and any(mask_of(leaf) is not None for leaf in tf.nest.flatten(given)):
            raise SetupError(
                "The output has a Keras mask, which Whole and ByGroup would lose. Pass on only "
                "what counts, in a pair: (metric, lambda output, target: (output[target > 0], "
                "target[target > 0]))."
            )
        return as_arrays(given)

    return rows


def _loss(call: Function, summed: bool, pick: Function | None) -> tuple[Any, Function]:
    arguments = _arguments(pick or _keras_order)

    def parts(output: Any, target: Any) -> tuple[Any, Any]:
        given = arguments(output, target)
        if isinstance(given, Mapping):
            return loss_parts(call, summed, **given)
        return loss_parts(call, summed, *given)

    if summed:
        return Sum(lambda values, counted: values), parts
    return Mean(lambda values, counted: values, weight=lambda values, counted: counted), parts
