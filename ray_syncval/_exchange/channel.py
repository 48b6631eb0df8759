"""Moves bytes between ranks on a gloo group of our own, with waits that end."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ray_syncval._base.errors import LimitError, RankError, SyncValError
from ray_syncval._exchange.roster import POLL_S, Roster, Verdict, Wait

# A message that fits its slot takes one collective. A longer one takes a second.
SLOT_BYTES = 8192
# The message's length, and its sender's size limit: all ranks must apply the same one.
_HEAD = struct.Struct("<Qd")
_ROOM = SLOT_BYTES - _HEAD.size
_POLL = timedelta(seconds=POLL_S)
_CONNECT_S = 300.0


class TooLarge(LimitError):
    """Raised on every rank, before the messages are sent. Its argument is the limit."""


class Channel:
    """This rank's connection to the others. Every rank must make the same calls on it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._roster = Roster(store, rank, size)
        self._group: Any = None
        self._turn = 0
        self._failure: Verdict | None = None
        self._lock = threading.Lock()
        self._out = np.zeros((size, SLOT_BYTES), np.uint8)
        self._in = np.zeros((size, SLOT_BYTES), np.uint8)
        self._slots = torch.from_numpy(self._in), torch.from_numpy(self._out)
        # An old channel may be garbage that nothing has collected yet. If a forked loader worker
        # collected it, the group's destructor would wait for threads that the worker does not have.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_keep_if_alive, weakref.ref(self)))

    def all_gather(self, data: bytes, call: str, timeout: float, limit: float) -> Sequence[Any]:
        """Every rank's bytes, in rank order."""
        with self._lock:
            head = _HEAD.pack(len(data), limit) + (data if len(data) <= _ROOM else b"")
            self._out[:, : len(head)] = np.frombuffer(head, np.uint8)
            self._all_to_all(*self._slots, [], [], call, timeout)
            parts, lengths, limit = _read_slots(self._in.reshape(-1).data)
            if sum(lengths) > limit:
                raise TooLarge(int(limit))
            long = [rank for rank, length in enumerate(lengths) if length > _ROOM]
            if len(long) == 1:
                parts[long[0]] = self._broadcast(data, long[0], lengths[long[0]], call, timeout)
            elif long:
                wanted = [length if length > _ROOM else 0 for length in lengths]
                sent = [wanted[self.rank]] * self.size
                mine = data * self.size if wanted[self.rank] else b""
                received = self._scatter(mine, sent, wanted, call, timeout)
                for rank in long:
                    parts[rank] = received[rank]
            return parts

    def gather(self, data: bytes, lengths: list[int], call: str, timeout: float) -> Sequence[Any]:
        """Every rank's bytes on rank 0, and empty ones elsewhere."""
        with self._lock:
            sent = [len(data)] + [0] * (self.size - 1)
            wanted = lengths if self.rank == 0 else [0] * self.size
            return self._scatter(data, sent, wanted, call, timeout)

    def raise_alarm(self) -> None:
        """Ask the other ranks to drop their work and come to the next collective."""
        with suppress(RuntimeError):  # The others then take the lost store for an alarm.
            self._roster.raise_alarm(self._turn)

    def alarmed(self) -> bool:
        try:
            return self._roster.alarmed(self._turn)
        except RuntimeError:
            return True

    def leave(self, reason: str) -> None:
        """Take part in nothing more, so that the others raise instead of waiting."""
        if self._failure is None:
            self._failure = Verdict.of(RankError(f"Rank {self.rank} {reason}", ranks=[self.rank]))
            with suppress(RuntimeError):
                self._roster.leave(self._turn, reason)

    def departures(self) -> dict[int, str]:
        """Why ranks have left, the earliest first."""
        try:
            return {rank: reason for rank, _, reason in self._roster.departures()}
        except RuntimeError:
            return {}

    def connect(self, call: str, timeout: float) -> None:
        """Create the group. The first collective does so if nothing did before."""
        if self._group is None:
            self._guarded(call, lambda: self._connect(call, timeout))

    def _connect(self, call: str, timeout: float) -> None:
        self._roster.join(call, timeout)
        store = dist.PrefixStore("gloo", self._store)
        patience = timedelta(seconds=min(max(timeout, 10.0), _CONNECT_S))
        try:
            # Built directly: `new_group` would shift the names of the user's later groups.
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, patience)
        except RuntimeError as error:
            raise self._roster.publish(
                RankError(
                    f"Rank {self.rank} could not connect to the other ranks over gloo: {error}. "
                    "Set GLOO_SOCKET_IFNAME to a network interface that joins the nodes.",
                    ranks=[self.rank],
                )
            ) from error
        self._turn += 1

    def _broadcast(self, data: bytes, root: int, length: int, call: str, timeout: float) -> Any:
        buffer = _buffer(data) if self.rank == root else _empty(length)
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self._run(lambda: self._group.broadcast([buffer], options), options, call, timeout)
        return buffer.numpy().data

    def _scatter(
        self, data: bytes, sent: list[int], wanted: list[int], call: str, timeout: float
    ) -> list[Any]:
        received = _empty(sum(wanted))
        self._all_to_all(received, _buffer(data), wanted, sent, call, timeout)
        return [part.numpy().data for part in received.split(wanted)]

    def _all_to_all(
        self,
        into: torch.Tensor,
        data: torch.Tensor,
        wanted: list[int],
        sent: list[int],
        call: str,
        timeout: float,
    ) -> None:
        # gloo's all-gather is a ring of size - 1 steps. Its all-to-all is a single step.
        options = c10d.AllToAllOptions()
        self._run(
            lambda: self._group.alltoall_base(into, data, wanted, sent, options),
            options,
            call,
            timeout,
        )

    def _run(self, start: Callable[[], Any], options: Any, call: str, timeout: float) -> None:
        self.connect(call, timeout)
        # Our own timeout, which can name the absent ranks, must come first.
        options.timeout = timedelta(seconds=timeout + 60)
        self._guarded(call, lambda: self._finish(start(), call, timeout))
        self._turn += 1

    def _finish(self, work: Any, call: str, timeout: float) -> None:
        wait = None
        while True:
            was_complete = work.is_completed()
            try:
                work.wait(_POLL)
                return
            except RuntimeError as error:
                if was_complete:
                    raise self._roster.roll_call(call, self._turn) from error
            if not work.is_completed():
                wait = wait or Wait(self._roster, call, self._turn, timeout)
                wait.check()

    def _guarded(self, call: str, action: Callable[[], None]) -> None:
        """Run a step after whose failure the ranks are out of step for good."""
        if self._failure is not None:
            raise self._failure.error(f"`{call}` cannot run after an earlier failure. ")
        try:
            action()
        except BaseException as error:
            # A group's destructor waits for its pending collective, which would hang the exit.
            _never_destroy(self._group)
            if isinstance(error, SyncValError):
                self._failure = Verdict.of(error)
                raise
            if not isinstance(error, RuntimeError):
                self.leave(f"was interrupted by {type(error).__name__}.")
                raise
            lost = RankError(
                f"`{call}` lost the process group's store, so rank 0 or the launcher that hosts "
                f"the store has exited or was killed ({str(error).splitlines()[0]})"
            )
            self._failure = Verdict.of(lost)
            raise lost from error


def _never_destroy(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _keep_if_alive(channel: "weakref.ref[Channel]") -> None:
    _never_destroy(channel())


def _read_slots(slots: memoryview) -> tuple[list[Any], list[int], float]:
    """A copy of what is in each rank's slot, the length of its message, and the lowest limit."""
    parts, lengths, limits = [], [], []
    for start in range(_HEAD.size, len(slots), SLOT_BYTES):
        length, limit = _HEAD.unpack_from(slots, start - _HEAD.size)
        parts.append(slots[start : start + length].tobytes() if length <= _ROOM else b"")
        lengths.append(length)
        limits.append(limit)
    return parts, lengths, min(limits)


def _empty(length: int) -> torch.Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def _buffer(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else _empty(0)
