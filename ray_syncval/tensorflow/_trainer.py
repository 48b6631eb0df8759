"""`SyncValTensorflowTrainer`."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from ray.train.tensorflow import TensorflowConfig, TensorflowTrainer

from ray_syncval._base.limits import Limits
from ray_syncval._base.warn import warning_names
from ray_syncval._distributed.rules import Rules, flatten_rules
from ray_syncval._ray.contract import checked_imports, require_train_v2
from ray_syncval.tensorflow._fit import in_worker

with checked_imports():
    from ray_syncval._ray.driver.trainer import SyncValMixin
    from ray_syncval._ray.messages import WorkerSettings
    from ray_syncval._ray.scaling import as_scaling
    from ray_syncval._ray.worker.tensorflow import WithGloo


class SyncValTensorflowTrainer(SyncValMixin, TensorflowTrainer):
    """A `TensorflowTrainer` that reduces every report over all ranks, and that a `Tuner` accepts.

    Every rank must call `ray.train.report` equally often. For an exact score, report the result of
    `ray_syncval.tensorflow.validate`.

    `reduce`, `timeout`, `exact_datasets`, `ignore_warnings`, `max_exchange_bytes` and
    `max_report_bytes` are as for `SyncValTrainer`. Every other argument is as for
    `TensorflowTrainer`.

    Example:
        >>> scaling = ScalingConfig(num_workers=2)
        >>> tuner = tune.Tuner(SyncValTensorflowTrainer(train_loop, scaling_config=scaling))
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[[], Any] | Callable[[dict[str, Any]], Any],
        *,
        tensorflow_config: TensorflowConfig | None = None,
        scaling_config: Any = None,
        reduce: Rules | None = None,
        timeout: float | None = None,
        exact_datasets: Collection[str] = (),
        ignore_warnings: Collection[str] = (),
        max_exchange_bytes: int | None = None,
        max_report_bytes: int | None = None,
        **trainer_options: Any,
    ) -> None:
        require_train_v2()
        limits = Limits().override(
            timeout=timeout,
            max_exchange_bytes=max_exchange_bytes,
            max_report_bytes=max_report_bytes,
        )
        settings = WorkerSettings(
            flatten_rules(reduce), limits, ignored_warnings=warning_names(ignore_warnings)
        )
        super().__init__(  # type: ignore[call-arg]  # Ray annotates the name as V1's class.
            train_loop_per_worker,
            tensorflow_config=WithGloo(tensorflow_config or TensorflowConfig(), in_worker),
            scaling_config=as_scaling(scaling_config),
            **trainer_options,
        )
        # Ray sets this too, but only after its own imports have bound `tf.keras` to Keras 3.
        runtime_env = dict(self.run_config.worker_runtime_env or {})
        runtime_env["env_vars"] = {"TF_USE_LEGACY_KERAS": "1", **runtime_env.get("env_vars", {})}
        self.run_config = copy.copy(self.run_config)
        self.run_config.worker_runtime_env = runtime_env
        self._refresh_context()
        self._adopt(settings, exact_datasets)

    def _workers_can_stay_warm(self) -> bool:
        return False  # TensorFlow joins one cluster in the life of a process.
