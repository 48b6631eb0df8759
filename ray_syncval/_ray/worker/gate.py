"""Keeps a worker's loop in step with its controller, without polling."""

import queue
import sys
import threading

from ray_syncval._base.warn import warn_once


class TrialStopped(BaseException):
    """Unwinds the loop of a trial that Tune has stopped or paused."""


class ReportGate:
    def __init__(self, reports: "queue.Queue[object]") -> None:
        self._reports = reports
        self._changed = threading.Condition()
        self._made = 0
        self._decided = 0
        self._failure: Exception | None = None
        self._stopped = False
        self._has_unwound = False
        self._loop: threading.Thread | None = None
        self.ended = False
        self.is_ahead = False  # Whether the loop has left a report that it must yet wait for.

    def begin(self) -> None:
        """Call on the loop's thread."""
        self._loop = threading.current_thread()

    def join(self, timeout: float) -> None:
        """Wait until the loop's thread is over."""
        if self._loop is not None:
            self._loop.join(timeout)

    def await_news(self, timeout: float) -> bool:
        """Wait until there is a report or the loop has ended. Returns whether there is a report."""
        with self._reports.not_empty:
            self._reports.not_empty.wait_for(lambda: self._reports.queue or self.ended, timeout)
            return bool(self._reports.queue)

    def end(self) -> None:
        with self._reports.not_empty:
            self.ended = True
            self._reports.not_empty.notify_all()

    def expect_decision(self) -> None:
        """Call before a report is handed to Tune."""
        with self._changed:
            self._made += 1
            self.is_ahead = True

    def await_decision(self) -> None:
        """Wait until Tune has decided on the last report, or that could not be stored."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._decided >= self._made or self._stopped or self._failure is not None
            )

    def await_turn(self) -> None:
        """Hold the loop until it may go on from its last report, or else raise."""
        self.is_ahead = False
        self.await_decision()
        if self._failure is not None:
            raise self._failure
        if not self._stopped:
            return
        # A stopped loop comes back from a `finally`, or if it caught the stop.
        if self._has_unwound and not isinstance(sys.exc_info()[1], TrialStopped):
            warn_once(
                "Tune has stopped or paused this trial, and `report` raised to end its loop. The "
                "loop caught that and went on, which holds up the next trial for up to 30 s. "
                "Around `report`, write `except Exception:` and not a bare `except:`."
            )
        self._has_unwound = True
        raise TrialStopped

    def admit(self, decided: int) -> None:
        """Tune has let the trial go on after this many reports."""
        with self._changed:
            self._decided = decided
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()
