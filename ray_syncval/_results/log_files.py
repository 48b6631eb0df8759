"""The values of `log` in a run's directory, as JSON lines and for TensorBoard."""

import json
import posixpath
import re
import struct
import time
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from pyarrow.fs import FileSystem

from ray_syncval._base import storage

VERSION = 1
_PART = re.compile(r"log-(\d+)\.jsonl")
_STEPS = "syncval/log-steps.json"
# Only a disk can append. Elsewhere a file is written anew each time, until it has this size.
_PART_BYTES = 2**20


class Point(NamedTuple):
    key: str
    step: int
    value: Any
    time: float


class LogFiles:
    """Each start of the workers begins new files, so that a kill can tear only a last line."""

    def __init__(self, fs: FileSystem, directory: str) -> None:
        self._fs = fs
        self._directory = directory
        names = map(_PART.fullmatch, storage.names_in(fs, directory))
        self._part = max((int(name[1]) + 1 for name in names if name), default=0)
        self._started = int(time.time())
        self._lines, self._events = bytearray(), bytearray()
        self._appends = fs.type_name == "local"
        self._has_news = False

    def next_steps(self) -> dict[str, int]:
        """Where an earlier start left off."""
        try:
            return dict(json.loads(storage.read(self._fs, self._path(_STEPS)))["steps"])
        except (FileNotFoundError, ValueError):
            return {}

    def add(self, point: Point) -> None:
        line = json.dumps({"version": VERSION, **point._asdict()}, default=str, ensure_ascii=False)
        self._lines += f"{line}\n".encode(errors="backslashreplace")
        if isinstance(point.value, Real):
            self._events += _event(point)
        self._has_news = True

    @property
    def is_full(self) -> bool:
        return len(self._lines) >= _PART_BYTES

    def write(self, next_steps: dict[str, int]) -> None:
        """If this raises, the next call writes what this one could not."""
        if not self._has_news:
            return
        # In a directory of its own, which TensorBoard shows as a run beside Tune's.
        events = f"log/events.out.tfevents.{self._started}.{self._part:06d}"
        for name, data in ((f"log-{self._part:06d}.jsonl", self._lines), (events, self._events)):
            if not self._appends:
                storage.write(self._fs, self._path(name), bytes(data))
                continue
            self._fs.create_dir(posixpath.dirname(self._path(name)))
            with self._fs.open_append_stream(self._path(name)) as stream:
                stream.write(bytes(data))
            data.clear()
        steps = json.dumps({"version": VERSION, "steps": next_steps})
        storage.write(self._fs, self._path(_STEPS), steps.encode())
        self._has_news = False
        if self.is_full:
            self._part += 1
            self._lines, self._events = bytearray(), bytearray()

    def _path(self, name: str) -> str:
        return posixpath.join(self._directory, name)


class LogReader:
    """Follows a run's files. Of a step that was written again, the last line holds."""

    def __init__(self, fs: FileSystem, directory: str) -> None:
        self._fs = fs
        self._directory = directory
        self._read: dict[str, int] = {}  # The bytes of each file that were whole lines.

    def news(self) -> dict[str, dict[int, Any]]:
        """Each key's values by step, of those stored since the last call."""
        points = self.new_points().items()
        return {key: {step: each.value for step, each in own.items()} for key, own in points}

    def new_points(self) -> dict[str, dict[int, Point]]:
        points: dict[str, dict[int, Point]] = {}
        for name in filter(_PART.fullmatch, storage.names_in(self._fs, self._directory)):
            with self._fs.open_input_file(posixpath.join(self._directory, name)) as file:
                file.seek(start := self._read.get(name, 0))
                # The last line may be half written, or cut short by a kill.
                lines, end, _ = file.read().rpartition(b"\n")
            self._read[name] = start + len(lines) + len(end)
            for line in lines.splitlines():
                with suppress(ValueError):
                    point = Point(*map(json.loads(line).get, Point._fields))
                    points.setdefault(point.key, {})[point.step] = point
        return points


def _event(point: Point) -> bytes:
    """One TFRecord. tensorboardX's own writers cannot write to a pyarrow filesystem."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    summary = {"value": [{"tag": point.key, "simple_value": float(point.value)}]}
    body = Event(wall_time=point.time, step=point.step, summary=summary).SerializeToString()
    parts = struct.pack("<Q", len(body)), body
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
