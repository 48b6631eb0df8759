"""What a run prints: no line for each report, and the cause of a failure once and last."""

import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

import ray.train
from ray._private.ray_logging import stderr_deduplicator, stdout_deduplicator
from ray._private.worker import print_worker_logs

from ray_syncval._base.errors import RankError, SyncValError, describe

# By their files, since some of Ray Train's loggers are not named after their modules.
_TRAIN = os.path.join(ray.train.__path__[0], "")
# How long a line takes from a worker to the driver, with room to spare.
_FORWARDING_S = 0.5


class _Quiet(logging.Filter):
    def __init__(self, progress: bool) -> None:
        super().__init__()
        self._progress = progress

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.pathname.startswith(_TRAIN):
            return True
        if record.levelno > logging.INFO:
            # Every rank raises our errors, and the driver prints them.
            return not isinstance(sys.exc_info()[1], SyncValError)
        return self._progress and not record.exc_info


def quieten_train(run_config: object, *, progress: bool) -> None:
    """Thin out this process's console, once Ray has set up its logging. Log files get it all.

    With `progress`, Ray Train's notes on its set-up and on each report stay.
    """
    if getattr(getattr(run_config, "logging_config", None), "log_level", None) != "DEBUG":
        for handler in logging.getLogger("ray.train").handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(_Quiet(progress))


def print_late_lines() -> None:
    """Ray holds back a line that several workers print, until the driver exits if need be."""
    time.sleep(_FORWARDING_S)
    with suppress(RuntimeError):  # Ray's own thread may add a line meanwhile.
        for held, sink in ((stdout_deduplicator, sys.stdout), (stderr_deduplicator, sys.stderr)):
            for batch in held.flush():
                print_worker_logs(batch, sink)


def cause_of(failures: Mapping[int, BaseException]) -> str:
    """The message that says most. A RankError may only be the echo of another rank's error."""
    rank = min(failures, key=lambda rank: (isinstance(failures[rank], RankError), rank))
    error = failures[rank]
    if isinstance(error, SyncValError):
        return f"{type(error).__name__}: {error}"
    return f"Rank {rank} raised {describe(error)}"
