"""The record of an experiment's best saved report.

Each write makes a new numbered file and then deletes the older ones. A reader takes the newest
that is whole, so a kill at any moment leaves a record, on stores that cannot rename too.
"""

import base64
import json
import math
import posixpath
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import cloudpickle
from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError
from ray_syncval._base.warn import logger
from ray_syncval._results.selection import Goal, flatten

VERSION = 1
_DIRECTORY = "syncval"
_FILE = re.compile(r"best-(\d+)\.json")
# How often a reader lists a directory whose newest record has gone, and the pause between.
_LISTINGS = 8
_PAUSE_S = 0.25


@dataclass(frozen=True)
class Record:
    goal: Goal
    trial: str  # The trial's directory and the checkpoint's, relative to the experiment's.
    checkpoint: str
    metrics: dict[str, Any]
    by_callback: bool = True  # Or else the goal is only the Tuner's, its scheduler's or searcher's.

    def encode(self) -> bytes:
        readable = {
            key: value
            for key, value in flatten(self.metrics).items()
            if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        }
        fields = {
            "version": VERSION,
            "metric": self.goal.metric,
            "mode": self.goal.mode,
            "by_callback": self.by_callback,
            "trial": self.trial,
            "checkpoint": self.checkpoint,
            "metrics": readable,
            # A config may hold any object. Ray's own experiment state pickles it too.
            "metrics_pickle": base64.b64encode(cloudpickle.dumps(self.metrics)).decode(),
        }
        return json.dumps(fields, indent=1).encode()


def _decode(data: bytes, path: str) -> Record | None:
    try:
        fields = json.loads(data)
    except ValueError:  # Cut short by a kill or a full disk.
        return None
    if fields["version"] > VERSION:
        raise SyncValError(
            f"{path} has format version {fields['version']}, and this ray_syncval reads up to "
            f"{VERSION}. Upgrade ray-syncval."
        )
    try:
        metrics = cloudpickle.loads(base64.b64decode(fields["metrics_pickle"]))
    except Exception:  # A class in the config is gone, or the Python version differs.
        metrics = fields["metrics"]
        config = {k[len("config/") :]: v for k, v in metrics.items() if k.startswith("config/")}
        metrics["config"] = _nested(config)
    goal = Goal(fields["metric"], fields["mode"])
    return Record(
        goal, fields["trial"], fields["checkpoint"], metrics, fields.get("by_callback", True)
    )


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *outer, key = path.split("/")
        level = nested
        for name in outer:
            level = level.setdefault(name, {})
        level[key] = value
    return nested


class Records:
    """The records of one run, one for each goal.

    `run` tells it from an earlier run under the same experiment name. A restore keeps it.
    """

    def __init__(self, fs: FileSystem, experiment: str, run: str) -> None:
        self.fs = fs
        self.experiment = experiment
        self._root = posixpath.join(experiment, _DIRECTORY, run)
        # The last number that was read or written in each directory, as a listing may lag.
        self._known: dict[str, int] = {}

    def write(self, record: Record) -> None:
        directory = self._directory(record.goal)
        older = self._numbers(directory)
        number = max(older, default=-1) + 1
        storage.write(self.fs, _path(directory, number), record.encode())
        self._known[directory] = number
        for each in older:
            if storage.discard(self.fs, _path(directory, each)):
                break  # Storage that lets nobody delete would refuse all the others too.

    def read(self, goal: Goal) -> Record | None:
        return self._newest(self._directory(goal))

    def read_all(self) -> list[Record]:
        directories = (
            posixpath.join(self._root, name) for name in storage.names_in(self.fs, self._root)
        )
        return [record for record in map(self._newest, directories) if record is not None]

    def path_of(self, record: Record) -> str:
        return posixpath.normpath(posixpath.join(self.experiment, record.checkpoint))

    def _directory(self, goal: Goal) -> str:
        return posixpath.join(
            self._root, f"{goal.mode}-{quote(goal.metric, safe='').replace('%', '_')}"
        )

    def _numbers(self, directory: str) -> list[int]:
        """Those of the directory's files, newest first."""
        matches = map(_FILE.fullmatch, storage.names_in(self.fs, directory))
        numbers = {int(match[1]) for match in matches if match}
        if directory in self._known:
            numbers.add(self._known[directory])
        while numbers and storage.exists(self.fs, _path(directory, max(numbers) + 1)):
            numbers.add(max(numbers) + 1)
        return sorted(numbers, reverse=True)

    def _newest(self, directory: str) -> Record | None:
        for _ in range(_LISTINGS):
            try:
                return self._first_whole(directory)
            except FileNotFoundError:  # A running experiment has replaced it.
                time.sleep(_PAUSE_S)
        logger.warning(
            f"The listing of {directory} names a record that is gone, as on a network filesystem "
            "that lags. The newest best report may be missed: try again in a minute."
        )
        return None

    def _first_whole(self, directory: str) -> Record | None:
        for number in self._numbers(directory):
            path = _path(directory, number)
            if (record := _decode(storage.read(self.fs, path), path)) is not None:
                self._known[directory] = number
                return record
        return None


def _path(directory: str, number: int) -> str:
    return posixpath.join(directory, f"best-{number:06d}.json")


def new_run(began: str) -> str:
    """A name for the run that began at that time, which two runs may share."""
    return f"{began}_{uuid.uuid4().hex[:8]}"


def newest_run(fs: FileSystem, experiment: str) -> str | None:
    """The latest run that has records. A run's name starts with the time at which it began."""
    names = storage.names_in(fs, posixpath.join(experiment, _DIRECTORY))
    return max((name for name in names if name[0].isdigit()), default=None)
