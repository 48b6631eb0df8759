"""The package's logger, and warnings that are given once."""

import logging
import sys
from collections.abc import Hashable

logger = logging.getLogger("ray_syncval")
_given: set[Hashable] = set()


def is_first(key: Hashable) -> bool:
    """Whether `key` comes up for the first time in this run."""
    if key in _given:
        return False
    _given.add(key)
    return True


def warn_once(message: str) -> None:
    if is_first(message):
        logger.warning(message)


def start_run() -> None:
    """Prepare a Ray process for a run: warn afresh, and where the driver shows it.

    Ray Train sends the root logger to a file alone, which would hide our warnings.
    """
    _given.clear()
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("ray_syncval: %(message)s"))
        logger.addHandler(handler)
