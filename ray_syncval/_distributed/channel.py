"""Moves bytes between ranks on a gloo group of our own, with waits that end."""

import ctypes
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ray_syncval._base.errors import LimitError, RankError, RankTimeoutError, SyncValError
from ray_syncval._distributed import network
from ray_syncval._distributed.network import Background, StoreSilent
from ray_syncval._distributed.roster import POLL_S, Roster, Verdict

T = TypeVar("T")
# A message that fits its slot takes one collective. A longer one takes a second.
SLOT_BYTES = 8192
# The message's length, and its sender's size limit: all ranks must apply the same one.
_HEAD = struct.Struct("<Qd")
_ROOM = SLOT_BYTES - _HEAD.size
_POLL = timedelta(seconds=POLL_S)
# Before torch 2.9, gloo gives every operation the group's timeout, so that must outlast any of
# ours. It counts milliseconds in 32 bits.
_GROUP_TIMEOUT = timedelta(days=24)
_Bytes = bytes | bytearray


class TooLarge(LimitError):
    """Raised on every rank, before the messages are sent. Its argument is the limit."""


class Channel:
    """This rank's connection to the others. Every rank must make the same calls on it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.store = store
        self.roster = Roster(store, rank, size)
        self._group: Any = None
        self._out = np.zeros((size, SLOT_BYTES), np.uint8)
        self._in = np.zeros((size, SLOT_BYTES), np.uint8)
        self._slots = torch.from_numpy(self._in), torch.from_numpy(self._out)
        self.turn = 0
        self._failure: Verdict | None = None
        self.waiting: tuple[int, str] | None = None  # The turn and the call, during a collective.
        self.lock = threading.RLock()  # Held by the thread whose call is using the channel.
        self.thread = threading.main_thread()  # The last that all ranks have seen alone in a call.
        # How many calls this rank has refused as the lock was held, and all ranks have heard of.
        self.clashes = self.settled_clashes = 0
        # An old channel may be garbage that nothing has collected yet. If a forked loader worker
        # collected it, the group's destructor would wait for threads that the worker does not have.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_keep_if_alive, weakref.ref(self)))

    def all_gather(self, data: bytes, call: str, timeout: float, limit: float) -> Sequence[Any]:
        """Every rank's bytes, in rank order."""
        head = _HEAD.pack(len(data), limit) + (data if len(data) <= _ROOM else b"")
        self._out[:, : len(head)] = np.frombuffer(head, np.uint8)
        self._all_to_all(*self._slots, [], [], call, timeout)
        parts, lengths, limit = _read_slots(self._in.reshape(-1).data)
        if sum(lengths) > limit:
            raise TooLarge(int(limit))
        long = [rank for rank, length in enumerate(lengths) if length > _ROOM]
        if len(long) == 1:  # As from rank 0 alone, which then needs no copy for each rank.
            parts[long[0]] = self._broadcast(data, long[0], lengths[long[0]], call, timeout)
        elif long:
            wanted = [length if length > _ROOM else 0 for length in lengths]
            sent = [wanted[self.rank]] * self.size
            mine = bytearray(data) * self.size if wanted[self.rank] else b""
            received = self._scatter(mine, sent, wanted, call, timeout)
            for rank in long:
                parts[rank] = received[rank]
        return parts

    def gather(self, data: _Bytes, lengths: list[int], call: str, timeout: float) -> list[Any]:
        """Every rank's bytes on rank 0, and empty ones elsewhere."""
        sent = [len(data)] + [0] * (self.size - 1)
        wanted = lengths if self.rank == 0 else [0] * self.size
        return self._scatter(data, sent, wanted, call, timeout)

    def leave(self, reason: str) -> None:
        """Take part in nothing more, so that the others raise instead of waiting."""
        if self._failure is None:
            self._failure = Verdict.of(RankError(f"Rank {self.rank} {reason}", ranks=[self.rank]))
            with suppress(RuntimeError):
                self.roster.leave(self.turn, reason)

    def _connect(self, call: str, timeout: float) -> None:
        route = network.route_to(network.store_host(self.store))
        # Before joining: inside gloo, the others would not hear that this rank has no device.
        devices = self._attempt(lambda: network.devices_on(route))
        seen_at = route.remote if route and route.leaves_host else None
        store_address = self.roster.join(call, timeout, seen_at)
        if store_address and not seen_at:
            # The store's own host may know it by a loopback address. The other hosts know better.
            better = network.route_to(store_address) or route
            devices = self._attempt(lambda: network.devices_on(better))
        self._group = self._build_group(devices, call)
        self.turn += 1

    def _build_group(self, devices: list[Any], call: str) -> Any:
        store = dist.PrefixStore("gloo", self.store)
        building = Background(
            lambda: network.gloo_group(store, self.rank, self.size, devices, _GROUP_TIMEOUT)
        )
        patience = network.connect_seconds(self.size)
        while not building.ends_within(building.age() + self.roster.pause(patience)):
            with suppress(StoreSilent):  # gloo holds the store while it waits for an address.
                self.roster.check(call, self.turn)
            if not building.ends_within(0) and building.age() > patience:
                raise self._cannot_connect(f"no connection after {patience:.0f} s")
        return self._attempt(building.result)

    def _attempt(self, step: Callable[[], T]) -> T:
        try:
            return step()
        except (RuntimeError, ValueError) as error:
            raise self._cannot_connect(str(error).splitlines()[0]) from error

    def _cannot_connect(self, cause: str) -> SyncValError:
        return self.roster.publish(
            RankError(
                f"Rank {self.rank}, on {socket.gethostname()}, could not connect to the other "
                f"ranks over gloo: {cause}. {network.ADVICE}",
                ranks=[self.rank],
            )
        )

    def _broadcast(self, data: _Bytes, root: int, length: int, call: str, timeout: float) -> Any:
        buffer = _buffer(data) if self.rank == root else _empty(length)
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self._run(lambda: self._group.broadcast([buffer], options), options, call, timeout)
        return buffer.numpy().data

    def _scatter(
        self, data: _Bytes, sent: list[int], wanted: list[int], call: str, timeout: float
    ) -> list[Any]:
        received = _empty(sum(wanted))
        self._all_to_all(received, _buffer(data), wanted, sent, call, timeout)
        whole, ends = received.numpy().data, accumulate(wanted)
        return [whole[end - length : end] for end, length in zip(ends, wanted, strict=True)]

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
        if self._group is None:
            self._guarded(call, lambda: self._connect(call, timeout))
        # Our own timeout, which can name the absent ranks, must come first.
        options.timeout = timedelta(seconds=min(timeout + 60, _GROUP_TIMEOUT.total_seconds()))
        self.waiting = self.turn, call
        try:
            self._guarded(call, lambda: self._finish(start(), call, timeout))
        finally:
            self.waiting = None
        self.turn += 1

    def _finish(self, work: Any, call: str, timeout: float) -> None:
        wait = self.roster.waiting(call, self.turn, timeout)
        while True:
            was_complete = work.is_completed()
            try:
                work.wait(_POLL)
                return
            except RuntimeError as error:
                if was_complete:
                    raise self.roster.roll_call(call, self.turn) from error
            if not work.is_completed():
                next(wait)

    def _guarded(self, call: str, action: Callable[[], T]) -> T:
        """Run a step after whose failure the ranks are out of step for good."""
        if self._failure is not None:
            raise self._failure.error(f"`{call}` cannot run after an earlier failure. ")
        try:
            return action()
        except BaseException as error:
            # A group's destructor waits for its pending collective, which would hang the exit.
            _never_destroy(self._group)
            if isinstance(error, SyncValError):
                self._failure = Verdict.of(error)
                raise
            if not isinstance(error, RuntimeError):
                self.leave(f"was interrupted by {type(error).__name__}.")
                raise
            lost = self._lost_store(call, error)
            self._failure = Verdict.of(lost)
            raise lost from error

    def _lost_store(self, call: str, error: RuntimeError) -> SyncValError:
        if isinstance(error, StoreSilent):
            return RankTimeoutError(self.roster.explain_silence(call, error))
        return RankError(
            f"`{call}` lost the process group's store, so rank 0 or the launcher that hosts "
            f"the store has exited or was killed ({str(error).splitlines()[0]})"
        )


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


