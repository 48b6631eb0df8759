"""One progress bar for a long pass."""

import sys

_QUIET_S = 10.0
# A log has no cursor to move, so there the bar is a whole line, and a rare one.
_LINE_EVERY_S = 30.0


class Progress:
    def __init__(self, total: int | None, shown: bool) -> None:
        self._total = total
        self._next = _QUIET_S if shown else float("inf")
        self._terminal = shown and sys.stderr is not None and sys.stderr.isatty()
        self._drawn = False

    def update(self, done: int, elapsed: float) -> None:
        if elapsed >= self._next:
            self._next = elapsed + (0 if self._terminal else _LINE_EVERY_S)
            self._draw(done, elapsed, "" if self._terminal else "\n")

    def close(self, done: int, elapsed: float) -> None:
        if self._drawn:
            self._draw(done, elapsed, "\n")

    def _draw(self, done: int, elapsed: float, end: str) -> None:
        from tqdm import tqdm

        bar = tqdm.format_meter(
            done, self._total or 0, elapsed, 79, "validate (rank 0)", not self._terminal, "batch"
        )
        sys.stderr.write(("\r" if self._terminal else "") + bar + end)
        sys.stderr.flush()
        self._drawn = True
