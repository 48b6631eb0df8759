"""Stands behind `ray.train.report` and its siblings in a worker, and reduces every report."""

import inspect
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray.train
from ray.train import Checkpoint, CheckpointUploadMode
from ray.train.constants import RAY_CHDIR_TO_TRIAL_DIR
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.train_fn_utils import (
    DistributedTrainFnUtils,
    set_train_fn_utils,
)
from ray.train.v2._internal.util import construct_user_exception_with_traceback
from ray.train.v2.api.reported_checkpoint import ReportedCheckpoint

from ray_syncval import _checkpoint_files as files
from ray_syncval import _storage
from ray_syncval._errors import SyncValError, describe
from ray_syncval._exchange import wire
from ray_syncval._exchange.channel import pin_channel
from ray_syncval._exchange.exchange import Exchange, too_large
from ray_syncval._limits import set_default_limits
from ray_syncval._log import logger, start_run
from ray_syncval._ray import pace
from ray_syncval._ray.frameworks import fresh_metrics
from ray_syncval._ray.inputs import mark_shard
from ray_syncval._ray.job import Job
from ray_syncval._ray.legacy import install_legacy_session
from ray_syncval._ray.prepared import PreparedModels
from ray_syncval._reduction import reduce_over
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.run import validate
from ray_syncval._values import plain


@dataclass(frozen=True)
class WrappedLoop:
    """The function that a worker runs: the user's loop inside a `Session`."""

    loop: Callable[[], Any]
    job: Job
    config: dict[str, Any]

    def __call__(self) -> Any:
        own_pace = pace.current
        assert own_pace is not None
        channel = pin_channel()
        farewell = "has returned from the training function."
        try:
            session = Session(self.job, self.config, own_pace)
            result = self.loop()
            session.finish()
            return result
        except pace.TrialStopped:
            return None
        except BaseException as error:
            farewell = f"has failed with {describe(error)}"
            raise
        finally:
            if channel is not None:
                channel.leave(farewell)
            own_pace.end()


