"""This rank's copy of a Keras model: it holds what a checkpoint would, and never communicates."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
import tf_keras

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.warn import warn
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._tensors.checksums import checksums

# A shape, and a checksum of the values.
Checksum = tuple[tuple[int, ...], int]


class _Alone(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """Variables read here give this rank's values. Elsewhere BatchNorm's start an all-reduce."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SetupError(
            "The model or `step` communicates between replicas, or writes to a mirrored variable. "
            "Ranks score unequal numbers of batches, so that would hang. Do it only when "
            "`training` is true."
        )

    merge_call = all_reduce = all_gather = _refuse


class Replica:
    def __init__(self, model: Any, exchange: Exchange) -> None:
        self._model = model
        self._exchange = exchange
        self._variables: list[Any] = []
        self._strategy: Any = None

    def checksums(self) -> list[Checksum]:
        """Look the model over. Returns what the ranks compare, for each variable."""
        require_tf_keras(self._model)
        if not isinstance(self._model, tf_keras.layers.Layer):
            raise SetupError(f"The model must be a Keras model, not {type(self._model).__name__}.")
        if not self._model.built:
            raise SetupError("The model has no weights yet. Build it, or call it once, first.")
        self._variables = [v for v in self._model.weights if isinstance(v, tf.Variable)]
        if mirrored := [v for v in self._variables if _is_distributed(v)]:
            self._strategy = mirrored[0].distribute_strategy
            workers = self._strategy.num_replicas_in_sync // len(_copies(mirrored[0]))
            if workers > self._exchange.size:
                raise SetupError(
                    f"The model is mirrored over {workers} workers, but `validate` can reach only "
                    f"{self._exchange.size}. Run the loop in SyncValTensorflowTrainer."
                )
        return [_checksum(v) for v in self._variables] if self._exchange.size > 1 else []

    def alone(self) -> AbstractContextManager[Any]:
        return _Alone(self._strategy, 0) if self._strategy else nullcontext()

    @contextmanager
    def as_saved(self, checksums: Sequence[list[Checksum]]) -> Iterator[None]:
        """Give each variable the value that saving the model would write, for a while."""
        differing = self._differing(checksums)
        chosen = [v for n, v in enumerate(self._variables) if n in differing or _is_per_replica(v)]
        before: list[tuple[Any, Any]] = []

        def offer() -> list[list[Any]]:
            wanted = [self._exchange.rank == 0 or _is_per_replica(v) for v in chosen]
            return [
                [copy.numpy() for copy in _copies(variable) if is_wanted]
                for variable, is_wanted in zip(chosen, wanted, strict=True)
            ]

        def borrow() -> None:
            for variable, *ranks in zip(chosen, *offers, strict=True):
                own = _copies(variable)[0]
                before.append((own, own.numpy()))
                own.assign(_saved_value(variable, [value for rank in ranks for value in rank]))

        try:
            offers = self._exchange.all_gather(offer)
            self._exchange.all_gather(borrow)
            yield
        finally:
            for own, value in before:
                own.assign(value)

    def _differing(self, checksums: Sequence[list[Checksum]]) -> set[int]:
        shapes = [[shape for shape, _ in each] for each in checksums]
        if others := [rank for rank, each in enumerate(shapes) if each != shapes[0]]:
            raise SetupError(f"The model on {name_ranks(others)} has other layers than rank 0's.")
        columns = list(zip(*checksums, strict=True))
        differing = [number for number, sums in enumerate(columns) if len(set(sums)) > 1]
        if drifted := [number for number in differing if self._variables[number].trainable]:
            sums, variable = columns[drifted[0]], self._variables[drifted[0]]
            others = [rank for rank, each in enumerate(sums) if each != sums[0]]
            found = (
                f"The weights on {name_ranks(others)} differ from rank 0's, as in {variable.name!r}"
            )
            if not _is_distributed(variable):
                raise SetupError(
                    f"{found}, so the ranks are not training one model. Build it inside the scope "
                    "of a tf.distribute.MultiWorkerMirroredStrategy."
                )
            if self._exchange.rank == 0:
                warn(
                    f"{found}, though the model is mirrored. Rank 0's weights are scored. "
                    "Check that every rank loads the same checkpoint.",
                    name="weights-differ",
                )
        return set(differing)


def require_tf_keras(value: Any) -> None:
    if any(kind.__module__.startswith("keras.") for kind in type(value).__mro__):
        raise SetupError(
            f"{type(value).__name__} is from Keras 3, whose `fit` fails under "
            "MultiWorkerMirroredStrategy. Run Keras 3 on its torch backend, where a model is a "
            "torch module: set KERAS_BACKEND=torch, and use SyncValTrainer, `prepare_model` and "
            "ray_syncval.validate. Or, for Keras 2, write `import tf_keras as keras`."
        )


def _is_distributed(variable: Any) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def _is_per_replica(variable: Any) -> bool:
    on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return bool(on_read and _is_distributed(variable))


def _copies(variable: Any) -> Sequence[Any]:
    """The plain variables on this rank's devices."""
    return variable.values if _is_distributed(variable) else [variable]


def _checksum(variable: Any) -> Checksum:
    values = np.asarray(_copies(variable)[0].numpy())
    return values.shape, checksums([values])[0]


def _saved_value(variable: Any, values: list[Any]) -> Any:
    """TensorFlow saves a variable such as BatchNorm's mean as the aggregate of all replicas."""
    if _is_per_replica(variable) and variable.aggregation == tf.VariableAggregation.MEAN:
        return np.mean(values, axis=0).astype(values[0].dtype)
    if _is_per_replica(variable) and variable.aggregation == tf.VariableAggregation.SUM:
        return np.sum(values, axis=0).astype(values[0].dtype)
    return values[0]
