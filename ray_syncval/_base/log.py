"""The package's logger, and warnings that are given once."""

import logging
from collections.abc import Hashable

logger = logging.getLogger("ray_syncval")


class Warnings:
    """Gives each warning once in a run."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def is_first(self, key: Hashable) -> bool:
        """Whether `key` comes up for the first time in this run."""
        if key in self._given:
            return False
        self._given.add(key)
        return True

    def once(self, message: str) -> None:
        if self.is_first(message):
            logger.warning(message)

    def reset(self) -> None:
        """Warn afresh, since a warm worker's next trial is another run."""
        self._given.clear()


# Like the logger, these belong to the process. A driver has its own for each sweep.
process_warnings = Warnings()
warn_once = process_warnings.once
