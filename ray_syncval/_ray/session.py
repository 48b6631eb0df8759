"""Stands behind `ray.train.report` and its siblings in a worker, and reduces every report."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray.train import Checkpoint, CheckpointUploadMode
from ray.train.constants import RAY_CHDIR_TO_TRIAL_DIR
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.train_fn_utils import (
    DistributedTrainFnUtils,
    set_train_fn_utils,
)
from ray.train.v2._internal.util import construct_user_exception_with_traceback
from ray.train.v2.api.reported_checkpoint import ReportedCheckpoint

from ray_syncval._errors import describe
from ray_syncval._exchange import wire
from ray_syncval._exchange.channel import pin_channel
from ray_syncval._exchange.exchange import Exchange, too_large
from ray_syncval._limits import set_default_limits
from ray_syncval._log import logger, start_run
from ray_syncval._ray import pace
from ray_syncval._ray.auto_validation import AutoValidation
from ray_syncval._ray.frameworks import fresh_metrics
from ray_syncval._ray.inputs import mark_shard
from ray_syncval._ray.job import Job
from ray_syncval._ray.legacy import install_legacy_session
from ray_syncval._ray.uploads import Uploads
from ray_syncval._reduction import reduce_over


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
            result = None
            with suppress(pace.TrialStopped):
                result = self.loop()
            session.finish()
            return result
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
        self._pace = own_pace
        self._context = get_train_context()
        self._validation = job.validation and AutoValidation(job.validation, config)
        self._unused_rules = set(job.rules)
        start_run()
        set_default_limits(job.limits)
        if job.trial and os.environ.get(RAY_CHDIR_TO_TRIAL_DIR, "1") != "0":
            os.makedirs(job.trial.directory, exist_ok=True)
            os.chdir(job.trial.directory)
        self._uploads = Uploads(self._context, job)
        set_train_fn_utils(self)
        install_legacy_session(job.trial)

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
        in_place = checkpoint_upload_mode == CheckpointUploadMode.NO_UPLOAD
        by_us = checkpoint_upload_fn is None and not in_place
        offer = partial(
            self._uploads.offer, checkpoint, checkpoint_dir_name, by_us=by_us, in_place=in_place
        )
        reduced, offers, used = reduce_over(
            exchange, fresh_metrics(metrics), self._job.rules, offer
        )
        self._unused_rules -= used
        if self._validation:
            reduced.update(self._validation.scores(reduced, exchange))
        self._check_size(reduced)
        if by_us:
            checkpoint_upload_fn = partial(self._uploads.upload, offers)
        if self._uploads.is_left_to_peer(offers):
            delete_local_checkpoint_after_upload = False
        if self._job.trial and checkpoint_upload_mode == CheckpointUploadMode.ASYNC:
            # Tune decides on a report together with its checkpoint, and the loop waits for that.
            checkpoint_upload_mode = CheckpointUploadMode.SYNC
        try:
            super().report(
                reduced,
                checkpoint,
                offers[0].name,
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
            self._uploads.note(offers, reduced)
            self._pace.await_turn()

    def _check_size(self, reduced: dict[str, Any]) -> None:
        limit = self._job.limits.max_report_bytes
        if len(wire.dumps(reduced)) > limit:
            sizes = {name: len(wire.dumps(value)) for name, value in reduced.items()}
            raise too_large(sizes, "max_report_bytes", limit)

    def get_context(self) -> Any:
        if self._validation:
            frame = inspect.currentframe()
            self._validation.models.notice(frame.f_back if frame else None)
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
        return self._uploads.still_stored()
