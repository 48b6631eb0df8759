"""The channel of a large world, in which messages climb a tree and are shortened on the way.

Consecutive ranks form a team, whose first rank takes their messages. Those leaders form teams in
turn, up to rank 0, which broadcasts the whole. Each team has a gloo group, since a wait for one of
gloo's sends cannot be interrupted to look for an absent rank, and that for a collective can.
"""

import pickle
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from ray_syncval._exchange.channel import SLOT_BYTES, Channel, Shorten, TooLarge

# A bundle's length, that of its messages as they were sent, and their senders' lowest size limit.
_HEAD = struct.Struct("<QQd")
_ROOM = SLOT_BYTES - _HEAD.size


class _Bundle(NamedTuple):
    """The messages of consecutive ranks. Equal ones travel once."""

    messages: list[bytes]
    shortened: bool = False  # By any leader so far.
    declined: bool = False  # Likewise.

    def pack(self) -> bytes:
        distinct: dict[bytes, bytes] = {}
        messages = [distinct.setdefault(each, each) for each in self.messages]
        return pickle.dumps((messages, *self[1:]), pickle.HIGHEST_PROTOCOL)

    @classmethod
    def unpack(cls, data: Any) -> "_Bundle":
        return cls(*pickle.loads(data))


def teams_of(rank: int, size: int, fan_out: int) -> list[range]:
    """The teams that a rank is in, from the bottom up. Only one that it leads has another above."""
    teams, step = [], 1
    while step < size and rank % step == 0:
        first = rank - rank % (step * fan_out)
        teams.append(range(first, min(first + step * fan_out, size), step))
        step *= fan_out
    return teams


class TreeChannel(Channel):
    relays = True

    def __init__(self, store: dist.Store, rank: int, size: int, fan_out: int) -> None:
        super().__init__(store, rank, size)
        self._teams = teams_of(rank, size, fan_out)

    def all_gather(
        self, data: bytes, call: str, timeout: float, limit: float, shorten: Shorten | None = None
    ) -> Sequence[Any]:
        """Either every leader has shortened its team's messages, or they arrive as they were."""
        with self._lock:
            whole = self._round(data, call, timeout, limit, shorten)
            if whole.shortened and whole.declined:
                whole = self._round(data, call, timeout, limit, None)
            return whole.messages

    def _members(self) -> list[range]:
        return [*super()._members(), *self._teams]

    def _round(
        self, data: bytes, call: str, timeout: float, limit: float, shorten: Shorten | None
    ) -> _Bundle:
        climb = partial(self._climb, data, call, timeout, limit, shorten)
        packed, total, limit = self._guarded(call, climb)
        slot = _HEAD.pack(len(packed), total, limit) + (packed if len(packed) <= _ROOM else b"")
        heard = self._broadcast(slot.ljust(SLOT_BYTES), 0, SLOT_BYTES, call, timeout)
        length, total, limit = _HEAD.unpack_from(heard)
        if total > limit:
            raise TooLarge(int(limit))
        if length <= _ROOM:
            return _Bundle.unpack(heard[_HEAD.size : _HEAD.size + length])
        return _Bundle.unpack(self._broadcast(packed, 0, length, call, timeout))

    def _climb(
        self, data: bytes, call: str, timeout: float, limit: float, shorten: Shorten | None
    ) -> tuple[bytes, int, float]:
        """The bundle of this rank and those below it, and the total and limit that it knows of."""
        packed, total = _Bundle([data]).pack(), len(data)
        for group, team in enumerate(self._teams, 1):
            nothing, each = [0] * len(team), [_HEAD.size] * len(team)
            head = _HEAD.pack(len(packed), total, limit)
            heads = self._scatter(head * len(team), each, each, call, timeout, group)
            lengths, totals, limits = zip(*map(_HEAD.unpack, heads), strict=True)
            total, limit = sum(totals), min(limits)
            if total > limit:  # Then it is so in every team above.
                packed = b""
                continue
            leads = self.rank == team[0]
            wanted = list(lengths) if leads else nothing
            parts = self._scatter(packed, [len(packed), *nothing[1:]], wanted, call, timeout, group)
            if leads:
                packed = _joined([*map(_Bundle.unpack, parts)], shorten).pack()
        return packed, total, limit


def _joined(bundles: list[_Bundle], shorten: Shorten | None) -> _Bundle:
    """Whatever can be shortened has by now been moved into the first message of each bundle."""
    firsts = None
    if shorten is not None and not any(each.declined for each in bundles):
        firsts = shorten([each.messages[0] for each in bundles])
    for bundle, first in zip(bundles, firsts or (), strict=False):
        bundle.messages[0] = first
    return _Bundle(
        [message for each in bundles for message in each.messages],
        shortened=firsts is not None or any(each.shortened for each in bundles),
        declined=firsts is None,
    )
