"""A worker's part in storing the checkpoints that the ranks report."""

import os
import posixpath
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray.train
from ray.train import Checkpoint
from ray.train.v2.api.reported_checkpoint import ReportedCheckpoint

from ray_syncval import _checkpoint_files as files
from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._ray.job import Job


class CheckpointNotStored(SyncValError, OSError):
    """An OSError too, so that Ray retries the upload if the store was only busy."""


class Offer(NamedTuple):
    """What a rank brings to a report. Rank 0's `name` is the one used."""

    name: str
    files: list[str] | None = None  # None if it has no checkpoint, and empty if it uploads itself.
    stored_at: str | None = None  # The path of a checkpoint that is already in its place.
    source: tuple[str, str] | None = None  # The host and path of a directory for us to upload.


class Uploads:
    def __init__(self, context: Any, job: Job) -> None:
        self._context = context
        self._storage = context.get_storage()
        self._fs = self._storage.storage_filesystem
        self._rank = context.get_world_rank()
        self._in_trial = job.trial is not None
        self._reported: list[tuple[Checkpoint, dict[str, Any]]] = []
        exchange = Exchange("the storage check", job.limits)
        self._next_index = exchange.share(lambda: self._check_storage(job.storage_marker))[0]

    def _check_storage(self, marker: str) -> int:
        """Refuse storage that the driver cannot see, and find the trial's next checkpoint index."""
        _storage.require_marker(self._fs, marker)
        if self._rank or not self._in_trial:
            return 0
        indices = map(files.index_of, _storage.names_in(self._fs, self._storage.experiment_fs_path))
        return max((index + 1 for index in indices if index is not None), default=0)

    def offer(self, checkpoint: Any, name: str | None, *, by_us: bool, in_place: bool) -> Offer:
        if self._in_trial:
            name = files.directory_name(self._next_index, os.urandom(4).hex(), name)
        name = name or self._storage.make_default_checkpoint_dir_name()
        if checkpoint is None:
            return Offer(name)
        if not isinstance(checkpoint, Checkpoint):
            raise SyncValError(
                f"The checkpoint is a {type(checkpoint).__name__}. Save it in a directory, "
                "and pass ray.train.Checkpoint.from_directory(directory)."
            )
        if not by_us:
            return Offer(name, [], checkpoint.path if in_place else None)
        there = _storage.exists(checkpoint.filesystem, checkpoint.path)  # A peer may yet make it.
        listing = files.contents(checkpoint.filesystem, checkpoint.path) if there else []
        return Offer(name, listing, source=(socket.gethostname(), checkpoint.path))

    def is_left_to_peer(self, offers: Sequence[Offer]) -> bool:
        """Whether a lower rank reported this very directory, and so uploads and deletes it."""
        source = offers[self._rank].source
        return source is not None and any(offer.source == source for offer in offers[: self._rank])

    def upload(self, offers: Sequence[Offer], checkpoint: Checkpoint, name: str) -> Checkpoint:
        stored = self._named(name)
        if self.is_left_to_peer(offers):
            return stored
        # A report is a barrier, so only now has every rank written its part of a shared directory.
        listings = [offer.files for offer in offers[: self._rank]]
        listings.append(files.contents(checkpoint.filesystem, checkpoint.path))
        mine = files.owned_by(self._rank, listings)
        try:
            files.upload(checkpoint.filesystem, checkpoint.path, mine, self._fs, stored.path)
        except OSError as error:
            raise CheckpointNotStored(
                f"Rank {self._rank} could not store the checkpoint at {stored.path!r}: {error}. "
                "Earlier checkpoints are whole. If the storage is full, free some space or lower "
                "`num_to_keep`, then resume."
            ) from error
        return stored

    def note(self, offers: Sequence[Offer], metrics: dict[str, Any]) -> None:
        """After a trial's report, make its checkpoint this rank's latest, whoever brought it."""
        if all(offer.files is None for offer in offers):
            return
        self._next_index += 1
        if offers[self._rank].files is None:
            path = next((offer.stored_at for offer in offers if offer.stored_at), None)
            named = self._named(offers[0].name)
            self._context.checkpoint = Checkpoint(path, self._fs) if path else named
        self._reported.append((self._context.checkpoint, metrics))

    def still_stored(self) -> list[ReportedCheckpoint]:
        """Those of this attempt's checkpoints that Tune has not deleted."""
        self._reported = [
            each for each in self._reported if _storage.exists(self._fs, each[0].path)
        ]
        status = getattr(ray.train, "ReportedCheckpointStatus", None)  # Newer than Ray 2.55.
        extra = [status.COMMITTED] if status else []
        return [ReportedCheckpoint(*each, *extra) for each in self._reported]

    def _named(self, name: str) -> Checkpoint:
        return Checkpoint(posixpath.join(self._storage.experiment_fs_path, name), self._fs)
