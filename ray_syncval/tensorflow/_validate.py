"""`validate` for Keras models: the torch pass, with TensorFlow doing the arithmetic."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch

from ray_syncval._api.scoring import validate as validate_torch
from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import process_warnings
from ray_syncval._ray.context import current_context
from ray_syncval._validation.run import PassOptions
from ray_syncval.tensorflow._data import as_tensors, batches_of
from ray_syncval.tensorflow._metrics import translated
from ray_syncval.tensorflow._replica import Replica


def validate(
    model: Any,
    data: Any,
    metrics: Mapping[str, Any],
    *,
    step: Callable[[Any, Any], Any] | None = None,
    presharded: bool | Mapping[str, bool | None] | None = None,
    expected_rows: int | Mapping[str, int | None] | None = None,
    max_batches: int | Mapping[str, int | None] | None = None,
    ignore_warnings: Collection[str] = (),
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
            anything that `ray_syncval.validate` takes. A dict of sets gives a dict of results.
        metrics: By name: a Keras loss, one of Keras's own metrics, a function of
            `(y_true, y_pred)`, `Mean`, `Sum`, `Collect` or `Whole` over a function of
            `(output, target)`, or `ByGroup` over any of these. In a pair `(metric, fn)`,
            `fn(output, target)` returns that metric's arguments.
        step: `step(model, batch)` returns `(output, target)`. By default a batch is
            `(inputs, target)`, and the output is `model(inputs, training=False)`.
        presharded: True if `data` is this rank's own share. A `tf.data.Dataset` is otherwise taken
            as the whole, and must then give the same batches on every rank.
        expected_rows: As for `ray_syncval.validate`, like all the options after it.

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
            options = PassOptions(
                step, presharded, expected_rows=expected_rows, max_batches=max_batches
            )
            undo.enter_context(process_warnings.ignoring(ignore_warnings))
            sets = {
                name: batches_of(data if name is None else data[name], own, exchange)
                for name, own in options.by_set(data).items()
            }
            for place, argument in enumerate(("data", "presharded")):
                column = {name: pair[place] for name, pair in sets.items()}
                prepared[argument] = column.get(None, column)
            prepared["metrics"] = translated(metrics, unscoped)
            return replica.checksums()

        undo.enter_context(replica.as_saved(exchange.all_gather(prepare)))
        return validate_torch(
            torch.nn.Module(),
            step=run_step,
            expected_rows=expected_rows,
            max_batches=max_batches,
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
