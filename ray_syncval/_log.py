"""The package's logger, and warnings that are given once."""

import logging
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
    """Warn afresh, since a warm worker's next trial is another run."""
    _given.clear()
