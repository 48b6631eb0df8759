"""Keeps a worker's loop in step with its controller, without polling."""

import queue
import sys
import threading
from collections.abc import Callable

from ray_syncval._base.warn import warn


class TrialStopped(BaseException):
    """Unwinds the loop of a trial that Tune has stopped or paused."""


class ReportGate:
    """A trial has at most one report on its way.

    So reports reach Tune in order, and nothing is being uploaded when it stops or pauses a trial.
    """

    def __init__(self, reports: "queue.Queue[object]") -> None:
        self._reports = reports
        self._changed = threading.Condition()
        self._made = 0
        self._decided = 0
        self.failure: Exception | None = None
        self._stopped = False
        self._has_unwound = False
        self._loop: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self.has_raised = False
        self.ended = False
        self.is_ahead = False  # Whether the loop has left a report that it must yet wait for.

    # The actor's side.

    def admit(self, decided: int) -> None:
        """Tune has let the trial go on after this many reports."""
        with self._changed:
            self._decided = decided
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def await_news(self, timeout: float) -> bool:
        """Wait until there is a report or the loop has ended. Returns whether there is a report."""
        with self._reports.not_empty:
            self._reports.not_empty.wait_for(lambda: self._reports.queue or self.ended, timeout)
            return bool(self._reports.queue)

    def join(self, timeout: float) -> bool:
        """Wait until the loop's thread is over. Returns whether it is, and nothing has failed."""
        if self._loop is None:
            return False
        self._loop.join(timeout)
        return not (self._loop.is_alive() or self.has_raised or self.failure)

    # The loop's side.

    def begin(self) -> None:
        self._loop = threading.current_thread()

    def end(self, *, has_raised: bool) -> None:
        with self._reports.not_empty:
            self.ended, self.has_raised = True, has_raised
            self._reports.not_empty.notify_all()

    def fail(self, error: Exception) -> None:
        """Fail the run, from any thread and whatever the loop catches, so that no rank waits."""
        with self._changed:
            self.failure = self.failure or error
            self._changed.notify_all()

    def deliver(self, send: Callable[[], None], *, to_tune: bool, in_background: bool) -> None:
        """Have `send` hand a report to Ray, and wait for Tune's decision unless `in_background`."""
        if to_tune:
            with self._changed:
                self._made += 1
                self.is_ahead = True
        if in_background:
            thread = threading.Thread(target=self._send, args=(send,), daemon=True)
            thread.start()
            self._background = thread
        else:
            self._send(send)
            self.await_turn()

    def _send(self, send: Callable[[], None]) -> None:
        try:
            send()
        except Exception as error:  # `await_turn` raises it.
            self.fail(error)

    def await_background(self) -> None:
        """Wait until Tune has a report that the loop has left behind, or that has failed."""
        if (thread := self._background) is not None:
            self._await_decision()
            thread.join()

    def _await_decision(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._decided >= self._made or self._stopped or self.failure is not None
            )

    def await_turn(self) -> None:
        """Hold the loop until it may go on from its last report, or else raise."""
        self.await_background()
        self._background, self.is_ahead = None, False
        self._await_decision()
        if self.failure is not None:
            raise self.failure
        if not self._stopped:
            return
        # A stopped loop comes back from a `finally`, or if it caught the stop.
        if self._has_unwound and not isinstance(sys.exc_info()[1], TrialStopped):
            warn(
                "Tune has stopped or paused this trial, and `report` raised to end its loop. The "
                "loop caught that and went on, which holds up the next trial for up to 30 s. "
                "Around `report`, write `except Exception:` and not a bare `except:`."
            )
        self._has_unwound = True
        raise TrialStopped