def _buffer(data: _Bytes) -> torch.Tensor:
    if not data:
        return _empty(0)
    # torch warns of a buffer that it may not write to.
    return torch.frombuffer(bytearray(data) if isinstance(data, bytes) else data, dtype=torch.uint8)


class Connection:
    """Opens a channel beside the default process group, and another if that group is replaced."""

    def __init__(self) -> None:
        self._group: object = None
        self._channel: Channel | None = None
        self._lock = threading.Lock()  # Or two threads could each open a channel.

    def channel(self) -> Channel | None:
        """None for a process that is alone."""
        with self._lock:
            if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
                self.close()
            elif self._group is not dist.group.WORLD:
                self._group, self._channel = dist.group.WORLD, open_channel()
            return self._channel

    def close(self) -> None:
        self._group = self._channel = None


class FixedConnection(Connection):
    """Keeps to one channel, even if the default process group is destroyed."""

    def __init__(self, channel: Channel | None) -> None:
        self._channel = channel

    def channel(self) -> Channel | None:
        return self._channel


def open_channel() -> Channel:
    rank = dist.get_rank()
    # torchrun's store outlives both a restart and a process group, so each gets its own keys.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"ray_syncval/{restart}", c10d._get_default_store())
    store = dist.PrefixStore(str(store.add(f"channels/{rank}", 1)), store)
    return Channel(store, rank, dist.get_world_size())
