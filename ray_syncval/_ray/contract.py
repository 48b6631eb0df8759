"""What we need from Ray beyond its public API, and one clear error if a Ray lacks any of it.

An import that fails names the missing piece by itself. The attributes below are those that we
override or that Ray looks up, where a missing one would not fail but go unnoticed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import ray

from ray_syncval._errors import SyncValError

SUPPORTED = ">=2.55,<2.62"
_V2 = "ray.train.v2._internal.execution"
ATTRIBUTES = {
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": (
        "_create_default_callbacks",
        "_get_train_func",
        "_initialize_and_run_controller",
        "_register_sigint_handler",
    ),
    f"{_V2}.controller:TrainController": (
        "_build_result",
        "_poll_workers",
        "_run_control_loop_iteration",
        "_set_state",
        "_start_worker_group",
        "worker_group_cls",
    ),
    f"{_V2}.worker_group.worker_group:": ("SynchronizationActor",),
    f"{_V2}.worker_group.worker_group:WorkerGroup": (
        "_create_placement_group",
        "_create_workers",
        "_start_impl",
        "_worker_cls",
    ),
    f"{_V2}.worker_group.worker:RayTrainWorker": ("init_train_context", "shutdown"),
    f"{_V2}.checkpoint.checkpoint_manager:CheckpointManager": ("_write_state_to_storage",),
    f"{_V2}.scaling_policy:FixedScalingPolicy": (
        "_cancel_resource_request",
        "_maybe_send_resource_request",
    ),
    "ray.train.v2.api.config:ScalingConfig": ("_resources_per_worker_not_none",),
    "ray.train._internal.checkpoint_manager:_CheckpointManager": ("_get_checkpoint_score",),
    "ray.train._internal.session:": ("_session",),
    "ray.train._internal.storage:_FilesystemSyncer": ("_sync_up_command",),
    "ray.train._internal.syncer:_BackgroundSyncer": ("_should_continue_existing_sync",),
    "ray.tune.execution.experiment_state:_ExperimentCheckpointManager": (
        "sync_up_experiment_state",
    ),
    "ray.tune.execution.tune_controller:TuneController": (
        "_mark_trial_to_checkpoint",
        "experiment_state_file_name",
        "experiment_state_path",
    ),
    "ray.data.iterator:": ("_IterableFromIterator",),
    "ray.data:DataIterator": ("_iter_batches",),
    "ray.data:DataContext": ("_set_current",),
}


def missing_names() -> list[str]:
    missing = []
    for home, names in ATTRIBUTES.items():
        module, _, owner = home.partition(":")
        holder: object = import_module(module)
        holder = getattr(holder, owner, None) if owner else holder
        missing += [f"{home.rstrip(':')}.{name}" for name in names if not hasattr(holder, name)]
    return missing


def require_train_v2() -> None:
    from ray.train.v2._internal.constants import is_v2_enabled

    if not is_v2_enabled():
        raise SyncValError(
            "Ray Train V1 is switched on, and ray_syncval builds on V2. Before Ray is imported, "
            "unset RAY_TRAIN_V2_ENABLED or set it to 1. ray.air.session keeps working."
        )


@cache
def _require_names() -> None:
    if missing := missing_names():
        raise _unsupported(", ".join(missing))


def _unsupported(what: str) -> SyncValError:
    return SyncValError(
        f"Ray {ray.__version__} lacks something that ray_syncval needs ({what}). "
        f"Install a Ray that it supports: pip install 'ray[train,tune,air]{SUPPORTED}'."
    )


@contextmanager
def checked_imports() -> Iterator[None]:
    """Wraps the imports of `_ray`'s modules."""
    try:
        require_train_v2()
        _require_names()
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        raise _unsupported(str(error)) from error
