"""The callback's record of an experiment's best saved report.

Each write makes a new numbered file and then deletes the older ones. A reader takes the newest
that is whole, so a kill at any moment leaves a record, on stores that cannot rename too.
"""

import base64
import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import cloudpickle
from pyarrow.fs import FileSystem

from ray_syncval._base import storage
from ray_syncval._base.errors import SyncValError
from ray_syncval._results.selection import Goal, flatten

VERSION = 1
_DIRECTORY = "syncval"
_FILE = re.compile(r"best-(\d+)\.json")


@dataclass(frozen=True)
class Record:
    goal: Goal
    trial: str  # The trial's directory and the checkpoint's, relative to the experiment's.
    checkpoint: str
    metrics: dict[str, Any]

    def encode(self) -> bytes:
        readable = {
            key: value
            for key, value in flatten(self.metrics).items()
            if isinstance(value, str | int | float) and value == value and value not in _INFINITE
        }
        fields = {
            "version": VERSION,
            "metric": self.goal.metric,
            "mode": self.goal.mode,
            "trial": self.trial,
            "checkpoint": self.checkpoint,
            "metrics": readable,
            # A config may hold any object. Ray's own experiment state pickles it too.
            "metrics_pickle": base64.b64encode(cloudpickle.dumps(self.metrics)).decode(),
        }
        return json.dumps(fields, indent=1).encode()


_INFINITE = (float("inf"), float("-inf"))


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
    return Record(goal, fields["trial"], fields["checkpoint"], metrics)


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
        self._fs = fs
        self._root = posixpath.join(experiment, _DIRECTORY, run)

    def write(self, record: Record) -> None:
        directory = self._directory(record.goal)
        older = self._files(directory)
        number = older[0][0] + 1 if older else 0
        storage.write(
            self._fs, posixpath.join(directory, f"best-{number:06d}.json"), record.encode()
        )
        for _, path in older:
            storage.delete(self._fs, path)

    def read(self, goal: Goal) -> Record | None:
        return self._newest(self._directory(goal))

    def read_all(self) -> list[Record]:
        directories = (
            posixpath.join(self._root, name) for name in storage.names_in(self._fs, self._root)
        )
        return [record for record in map(self._newest, directories) if record is not None]

    def _directory(self, goal: Goal) -> str:
        return posixpath.join(
            self._root, f"{goal.mode}-{quote(goal.metric, safe='').replace('%', '_')}"
        )

    def _files(self, directory: str) -> list[tuple[int, str]]:
        """The number and path of each file, newest first."""
        matches = map(_FILE.fullmatch, storage.names_in(self._fs, directory))
        found = [(int(match[1]), posixpath.join(directory, match[0])) for match in matches if match]
        return sorted(found, reverse=True)

    def _newest(self, directory: str) -> Record | None:
        for _, path in self._files(directory):
            try:
                record = _decode(storage.read(self._fs, path), path)
            except FileNotFoundError:  # A running experiment has just replaced it.
                return self._newest(directory)
            if record is not None:
                return record
        return None


def newest_run(fs: FileSystem, experiment: str) -> str | None:
    """The latest run that has records. A run's name is the time at which it began."""
    return max(storage.names_in(fs, posixpath.join(experiment, _DIRECTORY)), default=None)
