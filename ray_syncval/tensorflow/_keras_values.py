"""Keras's conventions for one batch: shapes, masks and sample weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ray_syncval._base.errors import SetupError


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
