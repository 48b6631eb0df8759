"""Tells a dead rank from a busy one, without the rank's help.

Each rank listens on a port. Its kernel completes a connection for as long as the process lives,
whatever that is doing, and refuses it afterwards.
"""

import enum
import math
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ray_syncval._exchange.background import Background

# Long enough for TCP to send a lost first packet again.
KNOCK_S = 2.0
_AT_ONCE = 128


class Endpoint(NamedTuple):
    host: str
    address: str
    port: int


class Answer(enum.Enum):
    RUNNING = enum.auto()
    GONE = enum.auto()
    UNREACHABLE = enum.auto()


class Beacon:
    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self.place = Endpoint(socket.gethostname(), address, self._socket.getsockname()[1])

    def clear(self) -> None:
        """Drop past knocks. With its queue full of them, a live rank would seem cut off."""
        with suppress(OSError):
            while True:
                self._socket.accept()[0].close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()


def knock(places: Mapping[int, Endpoint]) -> dict[int, Answer]:
    # Not on an executor, which refuses work once the main thread has ended.
    ranks, answers = list(places), {}
    for first in range(0, len(ranks), _AT_ONCE):
        some = ranks[first : first + _AT_ONCE]
        knocks = {rank: Background(partial(_knock, places[rank])) for rank in some}
        for rank, each in knocks.items():
            each.ends_within(math.inf)
            answers[rank] = each.result()
    return answers


def _knock(place: Endpoint) -> Answer:
    try:
        socket.create_connection((place.address, place.port), KNOCK_S).close()
    except ConnectionRefusedError:
        return Answer.GONE
    except OSError:
        return Answer.UNREACHABLE
    return Answer.RUNNING
