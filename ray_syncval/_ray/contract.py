"""All that we need from Ray beyond its public API, and one clear error if a Ray lacks any of it."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from ray_syncval._base.errors import SetupError

T = TypeVar("T")


def find(home: str) -> object:
    """The object at "module" or "module:Class.method", or None if there is none."""
    module, _, path = home.partition(":")
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    try:
        return attrgetter(path)(found) if path else found
    except AttributeError:
        return None


def has(owner: object, name: str) -> bool:
    """Whether `name` is an attribute of `owner` or its instances, or occurs in that function."""
    if code := _code(owner):
        return name in (*code.co_varnames, *code.co_cellvars, *code.co_consts)
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    methods = (value for base in getattr(owner, "__mro__", ()) for value in vars(base).values())
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for code in map(_code, methods)
        if code and name in code.co_names
        for step in dis.get_instructions(code)
    )


def _code(function: object) -> CodeType | None:
    return inspect.unwrap(function).__code__ if inspect.isfunction(function) else None


# Most of these would not fail by themselves: an override that Ray no longer calls, or an attribute
# that it no longer reads, loses checkpoints or rows in silence. A test finds any use in `_ray/`
# that is not listed here, and any entry that is not used.
SUPPORTED = ">=2.55,<2.62"
# Each table maps a module, a class or a function to names in it.
Table = Mapping[str, tuple[str, ...]]

_TRANSFORMERS = "ray.train.huggingface.transformers"
_MLFLOW = "ray.air.integrations.mlflow"
# These import other libraries, so only our tests check them.
INTEGRATIONS = _TRANSFORMERS, _MLFLOW
_V1 = "ray.train._internal"
_V2 = "ray.train.v2._internal"
_RUN = f"{_V2}.execution"
_TRAINER = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer"
_CONTROLLER = f"{_RUN}.controller:TrainController"
_GROUP = f"{_RUN}.worker_group.worker_group:WorkerGroup"
_TRAIN_CHECKPOINTS = f"{_RUN}.checkpoint.checkpoint_manager:CheckpointManager"
_TUNE = "ray.tune.execution.tune_controller:TuneController"
_TUNE_CHECKPOINTS = f"{_V1}.checkpoint_manager:_CheckpointManager"
_SNAPSHOTS = "ray.tune.execution.experiment_state:_ExperimentCheckpointManager"
_TRAINABLE = "ray.tune.trainable:FunctionTrainable"

# What we import, or recognise by its name.
IMPORTED: Table = {
    "ray._private.ray_logging": ("stderr_deduplicator", "stdout_deduplicator"),
    "ray._private.state": ("state",),
    "ray._private.worker": ("print_worker_logs",),
    "ray.data.iterator": ("_IterableFromIterator",),
    f"{_V1}.session": ("_FutureTrainingResult", "_TrainingResult"),
    f"{_TRANSFORMERS}._transformers_utils": ("RayTorchIterableDataset",),
    "ray.train.torch.train_loop_utils": ("_WrappedDataLoader",),
    f"{_V2}.callbacks": ("DatasetsCallback",),
    f"{_V2}.callbacks.placement_group_callback": ("PlacementGroupCleanerCallback",),
    f"{_V2}.callbacks.preemption_callback": ("PreemptionCallback",),
    f"{_V2}.callbacks.user_callback": ("UserCallbackHandler",),
    f"{_V2}.constants": ("CHECKPOINT_MANAGER_SNAPSHOT_FILENAME",),
    f"{_V2}.exceptions": ("UserExceptionWithTraceback",),
    f"{_RUN}.context": ("get_train_context",),
    f"{_RUN}.controller": ("TrainController",),
    f"{_RUN}.failure_handling": ("create_failure_policy",),
    f"{_RUN}.preemption": ("PreemptionWatcher",),
    f"{_RUN}.scaling_policy": ("FixedScalingPolicy",),
    f"{_RUN}.train_fn_utils": ("DistributedTrainFnUtils", "set_train_fn_utils"),
    f"{_RUN}.worker_group.placement_group_handle": ("DefaultPlacementGroupHandle",),
    f"{_RUN}.worker_group.worker": ("RayTrainWorker",),
    f"{_RUN}.worker_group.worker_group": ("WorkerGroup",),
    "ray.train.v2.api.data_parallel_trainer": ("DataParallelTrainer",),
    "ray.tune.execution.tune_controller": ("TuneController",),
    "ray.tune.impl.tuner_internal": ("TunerInternal",),
    "ray.tune.result": (
        "AUTO_RESULT_KEYS",
        "DEFAULT_METRIC",
        "RESULT_DUPLICATE",
        "SHOULD_CHECKPOINT",
    ),
    "ray.tune.trainable": ("FunctionTrainable",),
}

# What our subclasses define in the place of Ray's, and count on Ray to call.
OVERRIDDEN: Table = {
    _TRAINER: (
        "_create_default_callbacks",
        "_get_train_func",
        "_initialize_and_run_controller",
        "fit",
    ),
    _CONTROLLER: ("_poll_workers", "_start_worker_group", "get_result", "worker_group_cls"),
    _GROUP: (
        "_create_placement_group",
        "_create_workers",
        "_get_poll_tasks",
        "_start_impl",
        "_worker_cls",
        "shutdown",
    ),
    _TRAINABLE: (
        "_trainable_func",
        "cleanup",
        "default_resource_request",
        "load_checkpoint",
        "reset",
        "reset_config",
        "setup",
        "step",
    ),
    f"{_V2}.callbacks:DatasetsCallback": ("before_init_train_context",),
    f"{_RUN}.scaling_policy:FixedScalingPolicy": (
        "_cancel_resource_request",
        "_maybe_send_resource_request",
        "after_controller_start",
    ),
    f"{_RUN}.train_fn_utils:DistributedTrainFnUtils": (
        "get_all_reported_checkpoints",
        "get_checkpoint",
        "get_dataset_shard",
        "report",
    ),
    f"{_RUN}.worker_group.placement_group_handle:DefaultPlacementGroupHandle": ("shutdown",),
    f"{_RUN}.worker_group.worker:RayTrainWorker": ("run_train_fn", "shutdown"),
}

# What we set on Ray's objects, and count on Ray to read.
PATCHED: Table = {
    _SNAPSHOTS: ("_storage", "_sync_every_n_trial_checkpoints", "sync_up_experiment_state"),
    f"{_TRANSFORMERS}:RayTrainReportCallback": ("on_save",),
    _TRAINABLE: ("_last_result", "_last_training_result"),
    _TRAINER: (
        "data_config",
        "run_config",
        "scaling_config",
        "train_loop_config",
        "train_run_context",
    ),
    _TRAIN_CHECKPOINTS: ("_write_state_to_storage",),
    _TUNE: ("_reuse_actors",),
    _TUNE_CHECKPOINTS: ("_checkpoint_config", "_checkpoint_results", "_latest_checkpoint_result"),
    "ray._private.worker:Worker": ("should_capture_child_tasks_in_placement_group",),
    "ray.air.execution._internal.actor_manager:RayActorManager": (
        "_resource_manager",
        "schedule_actor_task",
    ),
    "ray.data:DataIterator": ("_create_batch_iterator", "_iter_batches", "_to_ref_bundle_iterator"),
    "ray.data._internal.block_batching.iter_batches:BatchIterator": ("_prefetch_blocks",),
    "ray.train.torch": ("prepare_model",),
    "ray.train.torch.train_loop_utils:_WrappedDataLoader": ("_prefetch_next_batch", "next_batch"),
    "ray.train.v2.api.data_parallel_trainer": ("TrainController",),
    "ray.train:DataConfig": ("_datasets_to_split",),
    f"{_V1}.session": ("_session",),
    f"{_V1}.storage:_FilesystemSyncer": ("_sync_up_command",),
    f"{_V1}.storage:StorageContext": ("current_checkpoint_index", "syncer"),
    f"{_RUN}.context:TrainContext": ("_sync_checkpoint_dir_name_across_ranks",),
    f"{_RUN}.worker_group.state": ("_shutdown_sync_actor", "_shutdown_workers"),
    f"{_RUN}.worker_group.worker_group": ("SynchronizationActor",),
    "ray.tune.callback:CallbackList": ("_callbacks",),
    "ray.tune.logger:LoggerCallback": ("_restore_from_remote",),
    "ray.tune.schedulers:PopulationBasedTraining": ("_next_perturbation_sync",),
}

# What we read or call on them.
READ: Table = {
    _CONTROLLER: (
        "_checkpoint_manager",
        "_health_check_interval_s",
        "_worker_group_callbacks_to_propagate",
    ),
    _GROUP: ("_world_rank_to_ongoing_poll",),
    _TRAINABLE: ("_storage",),
    _TRAIN_CHECKPOINTS: ("_current_report_index",),
    "ray.tune.schedulers:ResourceChangingScheduler": ("_resources_allocation_function",),
    _TUNE: (
        "_actor_manager",
        "_callbacks",
        "_checkpoint_manager",
        "_cleanup_cached_actors",
        "_mark_trial_to_checkpoint",
        "_resetting_trials",
        "_set_trial_status",
    ),
    "ray.data:DataContext": ("_set_current",),
    "ray.data:DataIterator._iter_batches": ("batch_size", "drop_last", "local_shuffle_buffer_size"),
    "ray.data._internal.iterator.iterator_impl:DataIteratorImpl": ("_base_dataset",),
    "ray.data._internal.iterator.stream_split_iterator:StreamSplitDataIterator": ("_coord_actor",),
    f"{_MLFLOW}:MLflowLoggerCallback": ("_trial_runs",),
    "ray.train:DataConfig": ("_enable_shard_locality",),
    "ray.train.torch.train_loop_utils:_WrappedDataLoader": ("_dataloader",),
    f"{_V1}.storage:StorageContext": ("_timestamp",),
    f"{_V1}.syncer:_BackgroundSyncer": ("_should_continue_existing_sync",),
    f"{_V2}.callbacks.preemption_callback:PreemptionCallback": ("_poll_interval_s",),
    f"{_RUN}.preemption:PreemptionWatcher": ("_stop_event",),
    "ray.tune:ResultGrid": ("_experiment_analysis",),
    "ray.tune:Result": ("_storage_filesystem",),
    "ray.tune.trainable.function_trainable:wrap_function": (
        "__mixins__",
        "_resources",
    ),
    "ray.tune.schedulers:PopulationBasedTraining": (
        "_hyperparam_mutations",
        "_perturbation_interval",
        "_synch",
        "_trial_state",
    ),
    "ray.tune.schedulers:ASHAScheduler": ("_mode",),
    "ray.tune.schedulers.pbt:_PBTTrialState": ("last_checkpoint", "last_result", "last_train_time"),
}

# What we also read or call on Ray's internal classes, under names that look public.
MEMBERS: Table = {
    _CONTROLLER: ("get_worker_group",),
    _GROUP: ("execute", "get_workers", "has_started", "poll_status"),
    _TRAINER: ("backend_config", "datasets", "train_loop_per_worker", "validation_config"),
    _TUNE: (
        "experiment_state_path",
        "get_live_trials",
        "get_trials",
        "resumed",
        "scheduler_alg",
        "search_alg",
    ),
    f"{_TRANSFORMERS}._transformers_utils:RayTorchIterableDataset": ("data_iterable",),
    "ray._private.state:state": ("get_draining_nodes",),
    "ray.tune.impl.tuner_internal:TunerInternal": ("get_run_config",),
    "ray.tune.search:SearchAlgorithm": ("on_trial_complete",),
    "ray.data.block:BlockMetadata": ("num_rows",),
    "ray.data._internal.execution.interfaces:RefBundle": ("block_refs", "metadata", "size_bytes"),
    f"{_V1}.session:_FutureTrainingResult": ("future",),
    f"{_V1}.storage:StorageContext": (
        "experiment_dir_name",
        "experiment_fs_path",
        "persist_artifacts",
        "storage_filesystem",
        "trial_fs_path",
        "trial_working_directory",
    ),
    f"{_RUN}.context:TrainContext": ("get_result_queue",),
    # `Barriers` stands in for this actor.
    f"{_RUN}.checkpoint.sync_actor:SynchronizationActor": ("broadcast_from_rank_zero",),
    f"{_RUN}.worker_group.poll:WorkerGroupPollStatus": ("errors", "finished", "worker_statuses"),
    f"{_RUN}.worker_group.poll:WorkerStatus": ("error", "running", "training_report"),
    f"{_RUN}.worker_group.worker:ActorMetadata": ("node_id",),
    f"{_RUN}.worker_group.worker:Worker": ("actor",),
}

TABLES = IMPORTED, OVERRIDDEN, PATCHED, READ, MEMBERS

# Only Ray's C++ knows these, and it fails the call that names one that it does not know.
IN_CORE = ("_ray_system", "__ray_call__")
# We clear these on our copy of a dataset's shard, which does no harm where Ray has none.
OPTIONAL = ("_active_epoch", "_checkpointer")

# Variables of `tune.run`, which Tune passes on to no trainable or callback, so we read its frame.
ARGUMENTS: Table = {
    "ray.tune.tune:run": ("metric", "mode", "raise_on_failed_trial", "reuse_actors", "experiments")
}

# The oldest Ray that we support lacks these, and then we have no use for them.
_NEWER = (f"{_V2}.callbacks.preemption_callback", f"{_RUN}.preemption")


@cache
def missing_names(*, in_integration: bool = False) -> list[str]:
    """What this Ray lacks."""
    missing = []
    for home, names in (entry for table in (*TABLES, ARGUMENTS) for entry in table.items()):
        if home.startswith(INTEGRATIONS) != in_integration:
            continue
        if (owner := find(home)) is not None:
            missing += [f"{home}.{name}" for name in names if not has(owner, name)]
        elif home.partition(":")[0] not in _NEWER:
            missing.append(home)
    return missing


def require_train_v2() -> None:
    # Ray makes its choice at import, and exports this class only for V2.
    if not hasattr(import_module("ray.train"), "UserCallback"):
        raise SetupError(
            "Ray Train V1 is switched on, and ray_syncval builds on V2. Before Ray is imported, "
            "unset RAY_TRAIN_V2_ENABLED or set it to 1. ray.air.session keeps working."
        )


def _unsupported(what: str) -> SetupError:
    return SetupError(
        f"Ray {import_module('ray').__version__} lacks something that ray_syncval needs ({what}). "
        f"Install a Ray that it supports: pip install 'ray[train,tune,air]{SUPPORTED}'."
    )


@contextmanager
def checked_imports() -> Iterator[None]:
    """Wraps the imports of `_ray`'s modules."""
    try:
        require_train_v2()
        if missing := missing_names():
            raise _unsupported(", ".join(missing))
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "ray":
            raise
        raise _unsupported(str(error)) from error


def callers() -> Iterator[FrameType]:
    """The present frame and those above it, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def calling(kind: type[T]) -> T | None:
    """The object of this class of Ray's, if one of its methods is on the stack."""
    frames = (each for each in callers() if each.f_globals.get("__name__") == kind.__module__)
    selves = (frame.f_locals.get("self") for frame in frames)
    return next((each for each in selves if isinstance(each, kind)), None)


def copy_function(function: Any, **names: object) -> Any:
    """A copy of one of Ray's, which finds `names` in the place of its module's."""
    seen = {**function.__globals__, **names}
    copy = FunctionType(function.__code__, seen, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
