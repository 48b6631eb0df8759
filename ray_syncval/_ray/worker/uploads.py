"""A worker's part in storing the checkpoints that the ranks report."""

import os
import posixpath
import shutil
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray.train
from pyarrow.fs import FileSystem, LocalFileSystem
from ray.train import Checkpoint, CheckpointUploadMode, ReportedCheckpoint

from ray_syncval._base import storage
from ray_syncval._base.errors import RankTimeoutError, SyncValError
from ray_syncval._base.warn import warn
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.staging import stage
from ray_syncval._results import checkpoint_files as files

# Equal paths say nothing, even on one host name: containers have disks of their own, and hosts
# share mounts. So each rank leaves a token in its directory, and looks for those of the others.
TOKEN_PREFIX = ".syncval_rank_"


def find_sharers(exchange: Exchange, place: tuple[FileSystem, str] | None) -> list[int]:
    """For each rank, the lowest rank that has its directory. Every rank must call this.

    `place` is this rank's directory, or None if no other rank could have it.
    """
    rank, prefix = exchange.rank, f"{TOKEN_PREFIX}{exchange.from_root(lambda: uuid.uuid4().hex)}_"

    def leave_token() -> None:
        # A directory that cannot be written counts as private. Nobody can delete that either.
        if place is not None:
            fs, path = place[0], posixpath.join(place[1], f"{prefix}{rank}")
            with suppress(OSError), fs.open_output_stream(path) as token:
                token.write(b"1\n")

    def lowest_seen() -> int:
        names = storage.names_in(*place) if place else []
        return min([rank, *(int(name[len(prefix) :]) for name in names if name.startswith(prefix))])

    exchange.all_gather(leave_token)
    lowest = exchange.all_gather(lowest_seen)
    for each, seen in enumerate(lowest):  # Where a listing lags, a rank may see only some tokens.
        lowest[each] = lowest[seen]
    if place is not None:
        for each in range(exchange.size):
            if lowest[each] == rank:
                storage.discard(place[0], posixpath.join(place[1], f"{prefix}{each}"))
    return lowest


@contextmanager
def upload_limit(
    rank: int, timeout: float, fail: Callable[[Exception], None]
) -> Iterator[Callable[[], None]]:
    """A block that may take `timeout` seconds, or that long between two calls of what it yields.

    A stuck thread cannot be made to raise, so `fail` is called on another.
    """
    thread, news, done = threading.get_ident(), threading.Event(), False

    def watch() -> None:
        while not done and news.wait(timeout):
            news.clear()
        if not done and (frame := sys._current_frames().get(thread)):
            (at,) = traceback.extract_stack(frame, limit=1)
            message = (
                f"`report` timed out after {timeout:g} s waiting for rank {rank} to upload its "
                f"checkpoint. It is in {at.name}, at {at.filename}:{at.lineno}. If the upload is "
                "only slow, raise the trainer's `timeout`."
            )
            fail(RankTimeoutError(message, ranks=[rank]))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield news.set
    finally:
        done = True
        news.set()


UploadFn = Callable[[Checkpoint, str], Checkpoint]


class CheckpointNotStored(SyncValError, OSError):
    """An OSError too, so that Ray retries the upload if the store was only busy."""

    __module__ = "ray_syncval"


class RankCheckpoint(NamedTuple):
    """What a rank brings to a report. Only rank 0 has the `name`."""

    name: str
    files: list[str] | None = None  # None if it has no checkpoint, and empty if it uploads itself.
    stored_at: str | None = None  # The path of a checkpoint that is already in its place.
    source: str | None = None  # The path of a directory for us to upload.
    may_wait: bool = True  # Whether its upload may go on after a trial's `report` has returned.


class Upload(NamedTuple):
    """How a rank stores its part of a checkpoint."""

    function: UploadFn | None
    delete: bool | None  # Whether Ray then deletes the reported directory.
    in_background: bool = False


