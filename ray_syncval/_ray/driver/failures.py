"""Says at the end of a sweep why it or its trials failed, where the user will look."""

import logging
from collections import Counter
from collections.abc import Sequence

from ray.tune.experiment import Trial

from ray_syncval._base.errors import SyncValError
from ray_syncval._base.log import logger
from ray_syncval._ray.console import cause_of, print_late_lines

_MOST_CAUSES = 3


def point_to_log(error: BaseException) -> None:
    """Add our advice to Tune's error about a report that lacks its metric."""
    if len(error.args) == 1 and "TUNE_DISABLE_STRICT_METRIC_CHECKING" in str(error):
        error.args = (
            f"{str(error).rstrip()}\n\nEvery report is an iteration, and must have the tuned "
            "metric. For values between validations, such as the training loss at each step, call "
            "ray_syncval.log({...}) in the place of `report`.",
        )


def repeat_causes(trials: Sequence[Trial], *, tune_raises: bool) -> None:
    causes = Counter(filter(None, map(_cause, trials)))
    lines = [f"{n} trial(s) failed. {cause}" for cause, n in causes.most_common(_MOST_CAUSES)]
    if not lines:
        return
    print_late_lines()
    if tune_raises:
        logger.error("\n".join(lines))
    else:
        _BelowTunesLastLine("\n".join(lines)).install()


def _cause(trial: Trial) -> str | None:
    error = trial.get_pickled_error() if trial.status == Trial.ERROR else None
    error = getattr(error, "cause", error)
    if failures := getattr(error, "worker_failures", None):
        return cause_of(failures)
    return cause_of({0: error}) if isinstance(error, SyncValError) else None


class _BelowTunesLastLine(logging.Filter):
    """Tune lists the trials that did not complete only after the callbacks have ended."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        self._logger = logging.getLogger("ray.tune.tune")

    def install(self) -> None:
        if self._logger.isEnabledFor(logging.ERROR):
            self._logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.ERROR:
            self._logger.removeFilter(self)
            record.msg, record.args = f"{record.getMessage()}\n{self._text}", ()
        return True
