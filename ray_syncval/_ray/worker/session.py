"""Stands behind `ray.train.report` and its siblings in a worker, and reduces every report."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import ray.train
from ray.data import DataIterator
from ray.train import Checkpoint, CheckpointUploadMode, ReportedCheckpoint
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.train_fn_utils import (
    DistributedTrainFnUtils,
    set_train_fn_utils,
)

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import Caveat, process_warnings, warn
from ray_syncval._checkpoints.pending import (
    discard_pending,
    is_temporary,
    model_of,
    require_storable,
)
from ray_syncval._checkpoints.settings import noting_groups
from ray_syncval._distributed import wire
from ray_syncval._distributed.exchange import Exchange, too_large
from ray_syncval._distributed.groups import RunLayout
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.auto_validation import (
    AutoValidation,
    PreparedModels,
    replacement_note,
    with_scores,
)
from ray_syncval._ray.worker.frameworks import frameworks_in_worker
from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.legacy_session import legacy_session
from ray_syncval._ray.worker.log import StepLog
from ray_syncval._ray.worker.own_scores import OwnScores
from ray_syncval._ray.worker.reads import OwnReads, Read, split_faults
from ray_syncval._ray.worker.scores import Scored
from ray_syncval._ray.worker.together import Together
from ray_syncval._ray.worker.uploads import RankCheckpoint, Uploads
from ray_syncval._results.log_files import LogFiles
from ray_syncval._validation.loop import PassObserver
from ray_syncval._validation.run import PassOptions


class _Brought(NamedTuple):
    """What a rank adds to a report's exchange."""

    checkpoint: RankCheckpoint
    caveats: list[Caveat]  # Those that it has given since the last report.
    has_logged: bool
    reads: list[Read]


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
        self._gate = gate
        self._models = PreparedModels(keeps=settings.validation is not None)
        self._validation = settings.validation and AutoValidation(
            settings.validation, config, self._models
        )
        set_train_fn_utils(self)
        # Our report's exchange has agreed on the name, and is the barrier too.
        train: Any = get_train_context()
        train._sync_checkpoint_dir_name_across_ranks = str
        process_warnings.reset(settings.ignored_warnings)
        if settings.trial and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR", "1") != "0":
            os.makedirs(settings.trial.directory, exist_ok=True)
            os.chdir(settings.trial.directory)
        exchange = context.exchange("the storage check")
        self._rank = exchange.rank
        storage = ray.train.get_context().get_storage()
        place = storage.storage_filesystem, storage.experiment_fs_path
        self._reads = OwnReads(
            self._models.all, context.sources, self.note_read, exact=settings.exact_validation
        )
        self._own_scores = OwnScores(context.layout, self._reads.settle)
        self._scored = Scored(*place, settings.tuned_metrics, settings.run)
        self._uploads = Uploads(settings, exchange, gate.fail, self._scored.await_check)
        files, layout = partial(LogFiles, *place), context.layout or RunLayout()
        self._log = StepLog(exchange.rank, exchange.size, settings.rules, files, layout)
        self._unused_rules = set(settings.rules)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the loop. Whatever is changed in other packages for it is put back."""
        exact, timeout = self._settings.exact_validation, self._settings.limits.timeout
        with ExitStack() as undo:
            undo.enter_context(legacy_session(self._settings.trial))
            undo.enter_context(self._models.watching())
            undo.enter_context(self._reads.watching())
            undo.enter_context(noting_groups())
            undo.enter_context(frameworks_in_worker(exact=exact))
            if channel := self.context.connection.channel():
                together = Together(channel, timeout, self._gate.fail, self._reads.epochs)
                undo.enter_context(together.watching())
                if exact:
                    undo.enter_context(together.one_plateau(self._reduce_for_plateau))
                    undo.enter_context(self._own_scores.watching())
            yield

    def close(self, *, failed: bool) -> None:
        self._gate.await_background()
        self._log.close(self._settings.limits.timeout, failed=failed)
        self._scored.close()
        if self._settings.trial:  # Elsewhere an upload may still be running.
            discard_pending()
        if not (self._rank or failed) and (unused := self._unused_rules - self._log.used_rules):
            warn(f"`reduce` has rules for {sorted(unused)}, but no report had such a key.")

    # What our own functions and the frameworks' blocks call.

    def log(self, values: Mapping[str, Any]) -> None:
        self._log.log(values)

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]:
        how = {
            name: getattr(self._settings if getattr(options, name) is None else options, name)
            for name in ("keep_rows", "resample", "resample_by")
        }
        return self._scored.observers(model, **how)

    def note_scored(self, model: object) -> None:
        """The weights that `model` has now gave the scores of the next report."""
        self._scored.note(model)

    def note_read(self, rows: int, padding: int, model: object = None) -> None:
        """The loop has validated on this many rows of its rank's share, with `model` if known."""
        if self._settings.exact_validation:
            self._own_scores.note_read(rows, padding)
        if model is not None:
            self._scored.note(model)

    def reduce(
        self, exchange: Exchange, values: Mapping[str, Any], rules: Any, data_parallel: Any = None
    ) -> dict[str, Any]:
        """`reduce_metrics`, with the result that a report of the same values has."""
        return self._own_scores.reduce(
            exchange, values, rules, lambda: None, data_parallel=data_parallel
        )[0]

    def _reduce_for_plateau(self, value: float) -> float:
        name = "ReduceLROnPlateau.step"
        return float(self.reduce(self.context.exchange(name), {name: value}, None)[name])

    # What Ray's functions call.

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
        self._gate.await_turn()
        exchange, in_trial = self.context.exchange("report"), self._settings.trial is not None
        mode, upload_fn = checkpoint_upload_mode, checkpoint_upload_fn
        describe = partial(self._uploads.describe, checkpoint, checkpoint_dir_name, mode, upload_fn)
        reduced, brought = self._reduce_report(exchange, metrics, checkpoint, describe)
        parts = [each.checkpoint for each in brought]
        try:
            in_place = mode == CheckpointUploadMode.NO_UPLOAD
            require_storable(checkpoint, [p.files is not None for p in parts], in_place=in_place)
        except SetupError as error:  # The other ranks have reported, and must not wait.
            self._gate.fail(error)
            raise
        name = parts[0].name if any(each.source for each in parts) else None
        caveats = [caveat for each in brought for caveat in each.caveats]
        caveats += split_faults([each.reads for each in brought])
        self._scored.report(metrics, reduced, name, checkpoint, caveats)
        if mode != CheckpointUploadMode.SYNC or upload_fn:
            self._scored.await_check()
        delete = delete_local_checkpoint_after_upload
        if parts[self._rank].source and is_temporary(checkpoint):
            delete = True
        upload = self._uploads.arrange(exchange, parts, checkpoint, upload_fn, delete)
        if in_trial and mode == CheckpointUploadMode.ASYNC:
            # Ray's thread for uploads cannot serve a warm worker's second trial.
            mode = CheckpointUploadMode.SYNC
        if upload.in_background:
            reduced = copy.deepcopy(reduced)
        arguments = checkpoint, parts[0].name, mode, upload.delete, upload.function, validation
        to_ray, rays_latest = super().report, super().get_checkpoint

        def send() -> None:
            try:
                to_ray(reduced, *arguments)
            finally:
                self._uploads.discard_staged()
            if in_trial:
                self._uploads.note(parts, reduced, rays_latest())

        self._gate.deliver(send, to_tune=in_trial, in_background=upload.in_background)

    def _reduce_report(
        self,
        exchange: Exchange,
        metrics: dict[str, Any],
        checkpoint: Checkpoint | None,
        describe: Callable[[], RankCheckpoint],
    ) -> tuple[dict[str, Any], list[_Brought]]:
        """The report as Ray will get it, and what each rank brings besides."""

        def bring() -> _Brought:
            caveats = process_warnings.take_caveats()
            return _Brought(describe(), caveats, self._log.has_sent, reads)

        reads = self._reads.take()
        self._log.before_report()
        reduced, brought, used = self._own_scores.reduce(
            exchange, metrics, self._settings.rules, bring, is_report=True
        )
        self._log.after_report(any_sent=any(each.has_logged for each in brought))
        self._unused_rules -= used
        if self._validation:
            scores = self._validation.scores(self.context, model_of(checkpoint))
            if note := replacement_note(reduced, scores):
                self._scored.add_once(note)
            reduced = with_scores(reduced, scores)
        limit = self._settings.limits.max_report_bytes
        if len(wire.dumps(reduced)) > limit:
            sizes = {name: len(wire.dumps(value)) for name, value in reduced.items()}
            raise too_large(sizes, "max_report_bytes", limit)
        return reduced, brought

    def get_checkpoint(self) -> Checkpoint | None:
        self._gate.await_background()
        return self._uploads.latest or cast(Checkpoint | None, super().get_checkpoint())

    def get_dataset_shard(self, dataset_info: Any) -> DataIterator:
        origin = self._settings.shards.get(dataset_info.dataset_name)
        if origin is None:
            raise KeyError(
                f"The trainer has no dataset {dataset_info.dataset_name!r}. "
                f"Its `datasets` are {sorted(self._settings.shards)}."
            )
        shard = super().get_dataset_shard(dataset_info)
        self._reads.mark(shard, origin)
        return shard

    def get_all_reported_checkpoints(self, *args: Any, **kwargs: Any) -> list[ReportedCheckpoint]:
        if not self._settings.trial:
            return super().get_all_reported_checkpoints(*args, **kwargs)
        # A trial's controller is busy waiting for this worker, and Tune does the deleting.
        self._gate.await_background()
        return self._uploads.still_stored()
