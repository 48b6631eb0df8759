"""Expresses Keras losses and metrics as the metrics of the torch pass."""

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
import torch

from ray_syncval._base.errors import SetupError, describe
from ray_syncval._metrics.base import Accumulator, Build, Metric
from ray_syncval._metrics.collect import Collect, Whole, takes_truth_first
from ray_syncval._metrics.groups import ByGroup
from ray_syncval._metrics.means import Mean, Sum
from ray_syncval._metrics.scorer import named_metrics
from ray_syncval.tensorflow._data import as_arrays, as_tensors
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
        return _KerasMetric(metric, unscoped), _arguments(pick or _keras_order)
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
    return _aligned(target, output), output


def _arguments(pick: Function) -> Function:
    return lambda output, target: pick(*tf.nest.map_structure(_widened, (output, target)))


def _to_numpy(function: Function) -> Function:
    return lambda *args, **kwargs: as_arrays(function(*args, **kwargs))


def _on_tensors(function: Function) -> Function:
    return lambda *args, **kwargs: function(*as_tensors(args), **as_tensors(kwargs))


def _rows(pick: Function | None) -> Function:
    """The arguments as arrays, whose rows the torch pass can join or pick from."""
    arguments = _arguments(pick or (lambda output, target: (output, target)))

    def rows(output: Any, target: Any) -> Any:
        given = arguments(output, target)
        if pick is None and any(_mask_of(leaf) is not None for leaf in tf.nest.flatten(given)):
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
            return _loss_parts(call, summed, **given)
        return _loss_parts(call, summed, *given)

    if summed:
        return Sum(lambda values, counted: values), parts
    return Mean(lambda values, counted: values, weight=lambda values, counted: counted), parts


def _mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def _widened(value: Any) -> Any:
    """A float tensor in at least 32 bits, with its mask."""
    if not (tf.is_tensor(value) and value.dtype.is_floating and value.dtype.size < 4):
        return value
    wide = tf.cast(value, tf.float32)
    wide._keras_mask = _mask_of(value)
    return wide


def _aligned(y_true: Any, y_pred: Any) -> Any:
    """The target as `fit` would pass it. A flat one would broadcast against a column."""
    if not isinstance(y_true, tf.Tensor):
        return y_true
    if y_true.shape.rank == 1 and y_pred.shape.rank > 1:
        y_true = y_true[:, None]
    elif y_pred.shape.rank == 1 and y_true.shape[1:] == [1]:
        y_true = y_true[:, 0]
    return tf.cast(y_true, y_pred.dtype) if y_true.dtype.is_floating else y_true


def _batch_mean_error() -> SetupError:
    return SetupError(
        "It returned one number for the whole batch, and a mean of batch means is not the mean of "
        "the data. Return a value for each row, or say what the number is the mean of: "
        "Mean(lambda output, target: ..., weight=lambda output, target: len(target)). "
        "For a score that is no mean over rows, use Whole(lambda output, target: ...)."
    )


def _loss_parts(
    call: Callable[..., Any], summed: bool, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[Any, Any]:
    """A loss's weighted values, and which of them count towards the divisor of its mean."""
    losses = call(y_true, y_pred)
    values = np.asarray(losses, np.float64)
    if values.ndim == 0 and not summed:
        raise _batch_mean_error()
    counted = np.ones(values.shape, bool)
    for mask in (_mask_of(y_pred), _mask_of(losses)):
        if mask is not None:
            counted &= _spread(mask, values).astype(bool)
    if sample_weight is not None:
        values = values * _spread(sample_weight, values)
    return np.where(counted, values, 0.0), counted


def _spread(weights: Any, values: Any) -> Any:
    """Weights lined up with the leading axes of `values`."""
    weights = np.asarray(weights)
    if weights.ndim == values.ndim + 1:
        weights = weights.squeeze(-1)
    return np.broadcast_to(weights[(..., *[None] * (values.ndim - weights.ndim))], values.shape)


class _KerasMetric(Metric):
    """Works on copies, made and used outside any strategy so that their variables are plain."""

    def __init__(self, metric: Any, unscoped: Executor) -> None:
        kind = type(metric)
        if not kind.__module__.startswith("tf_keras.") or kind is tf_keras.metrics.MeanTensor:
            raise SetupError(
                f"Nothing shows that the state of {kind.__name__} can be added up over ranks. "
                "Write it as Mean, Sum, Whole or Collect(fn, compute=...)."
            )
        self._metric = metric
        self._unscoped = unscoped

    def _accumulator(self, build: Build) -> Accumulator:
        submit = self._unscoped.submit
        copy = submit(_Copy, self._metric).result()
        return build(
            Collect(
                lambda *args, **kwargs: submit(copy.update, *args, **kwargs).result(),
                compute=lambda totals: submit(copy.compute, totals).result(),
            )
        )


class _Totals:
    """One rank's sums in 64 bits. `Collect` gets it once, and sends it when the pass is over."""

    def __init__(self) -> None:
        self.sums: list[Any] = []
        # A batch, if the metric makes variables at its first: rank 0 may never see one of its own.
        self.example: Any = None


class _Copy:
    def __init__(self, metric: Any) -> None:
        self._metric = type(metric).from_config(metric.get_config())
        self._totals = _Totals()

    def update(self, *args: Any, **kwargs: Any) -> list[_Totals]:
        metric, totals = self._metric, self._totals
        is_first, known = not totals.sums, len(metric.weights)
        if len(args) >= 2:
            if is_first:
                self._refuse_batch_mean(*args[:2])
            args, kwargs = _with_mask(*args, **kwargs), {}
        metric.update_state(*args, **kwargs)
        if len(metric.weights) != known:
            totals.example = as_arrays((args, kwargs))
        batch = [np.asarray(variable.numpy(), np.float64) for variable in metric.weights]
        metric.reset_state()
        totals.sums = batch if is_first else [*map(np.add, totals.sums, batch)]
        return [totals] if is_first else []

    def _refuse_batch_mean(self, y_true: Any, y_pred: Any) -> None:
        metric = self._metric
        if type(metric) is tf_keras.metrics.MeanMetricWrapper:
            pair = tf.cast(y_true, metric.dtype), tf.cast(y_pred, metric.dtype)
            if tf.rank(metric._fn(*pair, **metric._fn_kwargs)) == 0:
                raise _batch_mean_error()

    def compute(self, ranks: list[_Totals]) -> Any:
        metric = self._metric
        if len(metric.weights) != len(ranks[0].sums):
            args, kwargs = as_tensors(ranks[0].example)
            metric.update_state(*args, **kwargs)
        for variable, *sums in zip(metric.weights, *(each.sums for each in ranks), strict=True):
            variable.assign(tf.cast(np.sum(sums, axis=0), variable.dtype))
        is_sum = isinstance(metric, tf_keras.metrics.Sum)
        if not is_sum and hasattr(metric, "count") and not np.any(metric.count.numpy()):
            raise SetupError("It has no data: every value was masked or had weight 0.")
        return as_arrays(metric.result())


def _with_mask(first: Any, second: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """The arguments of `update_state`, with the output's mask as a weight, as in `evaluate`."""
    if (mask := _mask_of(second)) is None:
        return (first, second) if sample_weight is None else (first, second, sample_weight)
    weights = np.asarray(mask, np.float32)
    if sample_weight is not None:
        weights = weights * _spread(sample_weight, weights)
    return first, second, tf.convert_to_tensor(weights)
