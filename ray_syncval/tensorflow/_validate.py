"""`validate` for Keras models: the torch pass, with TensorFlow doing the arithmetic."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from ray_syncval._api.validate import validate as validate_torch
from ray_syncval._base.errors import SetupError
from ray_syncval._ray.context import current_context
from ray_syncval.tensorflow._data import as_tensors, batches_of
from ray_syncval.tensorflow._metrics import translated
from ray_syncval.tensorflow._replica import Replica


def validate(
    model: Any,
    data: Any,
    metrics: Mapping[str, Any],
    *,
    step: Callable[[Any, Any], Any] | None = None,
    presharded: bool | None = None,
    progress: bool = True,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> dict[str, Any]:
    """Score a Keras model on every row of `data` once, with the work shared between all ranks.

    Every rank must make the call, and every rank gets the same plain dict: what one process would
    get from the whole of `data` with the weights that a checkpoint would hold. It works inside and
    outside the strategy's scope, and in a single process. The model's variables are left as they
    were.

    Args:
        model: A built `tf_keras` model.
        data: A batched `tf.data.Dataset` that is not distributed, a `keras.utils.Sequence`, or
            anything that `ray_syncval.validate` takes.
        metrics: By name: a Keras loss, one of Keras's own metrics, a function of
            `(y_true, y_pred)`, or `Mean`, `Sum` or `Collect` over a function of `(output, target)`.
            In a pair `(metric, fn)`, `fn(output, target)` returns that metric's arguments.
        step: `step(model, batch)` returns `(output, target)`. By default a batch is
            `(inputs, target)`, and the output is `model(inputs, training=False)`.
        presharded: True if `data` is this rank's own share. A `tf.data.Dataset` is otherwise taken
            as the whole, and must then give the same batches on every rank.
        progress: As for `ray_syncval.validate`, like `timeout` and `max_exchange_bytes`.

    Raises:
        SyncValError: On every rank, if any rank fails or is absent, or if the set-up would give a
            wrong number.

    Example:
        >>> model = keras.Sequential([keras.layers.Rescaling(2.0, input_shape=[1])])
        >>> rows = tf.data.Dataset.from_tensor_slices(([[1.0], [2.0], [3.0]], [0.0, 0.0, 0.0]))
        >>> validate(model, rows.batch(2), {"val_loss": keras.losses.MeanAbsoluteError()})
        {'val_loss': 4.0}
    """
    exchange = current_context().exchange(
        "validate", timeout=timeout, max_exchange_bytes=max_exchange_bytes
    )
    replica = Replica(model, exchange)
    prepared: dict[str, Any] = {}

    def run_step(_: torch.nn.Module, batch: Any) -> Any:
        with replica.alone():
            return (step or _default_step)(model, as_tensors(batch))

    with ExitStack() as undo:
        # A strategy's scope, which Keras callbacks run in, belongs to its thread.
        unscoped = undo.enter_context(ThreadPoolExecutor(1, "ray_syncval"))

        def prepare() -> Any:
            if step is not None and not callable(step):
                raise SetupError(f"`step` must be a function of (model, batch), not {step!r}.")
            prepared["data"], prepared["presharded"] = batches_of(data, presharded, exchange)
            prepared["metrics"] = translated(metrics, unscoped)
            return replica.checksums()

        undo.enter_context(replica.as_saved(exchange.all_gather(prepare)))
        return validate_torch(
            torch.nn.Module(),
            step=run_step,
            progress=progress,
            timeout=timeout,
            max_exchange_bytes=max_exchange_bytes,
            **prepared,
        )


def _default_step(model: Any, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
        raise SetupError(
            f"A batch is a {type(batch).__name__}{size}, not (inputs, target). Pass "
            "step=lambda model, batch: (output, target). To batch arrays, use "
            "tf.data.Dataset.from_tensor_slices((x, y)).batch(n)."
        )
    return model(batch[0], training=False), batch[1]
