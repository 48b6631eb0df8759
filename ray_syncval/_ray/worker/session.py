"""Stands behind `ray.train.report` and its siblings in a worker, and reduces every report."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from ray.data import DataIterator
from ray.train import Checkpoint, CheckpointUploadMode, ReportedCheckpoint
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.train_fn_utils import (
    DistributedTrainFnUtils,
    set_train_fn_utils,
)

from ray_syncval._base.warn import logger, process_warnings
from ray_syncval._checkpoints.pending import (
    discard_pending,
    is_temporary,
    model_of,
    require_storable,
)
from ray_syncval._distributed import wire
from ray_syncval._distributed.exchange import too_large
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._distributed.reduce import reduce_over
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.auto_validation import (
    AutoValidation,
    PreparedModels,
    replacement_note,
    with_scores,
)
from ray_syncval._ray.worker.frameworks import FrameworkReports, frameworks_in_worker
from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.legacy_session import install_legacy_session
from ray_syncval._ray.worker.log import StepLog
from ray_syncval._ray.worker.reads import OwnReads
from ray_syncval._ray.worker.scores import AfterPass, Doubts, KeptRows, ScoreChecks
from ray_syncval._ray.worker.uploads import Delivery, RankCheckpoint, Uploads
from ray_syncval._results.caveats import CaveatFile
from ray_syncval._results.log_files import LogFiles
from ray_syncval._validation.loop import PassObserver
from ray_syncval._validation.run import PassOptions


class Session(DistributedTrainFnUtils):
    def __init__(
        self,
        context: RankContext,
        settings: WorkerSettings,
        config: dict[str, Any],
        gate: ReportGate,
    ) -> None:
        self.context = dataclasses.replace(context, session=self)
        self._settings = settings
        train = get_train_context()
        # Our report's exchange has agreed on the name, and is the barrier too.
        train._sync_checkpoint_dir_name_across_ranks = str  # type: ignore[method-assign,assignment]
        process_warnings.reset(settings.ignored_warnings)
        if settings.trial and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR", "1") != "0":
            os.makedirs(settings.trial.directory, exist_ok=True)
            os.chdir(settings.trial.directory)
        self._uploads = Uploads(train, settings, context.exchange("the storage check"))
        fs, directory = (
            train.get_storage().storage_filesystem,
            train.get_storage().experiment_fs_path,
        )
        rank, size = train.get_world_rank(), train.get_world_size()
        self._models = PreparedModels(keeps=settings.validation is not None)
        self._validation = settings.validation and AutoValidation(
            settings.validation, config, self._models
        )
        self._frameworks = FrameworkReports()
        self._reads = OwnReads(self._models.all, self._frameworks.is_evaluating)
        file = CaveatFile(fs, directory, settings.run)
        self._checks = None if rank else ScoreChecks(file, settings.dataset_rows)
        files = partial(LogFiles, fs, directory)
        self._log = StepLog(rank, size, settings.rules, files, context.layout or RunLayout())
        self._rows = KeptRows(fs, directory, settings.tuned_metrics)
        self._delivery = Delivery(gate, self._uploads, in_trial=settings.trial is not None)
        self._unused_rules = set(settings.rules)
        set_train_fn_utils(self)
        install_legacy_session(settings.trial)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._reads.watching(), frameworks_in_worker(exact=self._settings.exact_validation):
            yield

    def close(self, *, failed: bool) -> None:
        self._delivery.await_background()
        self._log.close(self._settings.limits.timeout, failed=failed)
        self._rows.close()
        if self._settings.trial:  # Elsewhere an upload may still be running.
            discard_pending()
        if self._checks is None:
            return
        self._checks.store()
        if not failed and (unused := self._unused_rules - self._log.used_rules):
            logger.warning(
                "`reduce` has rules for %s, but no report had such a key.", sorted(unused)
            )

    def log(self, values: Mapping[str, Any]) -> None:
        self._log.log(values)

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]:
        def note(scores: dict[str, Any]) -> None:
            self._frameworks.note_exact(scores)
            if self._checks:
                self._checks.note_pass(model, scores)

        keeps = self._settings.keep_rows if options.keep_rows is None else options.keep_rows
        return [AfterPass(note), *(self._rows.observers() if keeps else ())]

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
        self._delivery.await_turn()
        mode, upload_fn = checkpoint_upload_mode, checkpoint_upload_fn
        describe = partial(self._uploads.describe, checkpoint, checkpoint_dir_name, mode, upload_fn)
        reduced, brought = self._reduce(metrics, checkpoint, describe)
        with self._delivery.ending_run_on_error():
            in_place = mode == CheckpointUploadMode.NO_UPLOAD
            require_storable(checkpoint, [e.files is not None for e in brought], in_place=in_place)
        is_ours = any(each.source for each in brought)
        self._rows.report(metrics, reduced, brought[0].name if is_ours else None)
        exchange = self.context.exchange("report")
        delete = delete_local_checkpoint_after_upload
        if brought[exchange.rank].source and is_temporary(checkpoint):
            delete = True
        upload = self._uploads.arrange(exchange, brought, checkpoint, upload_fn, delete)
        if self._settings.trial and mode == CheckpointUploadMode.ASYNC:
            # Ray's thread for uploads cannot serve a warm worker's second trial.
            mode = CheckpointUploadMode.SYNC
        if upload.in_background:
            reduced = copy.deepcopy(reduced)
        arguments = checkpoint, brought[0].name, mode, upload.delete, upload.function, validation
        to_ray = super().report

        def send() -> None:
            to_ray(reduced, *arguments)
            if self._settings.trial:
                self._uploads.note(brought, reduced)

        self._delivery.deliver(send, in_background=upload.in_background)

    def _reduce(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint | None,
        describe: Callable[[], RankCheckpoint],
    ) -> tuple[dict[str, Any], list[RankCheckpoint]]:
        """The report as Ray will get it, and each rank's part of its checkpoint."""

        def extra() -> tuple[RankCheckpoint, Doubts | None, bool]:
            given = process_warnings.take_caveats()
            doubts = Doubts(given, self._frameworks.caveats(), self._reads.evaluated())
            return describe(), doubts if any(doubts) else None, self._log.has_sent

        self._models.all()  # Lets go of `prepare_model`'s frame.
        self._log.before_report()
        fresh, exchange = self._frameworks.fresh_metrics(metrics), self.context.exchange("report")
        reduced, extras, used = reduce_over(
            exchange, fresh, self._settings.rules, extra, run_layout=self.context.layout
        )
        self._log.after_report(any_sent=any(sent for *_, sent in extras))
        self._unused_rules -= used
        if self._validation:
            scores = self._validation.scores(self.context, model_of(checkpoint))
            if self._checks and (note := replacement_note(reduced, scores)):
                self._checks.add_once(note)
            reduced = with_scores(reduced, scores)
        self._check_size(reduced)
        if self._checks:
            doubts = [each or Doubts([], [], []) for _, each, _ in extras]
            self._checks.report(reduced, doubts, checkpoint)
        return reduced, [each for each, *_ in extras]

    def _check_size(self, reduced: dict[str, Any]) -> None:
        limit = self._settings.limits.max_report_bytes
        if len(wire.dumps(reduced)) > limit:
            sizes = {name: len(wire.dumps(value)) for name, value in reduced.items()}
            raise too_large(sizes, "max_report_bytes", limit)

    def get_checkpoint(self) -> Checkpoint | None:
        self._delivery.await_background()
        return cast(Checkpoint | None, super().get_checkpoint())

    def get_context(self) -> Any:
        self._models.notice()
        return super().get_context()

    def get_dataset_shard(self, dataset_info: Any) -> DataIterator:
        origin = self._settings.shards.get(dataset_info.dataset_name)
        if origin is None:
            raise KeyError(
                f"The trainer has no dataset {dataset_info.dataset_name!r}. "
                f"Its `datasets` are {sorted(self._settings.shards)}."
            )
        shard = super().get_dataset_shard(dataset_info)
        self.context.sources.mark(shard, origin, self._reads.watch_shard)
        return shard

    def get_all_reported_checkpoints(self, *args: Any, **kwargs: Any) -> list[ReportedCheckpoint]:
        if not self._settings.trial:
            return super().get_all_reported_checkpoints(*args, **kwargs)
        # A trial's controller is busy waiting for this worker, and Tune does the deleting.
        self._delivery.await_background()
        return self._uploads.still_stored()
