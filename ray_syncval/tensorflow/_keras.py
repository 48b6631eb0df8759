"""Keras's conventions for one batch, and its own metrics, whose variables add up over the ranks."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from ray_syncval._base.errors import SetupError
from ray_syncval._metrics.base import Accumulator, Build, Metric
from ray_syncval._metrics.collect import Collect
from ray_syncval.tensorflow._data import as_arrays, as_tensors


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def widened(value: Any) -> Any:
    """A float tensor in at least 32 bits, with its mask."""
    if not (tf.is_tensor(value) and value.dtype.is_floating and value.dtype.size < 4):
        return value
    wide = tf.cast(value, tf.float32)
    wide._keras_mask = mask_of(value)
    return wide


def aligned(y_true: Any, y_pred: Any) -> Any:
    """The target as `fit` would pass it. A flat one would broadcast against a column."""
    if not isinstance(y_true, tf.Tensor):
        return y_true
    if y_true.shape.rank == 1 and y_pred.shape.rank > 1:
        y_true = y_true[:, None]
    elif y_pred.shape.rank == 1 and y_true.shape[1:] == [1]:
        y_true = y_true[:, 0]
    return tf.cast(y_true, y_pred.dtype) if y_true.dtype.is_floating else y_true


def batch_mean_error() -> SetupError:
    return SetupError(
        "It returned one number for the whole batch, and a mean of batch means is not the mean of "
        "the data. Return a value for each row, or say what the number is the mean of: "
        "Mean(lambda output, target: ..., weight=lambda output, target: len(target)). "
        "For a score that is no mean over rows, use Whole(lambda output, target: ...)."
    )


def loss_parts(
    call: Callable[..., Any], summed: bool, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[Any, Any]:
    """A loss's weighted values, and which of them count towards the divisor of its mean."""
    losses = call(y_true, y_pred)
    values = np.asarray(losses, np.float64)
    if values.ndim == 0 and not summed:
        raise batch_mean_error()
    counted = np.ones(values.shape, bool)
    for mask in (mask_of(y_pred), mask_of(losses)):
        if mask is not None:
            counted &= spread(mask, values).astype(bool)
    if sample_weight is not None:
        values = values * spread(sample_weight, values)
    return np.where(counted, values, 0.0), counted


def spread(weights: Any, values: Any) -> Any:
    """Weights lined up with the leading axes of `values`."""
    weights = np.asarray(weights)
    if weights.ndim == values.ndim + 1:
        weights = weights.squeeze(-1)
    return np.broadcast_to(weights[(..., *[None] * (values.ndim - weights.ndim))], values.shape)


class KerasMetric(Metric):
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
                raise batch_mean_error()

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
    if (mask := mask_of(second)) is None:
        return (first, second) if sample_weight is None else (first, second, sample_weight)
    weights = np.asarray(mask, np.float32)
    if sample_weight is not None:
        weights = weights * spread(sample_weight, weights)
    return first, second, tf.convert_to_tensor(weights)
