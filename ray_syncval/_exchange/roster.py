"""Who is where. A collective cannot say who is absent, so the ranks tell the c10d store.

Nothing here runs while the ranks keep step: a rank writes only once it has had to wait.
"""

import json
import time
from typing import NamedTuple

from torch.distributed import Store

from ray_syncval._base.errors import (
    KINDS,
    RankError,
    RankTimeoutError,
    SyncValError,
    kind_of,
    name_ranks,
)
from ray_syncval._base.log import logger

POLL_S = 0.1
WARN_EVERY_S = 60.0
_ROLL_CALL_S = 3.0
# Rank 0 usually hosts the store, so it stays until the others have read the verdict.
_LINGER_S = 5 * POLL_S


class Verdict(NamedTuple):
    """An error as plain data, which holds no traceback and which any rank can raise."""

    kind: str
    message: str
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, error: SyncValError) -> "Verdict":
        return cls(kind_of(error).__name__, str(error), error.ranks)

    def error(self, preface: str = "") -> SyncValError:
        return KINDS[self.kind](preface + self.message, ranks=self.ranks)


class Roster:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._size = size

    def join(self, call: str, timeout: float) -> None:
        """Wait for every rank's first call, since creating a group would block without a name."""
        wait = Wait(self, call, 0, timeout)
        self._store.add("joined", 1)
        pause = 0.001
        while self._store.add("joined", 0) < self._size:
            wait.check()
            time.sleep(pause)
            pause = min(2 * pause, POLL_S)

    def raise_alarm(self, turn: int) -> None:
        """Ask the ranks that are working towards collective `turn` to come to it now."""
        self._store.set(f"alarm/{turn}", "")

    def alarmed(self, turn: int) -> bool:
        return any(self._store.check([key]) for key in (f"alarm/{turn}", "broken", "verdict"))

    def leave(self, turn: int, reason: str) -> None:
        """Say that this rank will come neither to collective `turn` nor to a later one."""
        line = json.dumps([self._rank, turn, reason]) + "\n"
        self._store.append("left", line)  # type: ignore[attr-defined]
        self.raise_alarm(turn)

    def departures(self) -> list[tuple[int, int, str]]:
        """The rank, turn and reason of each `leave`, the earliest first."""
        return [json.loads(line) for line in self._read("left").splitlines()]

    def arrive(self, turn: int) -> None:
        self._store.set(f"at/{self._rank}", str(turn))

    def absent(self, turn: int) -> list[int]:
        return [rank for rank in range(self._size) if int(self._read(f"at/{rank}") or -1) < turn]

    def check(self, call: str, turn: int) -> None:
        """Raise if another rank knows that collective `turn` cannot finish."""
        self._check_news(call, turn)
        if self._store.check(["broken"]):
            raise self.roll_call(call, turn)

    def roll_call(self, call: str, turn: int) -> SyncValError:
        """After a connection broke, find the ranks that no longer answer."""
        self._store.set(f"alive/{self._rank}", "")
        self._store.set("broken", "")
        deadline = time.monotonic() + _ROLL_CALL_S
        while True:
            self._check_news(call, turn)
            silent = [r for r in range(self._size) if not self._store.check([f"alive/{r}"])]
            if len(silent) <= 1 or time.monotonic() > deadline:
                break
            time.sleep(POLL_S)
        if not silent:
            return self.publish(
                RankError(f"`{call}` lost a connection between ranks that are all running.")
            )
        return self.publish(
            RankError(
                f"`{call}` lost a connection, and {name_ranks(silent)} no longer answered. "
                "A process has exited or was killed: see its log.",
                ranks=silent,
            )
        )

    def publish(self, error: SyncValError) -> SyncValError:
        """Give every rank the same explanation: the first one that any rank reached."""
        verdict = self._store.compare_set("verdict", "", json.dumps(Verdict.of(error)))
        time.sleep(_LINGER_S)
        return Verdict(*json.loads(verdict)).error()

    def _check_news(self, call: str, turn: int) -> None:
        if verdict := self._read("verdict"):
            raise self.publish(Verdict(*json.loads(verdict)).error())
        for rank, left_before, reason in self.departures():
            if left_before <= turn:
                message = f"`{call}` needs every rank, but rank {rank} {reason}"
                raise self.publish(RankError(message, ranks=[rank]))

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""


class Wait:
    """One rank's wait for the others at one collective."""

    def __init__(self, roster: Roster, call: str, turn: int, timeout: float) -> None:
        self._roster = roster
        self._call = call
        self._turn = turn
        self._timeout = timeout
        self._start = time.monotonic()
        self._next_warning = WARN_EVERY_S
        roster.arrive(turn)

    def check(self) -> None:
        """Log or raise, as the time waited and the other ranks' news demand."""
        self._roster.check(self._call, self._turn)
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            absent = self._roster.absent(self._turn)
            message = (
                f"`{self._call}` timed out after {self._timeout:g} s waiting for {_named(absent)}. "
                "Every rank must make the same calls in the same order. "
                "If that rank is only slow, raise `timeout`."
            )
            raise self._roster.publish(RankTimeoutError(message, ranks=absent))
        if waited > self._next_warning:
            self._next_warning += WARN_EVERY_S
            absent = self._roster.absent(self._turn)
            logger.warning("`%s` has waited %.0f s for %s.", self._call, waited, _named(absent))


def _named(absent: list[int]) -> str:
    return name_ranks(absent) if absent else "a transfer between ranks that had all arrived"
