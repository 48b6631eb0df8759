"""`SyncValTrainer`."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ray.train.torch import TorchConfig, TorchTrainer

from ray_syncval._base.errors import SetupError
from ray_syncval._base.limits import Limits
from ray_syncval._metrics.build import named_metrics
from ray_syncval._ray.contract import checked_imports, require_train_v2
from ray_syncval._reduction.rules import Rules, flatten_rules

with checked_imports():
    from ray_syncval._ray.messages import Validation, WorkerSettings
    from ray_syncval._ray.scaling import as_scaling
    from ray_syncval._ray.trainer.mixin import SyncValMixin


class SyncValTrainer(SyncValMixin, TorchTrainer):
    """A `TorchTrainer` that reduces every report over all ranks, and that a `Tuner` accepts.

    Every rank must call `ray.train.report` equally often. Reducing makes the ranks' numbers one
    number. It cannot undo padding or a mean of batch means in the loop that computed them: for an
    exact score, call `validate` in the loop, or pass `val_data` and `val_metrics`.

    Args:
        train_loop_per_worker: As for `TorchTrainer`, like every argument not listed here.
        scaling_config: A `ScalingConfig` from `ray.train` or `ray.air`.
        reduce: A rule for each reported key that needs one. See `reduce_metrics`.
        timeout: Seconds that a rank waits for the others, 1800 by default. It is also the default
            for `validate` and `reduce_metrics` in the loop, as is `max_exchange_bytes`.
        val_data: What to validate on at each report: a loader, a function from the config to one,
            or a name in `datasets`. The model is the one given to `prepare_model`.
        val_metrics: The `metrics` of that pass. Its scores are added to the report. See `validate`.
        val_step: The `step` of that pass.
        val_presharded: The `presharded` of that pass.
        exact_datasets: The names in `datasets` to split without dropping rows. Their shards differ
            in length, so they suit validation and not training.
        max_exchange_bytes: The most that all ranks together may send in one exchange, 2 GiB by
            default.
        max_report_bytes: The largest report that may go into Ray's logs, 1 MiB by default.

    Example:
        >>> def train_loop():
        ...     rank = ray.train.get_context().get_world_rank()
        ...     ray.train.report({"loss": (1.0, 9.0)[rank]})
        >>> trainer = SyncValTrainer(train_loop, scaling_config=ScalingConfig(num_workers=2))
        >>> trainer.fit().metrics["loss"]
        5.0
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[[], Any] | Callable[[dict[str, Any]], Any],
        *,
        torch_config: TorchConfig | None = None,
        scaling_config: Any = None,
        reduce: Rules | None = None,
        timeout: float | None = None,
        val_data: Any = None,
        val_metrics: Mapping[str, Any] | None = None,
        val_step: Callable[[Any, Any], Any] | None = None,
        val_presharded: bool | None = None,
        exact_datasets: Collection[str] = (),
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
            flatten_rules(reduce),
            limits,
            _validation(val_data, val_metrics, val_step, val_presharded),
        )
        self._picks_backend = not (torch_config and torch_config.backend)
        super().__init__(  # type: ignore[call-arg]  # Ray annotates the name as V1's class.
            train_loop_per_worker,
            torch_config=copy.copy(torch_config),  # Ray writes its choice of backend into it.
            scaling_config=as_scaling(scaling_config),
            **trainer_options,
        )
        self._adopt(settings, exact_datasets, val_data if isinstance(val_data, str) else None)

    def _become_trial(self, *args: Any, **kwargs: Any) -> None:
        super()._become_trial(*args, **kwargs)
        if self._picks_backend and isinstance(self.backend_config, TorchConfig):
            self.backend_config.backend = None  # The trial's own `use_gpu` decides.


def _validation(data: Any, metrics: Any, step: Any, presharded: bool | None) -> Validation | None:
    if data is None and metrics is None and step is None and presharded is None:
        return None
    if data is None or metrics is None:
        raise SetupError("For the trainer to validate, pass both `val_data` and `val_metrics`.")
    if isinstance(data, Iterator):
        raise SetupError(
            "`val_data` is an iterator, which the first report would use up. "
            "Pass a function from the config to a new one."
        )
    named = {
        name: (metric, fn) if fn else metric
        for name, (metric, fn) in named_metrics(metrics).items()
    }
    return Validation(data, named, step, presharded)
