"""The package's logger, and warnings that are given once."""

import logging
from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import replaced

logger = logging.getLogger("ray_syncval")


class Caveat(NamedTuple):
    """A warning that a score may be wrong. Our trainers repeat it beside the winner."""

    name: str  # By which users turn it off. It is public, and so never changes.
    message: str
    # Reported keys that are exact all the same. Whoever ranks by them need not hear of it.
    spares: tuple[str, ...] = ()

    def __str__(self) -> str:
        gap = "" if self.message.endswith("\n") else " "
        return f"{self.message}{gap}(To turn this warning off: ignore_warnings=[{self.name!r}].)"


class Warnings:
    """Gives each warning once in a run."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, ignored: frozenset[str] = frozenset()) -> None:
        """Warn afresh, since a warm worker's next trial is another run."""
        self._given: set[Hashable] = set()
        self._caveats: list[Caveat] = []
        self.ignored = ignored
        self._is_muted = False

    def is_first(self, key: Hashable) -> bool:
        """Whether `key` comes up for the first time in this run."""
        if self._is_muted or key in self._given:
            return False
        self._given.add(key)
        return True

    def warn(self, message: str, name: str | None = None) -> None:
        """Log it once in a run. With a `name` it is a caveat, which users can turn off."""
        said = message if name is None else Caveat(name, message)
        if name not in self.ignored and self.is_first(said):
            if isinstance(said, Caveat):
                self._caveats.append(said)
            logger.warning(str(said))

    def take_caveats(self) -> list[Caveat]:
        """Those given since the last call."""
        taken, self._caveats = self._caveats, []
        return taken

    def ignoring(self, names: Collection[str]) -> AbstractContextManager[None]:
        return replaced(self, ignored=self.ignored | warning_names(names))

    def muted(self) -> AbstractContextManager[None]:
        """For trying out what will warn again when it really runs."""
        return replaced(self, _is_muted=True)


def _as_text(record: logging.LogRecord) -> bool:
    """Any message may quote users' text."""
    record.msg, record.args = printable(record.getMessage(), lines=True), ()
    return True


logger.addFilter(_as_text)


def printable(text: str, *, lines: bool = False) -> str:
    """With control characters written out, so that they cannot move a terminal's cursor."""
    if lines:
        return "\n".join(map(printable, text.split("\n")))
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warning_names(given: Collection[str]) -> frozenset[str]:
    """The value of an `ignore_warnings` option, checked."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise SetupError(
            f"`ignore_warnings` takes a list of the names that the warnings give, not {given!r}."
        )
    return frozenset(names)


# Like the logger, these belong to the process. A driver has its own for each sweep.
process_warnings = Warnings()
warn = process_warnings.warn
