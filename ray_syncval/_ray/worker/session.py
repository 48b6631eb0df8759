"""Stands behind `ray.train.report` and its siblings in a worker, and reduces every report."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.data import DataIterator
from ray.train import Checkpoint, CheckpointUploadMode, ReportedCheckpoint
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.train_fn_utils import (
    DistributedTrainFnUtils,
    set_train_fn_utils,
)
from ray.train.v2._internal.util import construct_user_exception_with_traceback

from ray_syncval._base.log import Caveat, logger, process_warnings
from ray_syncval._exchange import wire
from ray_syncval._exchange.exchange import too_large
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.frameworks.callbacks import FrameworkReports
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.auto_validation import AutoValidation
from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.legacy_session import install_legacy_session
from ray_syncval._ray.worker.uploads import Uploads
from ray_syncval._reduction.reduce import reduce_over
from ray_syncval._results.caveats import CaveatFile


class Session(DistributedTrainFnUtils):
    def __init__(
        self,
        context: RankContext,
        settings: WorkerSettings,
        config: dict[str, Any],
        gate: ReportGate,
    ) -> None:
        self._context = context
        self._settings = settings
        self._gate = gate
        self._train = get_train_context()
        self._validation = settings.validation and AutoValidation(
            settings.validation, config, context
        )
        self._frameworks = FrameworkReports()
        self._unused_rules = set(settings.rules)
        process_warnings.reset(settings.ignored_warnings)
        where = self._train.get_storage()
        self._file = CaveatFile(where.storage_filesystem, where.experiment_fs_path, settings.run)
        self._caveats: dict[Caveat, None] = {}
        if settings.trial and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR", "1") != "0":
            os.makedirs(settings.trial.directory, exist_ok=True)
            os.chdir(settings.trial.directory)
        self._uploads = Uploads(self._train, settings, context.exchange("the storage check"))
        set_train_fn_utils(self)
        install_legacy_session(settings.trial)

    def finish(self) -> None:
        if self._unused_rules and self._train.get_world_rank() == 0:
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
        self._gate.raise_if_stopped()
        exchange = self._context.exchange("report")
        in_place = checkpoint_upload_mode == CheckpointUploadMode.NO_UPLOAD
        by_us = checkpoint_upload_fn is None and not in_place
        describe = partial(
            self._uploads.describe, checkpoint, checkpoint_dir_name, by_us=by_us, in_place=in_place
        )
        reduced, brought, used = reduce_over(
            exchange, self._frameworks.fresh_metrics(metrics), self._settings.rules, describe
        )
        self._unused_rules -= used
        if self._validation:
            reduced.update(self._validation.scores(reduced, exchange))
        self._check_size(reduced)
        self._caveats.update(dict.fromkeys(process_warnings.take_caveats()))
        if exchange.rank == 0:
            self._file.store(list(self._caveats))
        if by_us:
            checkpoint_upload_fn = partial(self._uploads.upload, brought)
        if self._uploads.is_left_to_peer(brought):
            delete_local_checkpoint_after_upload = False
        if self._settings.trial and checkpoint_upload_mode == CheckpointUploadMode.ASYNC:
            # Tune decides on a report together with its checkpoint, and the loop waits for that.
            checkpoint_upload_mode = CheckpointUploadMode.SYNC
        try:
            super().report(
                reduced,
                checkpoint,
                brought[0].name,
                checkpoint_upload_mode,
                delete_local_checkpoint_after_upload,
                checkpoint_upload_fn,
                validation,
            )
        except Exception as error:
            # The other ranks have reported, so end the run even if the loop catches this.
            runner = self._train.execution_context.training_thread_runner
            runner.get_exception_queue().put(construct_user_exception_with_traceback(error))
            raise
        if self._settings.trial:
            self._uploads.note(brought, reduced)
            self._gate.await_turn()

    def _check_size(self, reduced: dict[str, Any]) -> None:
        limit = self._settings.limits.max_report_bytes
        if len(wire.dumps(reduced)) > limit:
            sizes = {name: len(wire.dumps(value)) for name, value in reduced.items()}
            raise too_large(sizes, "max_report_bytes", limit)

    def get_context(self) -> Any:
        if self._validation:
            self._validation.models.notice()
        return super().get_context()

    def get_dataset_shard(self, dataset_info: Any) -> DataIterator:
        origin = self._settings.shards.get(dataset_info.dataset_name)
        if origin is None:
            raise KeyError(
                f"The trainer has no dataset {dataset_info.dataset_name!r}. "
                f"Its `datasets` are {sorted(self._settings.shards)}."
            )
        shard = super().get_dataset_shard(dataset_info)
        self._context.sources.mark(shard, origin)
        return shard

    def get_all_reported_checkpoints(self, *args: Any, **kwargs: Any) -> list[ReportedCheckpoint]:
        if not self._settings.trial:
            return super().get_all_reported_checkpoints(*args, **kwargs)
        # A trial's controller is busy waiting for this worker, and Tune does the deleting.
        return self._uploads.still_stored()
