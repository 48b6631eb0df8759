"""What a run prints: no line for each report, and the cause of a failure once and last."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

import ray.train
from ray._private.ray_logging import stderr_deduplicator, stdout_deduplicator
from ray._private.worker import print_worker_logs

from ray_syncval._base.errors import RankError, SyncValError, describe
from ray_syncval._base.warn import logger, printable

# By their files, since some of Ray Train's loggers are not named after their modules.
_TRAIN = os.path.join(ray.train.__path__[0], "")
# How long a line takes from a worker to the driver, with room to spare.
_FORWARDING_S = 0.5
_MOST_CAUSES = 3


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


def repeat_causes(errors: Iterable[BaseException | None], *, tune_raises: bool) -> None:
    """End a sweep's output with the most common causes of its trials' errors."""
    causes = Counter(filter(None, map(_cause_in_trial, errors)))
    lines = [f"{n} trial(s) failed. {cause}" for cause, n in causes.most_common(_MOST_CAUSES)]
    if not lines:
        return
    print_late_lines()
    text, tunes = printable("\n".join(lines), lines=True), logging.getLogger("ray.tune.tune")

    def below_last_line(record: logging.LogRecord) -> bool:
        if record.levelno == logging.ERROR:
            tunes.removeFilter(below_last_line)
            record.msg, record.args = f"{record.getMessage()}\n{text}", ()
        return True

    if tune_raises:
        logger.error(text)
    elif tunes.isEnabledFor(logging.ERROR):
        # Tune lists the trials that did not complete only after the callbacks have ended.
        tunes.addFilter(below_last_line)


def _cause_in_trial(error: BaseException | None) -> str | None:
    error = getattr(error, "cause", error)
    if failures := getattr(error, "worker_failures", None):
        return cause_of(failures)
    return cause_of({0: error}) if isinstance(error, SyncValError) else None


def point_to_log(error: BaseException) -> None:
    """Add our advice to Tune's error about a report that lacks its metric."""
    if len(error.args) == 1 and "TUNE_DISABLE_STRICT_METRIC_CHECKING" in str(error):
        error.args = (
            f"{str(error).rstrip()}\n\nEvery report is an iteration, and must have the tuned "
            "metric. For values between validations, such as the training loss at each step, call "
            "ray_syncval.log({...}) in the place of `report`.",
        )
