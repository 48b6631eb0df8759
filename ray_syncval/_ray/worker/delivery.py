"""Hands a reduced report to the controller, once this rank's files are on storage.

A trial has at most one report on its way. So reports reach Tune in order, and when Tune stops or
pauses a trial, nothing is being uploaded.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ray_syncval._ray.worker.gate import ReportGate
from ray_syncval._ray.worker.uploads import Uploads


class Delivery:
    def __init__(self, gate: ReportGate, uploads: Uploads, *, in_trial: bool) -> None:
        self._gate = gate
        self._uploads = uploads
        self._in_trial = in_trial
        self._background: threading.Thread | None = None

    def await_background(self) -> None:
        """Wait until Tune has a report that the loop has left behind, or that has failed."""
        if (thread := self._background) is not None:
            self._gate.await_decision()
            thread.join()

    def await_turn(self) -> None:
        """Before a report. Raises if the trial has ended at an earlier one."""
        self.await_background()
        self._background = None
        self._gate.await_turn()

    def deliver(self, send: Callable[[], None], *, in_background: bool) -> None:
        if self._in_trial:
            self._gate.expect_decision()
        if in_background:
            thread = threading.Thread(target=self._send_quietly, args=(send,), daemon=True)
            thread.start()
            self._background = thread
        else:
            self._send(send)
            self._gate.await_turn()

    @contextmanager
    def ending_run_on_error(self) -> Iterator[None]:
        """For when the other ranks have reported: they must not wait, whatever the loop catches."""
        try:
            yield
        except Exception as error:
            self._uploads.end_run(error)
            self._gate.fail(error)
            raise

    def _send_quietly(self, send: Callable[[], None]) -> None:
        with suppress(Exception):  # The loop's next report raises it.
            self._send(send)

    def _send(self, send: Callable[[], None]) -> None:
        try:
            with self.ending_run_on_error():
                send()
        finally:
            self._uploads.discard_staged()