class Session(DistributedTrainFnUtils):
    def __init__(self, job: Job, config: dict[str, Any], own_pace: pace.Pace) -> None:
        self._job = job
        self._config = config
        self._pace = own_pace
        self._context = get_train_context()
        self._storage = self._context.get_storage()
        self._models = PreparedModels()
        self._val_data: Any = None
        self._unused_rules = set(job.rules)
        self._reported: list[tuple[Checkpoint, dict[str, Any]]] = []
        start_run()
        set_default_limits(job.limits)
        if job.trial and os.environ.get(RAY_CHDIR_TO_TRIAL_DIR, "1") != "0":
            os.makedirs(job.trial.directory, exist_ok=True)
            os.chdir(job.trial.directory)
        self._next_index = Exchange("the storage check", job.limits).share(self._check_storage)[0]
        set_train_fn_utils(self)
        install_legacy_session(job.trial)

    def _check_storage(self) -> int:
        """Refuse storage that the driver cannot see, and find the trial's next checkpoint index."""
        fs = self._storage.storage_filesystem
        _storage.require_marker(fs, self._job.storage_marker)
        if not self._job.trial or self._context.get_world_rank():
            return 0
        indices = map(files.index_of, _storage.names_in(fs, self._storage.experiment_fs_path))
        return max((index + 1 for index in indices if index is not None), default=0)

    def finish(self) -> None:
        if self._unused_rules and self._context.get_world_rank() == 0:
            logger.warning(
                "`reduce` has rules for %s, but no report had such a key.",
                sorted(self._unused_rules),
            )

    def report(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint | None = None,
        checkpoint_dir_name: str | None = None,
        checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
        delete_local_checkpoint_after_upload: bool | None = None,
        checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
        validation: Any = False,
    ) -> None:
        self._pace.raise_if_stopped()
        exchange = Exchange("report", self._job.limits)
        ours = (
            checkpoint_upload_fn is None
            and checkpoint_upload_mode != CheckpointUploadMode.NO_UPLOAD
        )

        def describe_checkpoint() -> tuple[list[str] | None, str]:
            if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
                raise SyncValError(
                    f"The checkpoint is a {type(checkpoint).__name__}. Save it in a directory, "
                    "and pass ray.train.Checkpoint.from_directory(directory)."
                )
            name = self._directory_name(checkpoint_dir_name)
            if checkpoint is None:
                return None, name
            return files.contents(checkpoint.filesystem, checkpoint.path) if ours else [], name

        reduced, checkpoints, used = reduce_over(
            exchange, fresh_metrics(metrics), self._job.rules, describe_checkpoint
        )
        self._unused_rules -= used
        if self._job.validation:
            reduced.update(self._validate(reduced))
        self._check_size(reduced)
        listings = [listing for listing, _ in checkpoints]
        name = checkpoints[0][1]
        if ours:
            checkpoint_upload_fn = partial(self._upload, files.owned_by(exchange.rank, listings))
        if self._job.trial and checkpoint_upload_mode == CheckpointUploadMode.ASYNC:
            # Tune decides on a report together with its checkpoint, and the loop waits for that.
            checkpoint_upload_mode = CheckpointUploadMode.SYNC
        try:
            super().report(
                reduced,
                checkpoint,
                name,
                checkpoint_upload_mode,
                delete_local_checkpoint_after_upload,
                checkpoint_upload_fn,
                validation,
            )
        except Exception as error:
            # The other ranks have reported, so end the run even if the loop catches this.
            runner = self._context.execution_context.training_thread_runner
            runner.get_exception_queue().put(construct_user_exception_with_traceback(error))
            raise
        if self._job.trial:
            if any(listing is not None for listing in listings):
                self._note_checkpoint(
                    self._context.checkpoint if checkpoint else None, name, reduced
                )
            self._pace.await_turn()

    def _directory_name(self, asked: str | None) -> str:
        if self._job.trial:
            return files.directory_name(self._next_index, os.urandom(4).hex(), asked)
        return asked or str(self._storage.make_default_checkpoint_dir_name())

    def _stored(self, name: str) -> Checkpoint:
        path = posixpath.join(self._storage.experiment_fs_path, name)
        return Checkpoint(path, self._storage.storage_filesystem)

    def _upload(self, paths: list[str], checkpoint: Checkpoint, name: str) -> Checkpoint:
        stored = self._stored(name)
        try:
            files.upload(
                checkpoint.filesystem, checkpoint.path, paths, stored.filesystem, stored.path
            )
        except OSError as error:
            raise CheckpointNotStored(
                f"Rank {self._context.get_world_rank()} could not store the checkpoint at "
                f"{stored.path!r}: {error}. Earlier checkpoints are whole. If the storage is full, "
                "free some space or lower `num_to_keep`, then resume."
            ) from error
        return stored

    def _note_checkpoint(self, own: Checkpoint | None, name: str, metrics: dict[str, Any]) -> None:
        self._next_index += 1
        self._context.checkpoint = stored = own or self._stored(name)
        self._reported.append((stored, metrics))

    def _validate(self, reported: dict[str, Any]) -> dict[str, Any]:
        spec = self._job.validation
        assert spec is not None

        def prepare() -> tuple[Any, Any]:
            if clash := sorted(set(spec.metrics) & set(reported)):
                raise SyncValError(
                    f"{clash[0]!r} is both in the report and in `val_metrics`. Rename one of them, "
                    "or stop reporting the loop's own number."
                )
            return self._models.only(), self._validation_data(spec.data)

        found: list[Any] = []
        Exchange("report", self._job.limits).share(lambda: found.extend(prepare()))
        model, data = found
        scores = validate(model, data, spec.metrics, step=spec.step, presharded=spec.presharded)
        return dict(plain(scores))

    def _validation_data(self, given: Any) -> Any:
        if isinstance(given, str):
            return ray.train.get_dataset_shard(given)
        if not callable(given):
            return given
        if self._val_data is None or isinstance(self._val_data, Iterator):  # Those get used up.
            with preserved_randomness():
                self._val_data = given(self._config)
        return self._val_data

    def _check_size(self, reduced: dict[str, Any]) -> None:
        limit = self._job.limits.max_report_bytes
        if len(wire.dumps(reduced)) > limit:
            sizes = {name: len(wire.dumps(value)) for name, value in reduced.items()}
            raise too_large(sizes, "max_report_bytes", limit)

    def get_context(self) -> Any:
        if self._job.validation:
            frame = inspect.currentframe()
            self._models.notice(frame.f_back if frame else None)
        return super().get_context()

    def get_dataset_shard(self, dataset_info: Any) -> Any:
        origin = self._job.shards.get(dataset_info.dataset_name)
        if origin is None:
            raise KeyError(
                f"The trainer has no dataset {dataset_info.dataset_name!r}. "
                f"Its `datasets` are {sorted(self._job.shards)}."
            )
        shard = super().get_dataset_shard(dataset_info)
        mark_shard(shard, origin)
        return shard

    def get_all_reported_checkpoints(self, *args: Any, **kwargs: Any) -> list[ReportedCheckpoint]:
        if not self._job.trial:
            return super().get_all_reported_checkpoints(*args, **kwargs)
        # A trial's controller is busy waiting for this worker, and Tune does the deleting.
        self._reported = [
            (checkpoint, metrics)
            for checkpoint, metrics in self._reported
            if _storage.exists(checkpoint.filesystem, checkpoint.path)
        ]
        return [_committed(checkpoint, metrics) for checkpoint, metrics in self._reported]


class CheckpointNotStored(SyncValError, OSError):
    """An OSError too, so that Ray retries the upload if the store was only busy."""


def _committed(checkpoint: Checkpoint, metrics: dict[str, Any]) -> ReportedCheckpoint:
    status = getattr(ray.train, "ReportedCheckpointStatus", None)  # Newer than Ray 2.55.
    return ReportedCheckpoint(checkpoint, metrics, *([status.COMMITTED] if status else []))
