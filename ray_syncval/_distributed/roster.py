"""Who is where. A collective cannot say who is absent, so the ranks tell the c10d store."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torch.distributed import Store

from ray_syncval._base.errors import (
    KINDS,
    RankError,
    RankTimeoutError,
    SyncValError,
    by_rank,
    kind_of,
    name_ranks,
)
from ray_syncval._base.warn import warn
from ray_syncval._distributed.network import (
    ANSWER_S,
    BoundedStore,
    StoreSilent,
    store_host,
)

# Nothing here runs while the ranks keep step: a rank writes only once it has had to wait. One
# server answers them all, so each step costs a rank a fixed number of requests, a waiting rank asks
# less and less often, and whatever concerns every rank is looked up by one of them.
POLL_S = 0.1
WARN_EVERY_S = 60.0
# In a large world, the ranks together look at the store about this often in a second.
_LOOKS_PER_S = 500
# How long the others wait for the rank that looks into a failure, which may itself die.
_INQUIRY_S = 20.0
# How long a roll call waits for ranks that may be in the middle of a batch.
_ROLL_CALL_S = 3.0
_LOST = "A process has exited or was killed, or its host is down or cut off"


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
        self._store = BoundedStore(store)
        self._store_host = store_host(store)
        self._rank = rank
        self._size = size
        self._next_look = 0.0
        self._has_answered = False

    def pause(self, waited: float) -> float:
        """How long to leave the store alone, after waiting for that long."""
        shortest = self._size / _LOOKS_PER_S
        return max(min(waited / 2, 1.0), shortest)

    def join(self, call: str, timeout: float, store_address: str | None) -> str:
        """Wait for every rank's first call, since creating a group would block without a name.

        Returns the store's address as any rank that gave one knows it.
        """
        member = json.dumps([self._rank, socket.gethostname()]) + "\n"

        def enter(store: Store) -> None:
            if store_address:
                store.compare_set("store_address", "", store_address)
            store.set(f"at/{self._rank}", "0")
            store.append("members", member)  # type: ignore[attr-defined]
            store.add("joined", 1)

        wait, patience = self.waiting(call, 0, timeout), max(timeout, ANSWER_S)
        self._store.ask(enter, patience)
        while self._store.ask(lambda store: store.add("joined", 0), patience) < self._size:
            time.sleep(min(self.pause(next(wait)), timeout))
        return self._store.read("store_address")

    def waiting(self, call: str, turn: int, timeout: float) -> Iterator[float]:
        """A wait at collective `turn`. Each step looks, warns or raises, and yields its age."""
        start, next_look, warnings = time.monotonic(), 0.0, 0
        has_arrived, has_told_of_silence = turn == 0, False  # Joining is an arrival.
        while True:
            # A look can take seconds, in which the collective may finish. Our caller must see that.
            waited = time.monotonic() - start
            try:
                if not has_arrived:
                    self._store.ask(lambda store: store.set(f"at/{self._rank}", str(turn)))
                    has_arrived = True
                if waited >= next_look:
                    next_look = waited + self.pause(waited)
                    self.check(call, turn)
                if (due := int(waited / WARN_EVERY_S)) > warnings:
                    warnings = due
                    if self._is_first(f"warning/{turn}/{due}"):
                        absent = self._absent(turn)
                        cut_off = self._or_cut_off(absent)
                        warn(f"`{call}` has waited {waited:.0f} s for {_named(absent)}.{cut_off}")
            except StoreSilent as error:  # The link may come back within the timeout.
                if not has_told_of_silence:
                    has_told_of_silence = True
                    warn(self.explain_silence(call, error))
            if waited > timeout:
                raise self._time_out(call, turn, timeout)
            yield waited

    def raise_alarm(self, turn: int) -> None:
        """Ask the ranks that are working towards collective `turn` to come to it now."""
        with suppress(RuntimeError):  # The others then take the lost store for an alarm.
            self._store.ask(lambda store: store.set(f"alarm/{turn}", ""))

    def alarmed(self, turn: int) -> bool:
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + self.pause(0)
        try:
            return self._store.ask(
                lambda store: any(store.check([key]) for key in (f"alarm/{turn}", "verdict"))
            )
        except RuntimeError as error:  # A silent link may come back before this rank needs it.
            return not isinstance(error, StoreSilent)

    def leave(self, turn: int, reason: str) -> None:
        """Say that this rank will come neither to collective `turn` nor to a later one."""
        line = json.dumps([self._rank, turn, reason]) + "\n"
        self._store.ask(lambda store: store.append("left", line))
        self.raise_alarm(turn)

    def departures(self) -> list[tuple[int, int, str]]:
        """The rank, turn and reason of each `leave`, the earliest first."""
        return [json.loads(line) for line in self._store.read("left").splitlines()]

    def _absent(self, turn: int) -> list[int]:
        members = list(self._hosts())
        turns = self._store.ask(lambda store: store.multi_get([f"at/{rank}" for rank in members]))
        present = {rank for rank, at in zip(members, turns, strict=True) if int(at) >= turn}
        return [rank for rank in range(self._size) if rank not in present]

    def _is_first(self, task: str) -> bool:
        """True for one of the ranks that ask."""
        return self._store.add(f"first/{task}", 1) == 1

    def check(self, call: str, turn: int) -> None:
        """Raise if another rank knows that collective `turn` cannot finish."""
        if verdict := self._store.read("verdict"):
            raise self._accept(verdict)
        for rank, left_before, reason in self.departures():
            if left_before <= turn:
                message = f"`{call}` needs every rank, but rank {rank} {reason}"
                raise self.publish(RankError(message, ranks=[rank]))
        if not self._has_answered and self._store.add("first/inquiry", 0):
            self._answer()

    def roll_call(self, call: str, turn: int) -> SyncValError:
        """After a connection broke, the survivors answer, and name who does not."""

        def explain() -> SyncValError:
            self.raise_alarm(turn)
            if not (silent := self._silent()):
                return RankError(f"`{call}` lost a connection between ranks that are all running.")
            busy = " Some of these may only be busy." if len(silent) > 1 else ""
            return RankError(
                f"`{call}` lost a connection, and {name_ranks(silent)} no longer answered. "
                f"{_LOST} ({self._places(silent)}): see its log.{busy}",
                ranks=silent,
            )

        return self._inquire(call, turn, explain)

    def _time_out(self, call: str, turn: int, timeout: float) -> SyncValError:
        def explain() -> SyncValError:
            # A rank that was cut off while it waited has arrived, but cannot answer.
            absent = self._absent(turn) or self._silent()
            return RankTimeoutError(
                f"`{call}` timed out after {timeout:g} s waiting for {_named(absent)}. Every rank "
                "must make the same calls in the same order. If that rank is only slow, raise "
                f"`timeout`.{self._or_cut_off(absent)}",
                ranks=absent,
            )

        return self._inquire(call, turn, explain)

    def explain_silence(self, call: str, error: StoreSilent) -> str:
        lead = f"`{call}` cannot reach the process group's store ({error})."
        if self._store_host is None:
            return f"{lead} Its file system may be stalled, or another thread may be waiting on it."
        return (
            f"{lead} Unless another thread is waiting on it, either rank {self._rank}'s host, "
            f"{socket.gethostname()}, is cut off, or the store's is: {self._store_host}, where "
            "rank 0 or the launcher runs."
        )

    def publish(self, error: SyncValError) -> SyncValError:
        """Give every rank the same explanation: the first one that any rank reached."""
        mine = json.dumps(Verdict.of(error))
        try:
            first = self._store.ask(lambda store: store.compare_set("verdict", "", mine))
        except StoreSilent:
            return error
        return self._accept(first.decode())

    def _accept(self, verdict: str) -> SyncValError:
        error = Verdict(*json.loads(verdict)).error()
        with suppress(RuntimeError):
            if self._rank not in error.ranks:
                self._store.add("heard", 1)
            # Rank 0 usually hosts the store, so it stays until the others have read the verdict.
            if self._rank == 0:
                for _ in self._looks(2 * self.pause(ANSWER_S)):
                    if self._store.add("heard", 0) >= self._size - len(error.ranks):
                        break
                time.sleep(2 * POLL_S)  # For the ranks at fault, of which some may be waiting too.
        return error

    def _inquire(self, call: str, turn: int, explain: Callable[[], SyncValError]) -> SyncValError:
        """Have one rank `explain` a failure to all."""
        self.check(call, turn)
        self._answer()
        if not self._is_first("inquiry"):
            for _ in self._looks(_INQUIRY_S):
                self.check(call, turn)
        error = explain()
        self.check(call, turn)  # A rank that has said why it left is better than a guess.
        return self.publish(error)

    def _answer(self) -> None:
        self._has_answered = True
        self._store.ask(lambda store: store.append("answers", f"{self._rank} "))

    def _silent(self) -> list[int]:
        """The ranks that do not answer the roll call."""
        for _ in self._looks(_ROLL_CALL_S + self.pause(0)):
            answered = set(map(int, self._store.read("answers").split()))
            if len(answered) == self._size:
                break
        return [rank for rank in range(self._size) if rank not in answered]

    def _hosts(self) -> dict[int, str]:
        """The host of each rank that has joined."""
        return dict(map(json.loads, self._store.read("members").splitlines()))

    def _places(self, ranks: list[int]) -> str:
        hosts = self._hosts()
        return by_rank([hosts.get(rank) if rank in ranks else None for rank in range(self._size)])

    def _or_cut_off(self, absent: list[int]) -> str:
        places = self._places(absent)
        return places and f" If it is not at work, its host may be down or cut off ({places})."

    def _looks(self, seconds: float) -> Iterator[None]:
        """Yields at once, and after longer and longer pauses until that time has passed."""
        start = time.monotonic()
        yield
        while (waited := time.monotonic() - start) < seconds:
            time.sleep(max(self.pause(waited), POLL_S / 4))
            yield


def _named(absent: list[int]) -> str:
    return name_ranks(absent) if absent else "a transfer between ranks that had all arrived"
