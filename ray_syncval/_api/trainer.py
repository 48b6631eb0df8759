"""`SyncValTrainer`."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray.train.torch import TorchConfig, TorchTrainer

from ray_syncval._base.limits import Limits
from ray_syncval._base.warn import warning_names
from ray_syncval._distributed.rules import Rules, flatten_rules
from ray_syncval._metrics.base import require_callable
from ray_syncval._ray.contract import checked_imports, require_train_v2
from ray_syncval._validation.run import PassOptions

with checked_imports():
    from ray_syncval._api.val_options import (
        refuse_unprefixed,
        require_arguments,
        require_step_for_datasets,
        validation_of,
    )
    from ray_syncval._ray.driver.trainer import SyncValMixin
    from ray_syncval._ray.messages import WorkerSettings
    from ray_syncval._ray.scaling import as_scaling


class SyncValTrainer(SyncValMixin, TorchTrainer):
    """A `TorchTrainer` that reduces every report over all ranks, and that a `Tuner` accepts.

    Every rank must call `ray.train.report` equally often. Where the loop validates, by hand or with
    Lightning or Transformers, every row counts once in the report that follows. For the same bits
    at any number of workers, pass `val_data` and `val_metrics`, or call `validate` in the loop.

    Args:
        train_loop_per_worker: As for `TorchTrainer`, like every argument not listed here.
        scaling_config: A `ScalingConfig` from `ray.train` or `ray.air`.
        reduce: A rule for each reported key that needs one. See `reduce_metrics`.
        timeout: Seconds that a rank waits for the others, 1800 by default. It is also the default
            for `validate` and `reduce_metrics` in the loop, as is `max_exchange_bytes`.
        exact_validation: False leaves the loop's own validation as under `TorchTrainer`, with its
            padded rows and each rank's own scores. Reports are still reduced.
        val_data: What to validate on at each report: a loader, a function from the config to one,
            a name in `datasets`, or a dict of these. The model is the `model=` of the report's
            `save_checkpoint`, or else the one given to `prepare_model`.
        val_metrics: The `metrics` of that pass. See `validate`. Its scores are added to the report,
            and take the place of the loop's own under the same names.
        val_step: The `step` of that pass, and likewise `val_presharded`, `val_expected_rows` and
            `val_max_batches`.
        data_parallel: A function from the config to `validate`'s `data_parallel`, which is called
            on every worker. It holds for reports, and is the default for calls in the loop.
        keep_rows: Whether passes keep what `compare` needs.
        resample: The default for `validate`'s option. So is `resample_by`.
        ignore_warnings: The names of warnings to leave out. Each warning gives its own.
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
        exact_validation: bool = True,
        val_data: Any = None,
        val_metrics: Mapping[str, Any] | None = None,
        val_step: Callable[[Any, Any], Any] | None = None,
        val_presharded: bool | Mapping[str, bool | None] | None = None,
        val_expected_rows: int | Mapping[str, int | None] | None = None,
        val_max_batches: int | Mapping[str, int | None] | None = None,
        data_parallel: Callable[[dict[str, Any]], Any] | None = None,
        keep_rows: bool = True,
        resample: bool = False,
        resample_by: Callable[..., Any] | None = None,
        ignore_warnings: Collection[str] = (),
        exact_datasets: Collection[str] = (),
        max_exchange_bytes: int | None = None,
        max_report_bytes: int | None = None,
        **trainer_options: Any,
    ) -> None:
        require_train_v2()
        require_callable("SyncValTrainer", resample_by=resample_by)
        limits = Limits().override(
            timeout=timeout,
            max_exchange_bytes=max_exchange_bytes,
            max_report_bytes=max_report_bytes,
        )
        refuse_unprefixed(trainer_options)
        if data_parallel is not None:
            require_arguments("data_parallel", data_parallel, "config")
        scaling = as_scaling(scaling_config)
        options = PassOptions(
            step=val_step,
            presharded=val_presharded,
            expected_rows=val_expected_rows,
            max_batches=val_max_batches,
        )
        validation = validation_of(val_data, val_metrics, options, scaling.min_workers)
        settings = WorkerSettings(
            flatten_rules(reduce),
            limits,
            validation,
            ignored_warnings=warning_names(ignore_warnings),
            keep_rows=keep_rows,
            resample=resample,
            resample_by=resample_by,
            exact_validation=exact_validation,
            data_parallel=data_parallel,
        )
        self._picks_backend = not (torch_config and torch_config.backend)
        super().__init__(  # type: ignore[call-arg]  # Ray annotates the name as V1's class.
            train_loop_per_worker,
            torch_config=copy.copy(torch_config),  # Ray writes its choice of backend into it.
            scaling_config=scaling,
            **trainer_options,
        )
        names = [exact_datasets] if isinstance(exact_datasets, str) else [*exact_datasets]
        names += [each for each in validation.sets if isinstance(each, str)] if validation else []
        self._adopt(settings, names)
        if validation:
            require_step_for_datasets(validation)

    def _become_trial(self, *args: Any, **kwargs: Any) -> None:
        super()._become_trial(*args, **kwargs)
        if self._picks_backend and isinstance(self.backend_config, TorchConfig):
            self.backend_config.backend = None  # The trial's own `use_gpu` decides.