class Uploads:
    def __init__(
        self,
        settings: WorkerSettings,
        exchange: Exchange,
        fail: Callable[[Exception], None],
        await_readers: Callable[[], None],
    ) -> None:
        self._await_readers = await_readers  # Of the reported directory, which Ray may delete.
        self._storage = ray.train.get_context().get_storage()
        self._fs = self._storage.storage_filesystem
        self._rank = exchange.rank
        self._in_trial = settings.trial is not None
        self._limit = partial(upload_limit, self._rank, settings.limits.timeout, fail)
        self._reported = list(settings.reported)
        self.latest = settings.latest  # In a trial, the last that any rank has brought.
        self._staged: str | None = None  # The files of the upload in the background.
        self._next_index = exchange.all_gather(
            lambda: self._check_storage(settings.storage_marker)
        )[0]

    def _check_storage(self, marker: str) -> int:
        """Refuse storage that the driver cannot see, and find the trial's next checkpoint index."""
        storage.require_marker(self._fs, marker)
        if self._rank or not self._in_trial:
            return 0
        indices = map(files.index_of, storage.names_in(self._fs, self._storage.experiment_fs_path))
        return max((index + 1 for index in indices if index is not None), default=0)

    def describe(
        self,
        checkpoint: Checkpoint | None,
        name: str | None,
        mode: CheckpointUploadMode,
        upload_fn: UploadFn | None,
    ) -> RankCheckpoint:
        if self._in_trial:
            name = files.directory_name(self._next_index, os.urandom(4).hex(), name)
        name = "" if self._rank else name or self._storage.make_default_checkpoint_dir_name()
        if checkpoint is None:
            return RankCheckpoint(name)
        if not isinstance(checkpoint, Checkpoint):
            raise SyncValError(
                f"The checkpoint is a {type(checkpoint).__name__}. Save it in a directory, "
                "and pass ray.train.Checkpoint.from_directory(directory)."
            )
        if mode == CheckpointUploadMode.NO_UPLOAD:
            return RankCheckpoint(name, [], checkpoint.path, may_wait=False)
        if upload_fn is not None:  # It may read anything, such as the model that trains on.
            return RankCheckpoint(name, [], may_wait=False)
        there = storage.exists(checkpoint.filesystem, checkpoint.path)  # A peer may yet make it.
        listing = files.contents(checkpoint.filesystem, checkpoint.path) if there else []
        may_wait = mode == CheckpointUploadMode.ASYNC and self._can_stage(checkpoint)
        return RankCheckpoint(name, listing, source=checkpoint.path, may_wait=may_wait)

    def _can_stage(self, checkpoint: Checkpoint) -> bool:
        """Not a directory with the trial's inside it, which Ray refuses to delete."""
        trial, source = Path(self._storage.experiment_fs_path), Path(checkpoint.path)
        return (
            self._in_trial
            and isinstance(checkpoint.filesystem, LocalFileSystem)
            and not trial.resolve().is_relative_to(source.resolve())
        )

    def arrange(
        self,
        exchange: Exchange,
        brought: Sequence[RankCheckpoint],
        checkpoint: Checkpoint | None,
        upload_fn: UploadFn | None,
        delete: bool | None,
    ) -> Upload:
        """All ranks call this. A directory that several have reported is left to the lowest."""
        paths = [each.source for each in brought if each.source]
        source, sharers = brought[self._rank].source, list(range(len(brought)))
        if len(set(paths)) < len(paths):
            place = None
            if checkpoint and source and paths.count(source) > 1:
                place = checkpoint.filesystem, checkpoint.path
            sharers = find_sharers(exchange, place)
        own = partial(self._own_files, brought, sharers)
        uploads = source is not None and sharers[self._rank] == self._rank
        if source is None:
            upload = Upload(upload_fn and partial(self._upload_by_user, upload_fn), delete)
        elif uploads:
            upload = Upload(partial(self._upload, own), delete)
        else:
            upload = Upload(lambda _, name: self._named(name), False)
        if not (paths and all(each.may_wait for each in brought)):
            return upload

        def take_files() -> bool:
            nonlocal upload
            if not (uploads and checkpoint):
                return True
            listing, node = own(checkpoint), ray.get_runtime_context().get_node_id()
            self._staged = stage(checkpoint.path, listing, node, move=bool(delete))
            if self._staged is not None:
                upload = Upload(partial(self._upload_staged, self._staged, listing), False)
            return self._staged is not None

        # Also a barrier: no rank may write to a shared directory before its files are taken.
        taken = exchange.all_gather(take_files)
        if not all(taken):
            warn(
                f"Rank {taken.index(False)} could not copy its checkpoint to the temporary "
                "directory, so `report` waits for the upload. Set TMPDIR to a disk with more room."
            )
        return upload._replace(in_background=all(taken))

    def _upload_by_user(self, upload_fn: UploadFn, checkpoint: Checkpoint, name: str) -> Checkpoint:
        with self._limit():
            return upload_fn(checkpoint, name)

    def _own_files(
        self, brought: Sequence[RankCheckpoint], sharers: Sequence[int], checkpoint: Checkpoint
    ) -> list[str]:
        fs, root = checkpoint.filesystem, checkpoint.path
        # A report is a barrier, so only now has every rank written its part of a shared directory.
        own = {path for path in files.contents(fs, root) if not path.startswith(TOKEN_PREFIX)}
        taken: set[str] = set()
        for each, sharer in zip(brought, sharers, strict=True):
            if sharer < self._rank:
                taken.update(each.files or ())
            elif sharer == self._rank:  # This rank's listing may lag behind what a peer wrote.
                unseen = set(each.files or ()) - own
                own.update(path for path in unseen if storage.exists(fs, f"{root}/{path}"))
        return files.owned_by(1, [taken, own])

    def _upload_staged(self, staged: str, paths: list[str], _: Checkpoint, name: str) -> Checkpoint:
        """Not from a new listing, so that a file that has gone is an error."""
        return self._upload(lambda _: paths, Checkpoint.from_directory(staged), name)

    def discard_staged(self) -> None:
        """Once the upload is over, with all of Ray's retries."""
        if (staged := self._staged) is not None:
            self._staged = None
            shutil.rmtree(staged, ignore_errors=True)

    def _upload(
        self, own: Callable[[Checkpoint], list[str]], checkpoint: Checkpoint, name: str
    ) -> Checkpoint:
        stored, fs = self._named(name), checkpoint.filesystem
        try:
            with self._limit() as progress:
                files.upload(fs, checkpoint.path, own(checkpoint), self._fs, stored.path, progress)
        except OSError as error:
            raise CheckpointNotStored(
                f"Rank {self._rank} could not store the checkpoint at {stored.path!r}: {error}. "
                "Earlier checkpoints are whole. If the storage is full, free some space or lower "
                "`num_to_keep`, then resume."
            ) from error
        self._await_readers()
        return stored

    def note(self, brought: Sequence[RankCheckpoint], metrics: dict[str, Any], own: Any) -> None:
        """After a trial's report. `own` is the last checkpoint that this rank has stored."""
        if all(each.files is None for each in brought):
            return
        self._next_index += 1
        if brought[self._rank].files is None:
            path = next((each.stored_at for each in brought if each.stored_at), None)
            own = Checkpoint(path, self._fs) if path else self._named(brought[0].name)
        self.latest = own
        self._reported.append((own, metrics))

    def still_stored(self) -> list[ReportedCheckpoint]:
        """The trial's checkpoints, also from before a resume, unless Tune has deleted them."""
        self._reported = [each for each in self._reported if storage.exists(self._fs, each[0].path)]
        status = getattr(ray.train, "ReportedCheckpointStatus", None)  # Newer than Ray 2.55.
        extra = [status.COMMITTED] if status else []
        return [ReportedCheckpoint(*each, *extra) for each in self._reported]

    def _named(self, name: str) -> Checkpoint:
        return Checkpoint(posixpath.join(self._storage.experiment_fs_path, name), self._fs)
