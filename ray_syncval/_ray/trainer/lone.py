"""A trainer's `fit()`, without Tune."""

import dataclasses
import posixpath
import threading
import uuid
from typing import Any, cast

import ray
from ray.train import WorkerGroupError
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_syncval._base import storage
from ray_syncval._base.log import logger
from ray_syncval._ray.console import cause_of, print_late_lines
from ray_syncval._ray.controller.lone import LoneController
from ray_syncval._ray.driver.pairing import warn_of_lone_run
from ray_syncval._ray.scaling import resource_warnings
from ray_syncval._ray.trainer.base import ReducingTrainer
from ray_syncval._ray.v2_types import Result
from ray_syncval._results.caveats import warn_of_caveats


class LoneTrainer(ReducingTrainer):
    def fit(self) -> Result:
        """Train without Tune. The result's `metrics` are the last report, reduced."""
        where = self.run_config.storage_context
        marker = posixpath.join(where.experiment_fs_path, storage.new_marker_name())
        self._settings = dataclasses.replace(
            self._settings, storage_marker=marker, run=uuid.uuid4().hex[:8]
        )
        storage.write_marker(where.storage_filesystem, marker)
        try:
            result = cast(Result, super().fit())
        except WorkerGroupError as error:
            if (
                error.worker_failures
            ):  # Ray's text ends with a traceback that it may have cut short.
                error.args = (f"{str(error).rstrip()}\n\n{cause_of(error.worker_failures)}",)
            print_late_lines()
            raise
        finally:
            storage.discard(where.storage_filesystem, marker)
        if result.metrics_dataframe is not None:  # Train's Result has no place for a config.
            result.metrics_dataframe.attrs["config"] = _Uncopied(self.train_loop_config or {})
        warn_of_lone_run(result)
        warn_of_caveats([(where.storage_filesystem, where.experiment_fs_path)], self._settings.run)
        return result

    def _initialize_and_run_controller(self, **options: object) -> Result:
        for warning in resource_warnings(self.scaling_config, bool(self.datasets)):
            logger.warning(warning)
        here = ray.get_runtime_context().get_node_id()
        remote: Any = ray.remote
        actor_class = remote(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
            runtime_env={
                "env_vars": {
                    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
                    **get_env_vars_to_propagate(),
                }
            },
        )(LoneController)
        controller = actor_class.remote(**options)
        if threading.current_thread() is threading.main_thread():
            self._register_sigint_handler(controller)
        ray.get(controller.run.remote())
        result: Result = ray.get(controller.get_result.remote())
        return result


class _Uncopied(dict[str, object]):
    """pandas deep-copies a frame's `attrs` in every operation, and a config may be large."""

    def __deepcopy__(self, memo: object) -> "_Uncopied":
        return self
