"""Ends a run whose checkpoint upload is stuck. No exchange would notice: the others only wait."""

import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

from ray_syncval._base.errors import RankTimeoutError


class UploadLimit:
    """A block that may take `timeout` seconds, or that long between two calls of `progress`.

    A stuck thread cannot be made to raise, so `fail` is called on another.
    """

    def __init__(self, rank: int, timeout: float, fail: Callable[[Exception], None]) -> None:
        self._rank = rank
        self._timeout = timeout
        self._fail = fail
        self._news = threading.Event()
        self._done = False

    def __enter__(self) -> "UploadLimit":
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self._done = True
        self._news.set()

    def progress(self) -> None:
        self._news.set()

    def _watch(self, thread: int) -> None:
        while self._news.wait(self._timeout):
            self._news.clear()
            if self._done:
                return
        if self._done or (frame := sys._current_frames().get(thread)) is None:
            return
        (at,) = traceback.extract_stack(frame, limit=1)
        self._fail(
            RankTimeoutError(
                f"`report` timed out after {self._timeout:g} s waiting for rank {self._rank} to "
                f"upload its checkpoint. It is in {at.name}, at {at.filename}:{at.lineno}. If the "
                "upload is only slow, raise the trainer's `timeout`.",
                ranks=[self._rank],
            )
        )
