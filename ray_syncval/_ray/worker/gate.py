"""Keeps a worker's loop in step with its controller, without polling."""

import queue
import sys
import threading

from ray_syncval._base.log import warn_once


class TrialStopped(BaseException):
    """Unwinds the loop of a trial that Tune has stopped or paused."""


class ReportGate:
    def __init__(self, reports: "queue.Queue[object]") -> None:
        self._reports = reports
        self._turns = threading.Semaphore(0)
        self.stopped = False
        self.ended = False

    def await_news(self) -> None:
        """Return once a report is waiting or the loop has ended."""
        with self._reports.not_empty:
            self._reports.not_empty.wait_for(lambda: self._reports.queue or self.ended)

    def end(self) -> None:
        with self._reports.not_empty:
            self.ended = True
            self._reports.not_empty.notify_all()

    def await_turn(self) -> None:
        """Hold the loop until Tune has decided on its last report."""
        self._turns.acquire()
        if self.stopped:
            raise TrialStopped

    def raise_if_stopped(self) -> None:
        """Before a report. A stopped loop gets here from a `finally`, or if it caught the stop."""
        if not self.stopped:
            return
        if not isinstance(sys.exc_info()[1], TrialStopped):
            warn_once(
                "Tune has stopped or paused this trial, and `report` raised to end its loop. The "
                "loop caught that and went on, which holds up the next trial for up to 30 s. "
                "Around `report`, write `except Exception:` and not a bare `except:`."
            )
        raise TrialStopped

    def resume(self) -> None:
        self._turns.release()

    def stop(self) -> None:
        self.stopped = True
        self._turns.release()
