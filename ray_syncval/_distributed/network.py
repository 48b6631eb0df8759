"""How ranks reach each other: addresses, gloo groups and the c10d store, with waits that end."""

import atexit
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed import Store
from torch.distributed import distributed_c10d as c10d

T = TypeVar("T")
ANSWER_S = 10.0
_EXIT_S = 2.0
_NAME = "ray_syncval wait"
ADVICE = "Set GLOO_SOCKET_IFNAME to a network interface that joins the nodes."


class Background(Generic[T]):
    """A call on a thread of its own, which holds up neither its caller nor, for long, an exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._start = time.monotonic()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name=_NAME, daemon=True)
        self._thread.start()

    def ends_within(self, seconds: float) -> bool:
        """Wait until the call has ended, or has run for that long since it began."""
        left = self._start + seconds - time.monotonic()
        self._thread.join(min(max(left, 0.0), threading.TIMEOUT_MAX))
        return not self._thread.is_alive()

    def age(self) -> float:
        return time.monotonic() - self._start

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._result = call()
        except Exception as error:
            self._error = error


@atexit.register
def _let_calls_end() -> None:
    """A call that returns from torch while Python shuts down aborts the process."""
    deadline = time.monotonic() + _EXIT_S
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0.0))


class StoreSilent(RuntimeError):
    """The store has not answered, though its connection is still open."""


class BoundedStore:
    """Requests to a c10d store. Across a cut link, torch's own wait for as long as TCP retries."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: Background[Any] | None = None

    def ask(self, requests: Callable[[Any], T], patience: float = ANSWER_S) -> T:
        """`requests(store)`. Nothing more is sent while an earlier request has no answer."""
        if self._last is None or self._last.ends_within(patience):
            self._last = asked = Background(lambda: requests(self._store))
            if asked.ends_within(patience):
                return asked.result()
        raise StoreSilent(f"no answer for {self._last.age():.0f} s")

    def read(self, key: str) -> str:
        """A key's value, which is empty if it has not been set."""
        return self.ask(lambda store: store.get(key).decode() if store.check([key]) else "")

    def add(self, key: str, amount: int) -> int:
        return self.ask(lambda store: int(store.add(key, amount)))


class Route(NamedTuple):
    local: str
    remote: str

    @property
    def leaves_host(self) -> bool:
        return not ipaddress.ip_address(self.local).is_loopback


def store_host(store: dist.Store) -> str | None:
    """None for a store that is not a server, such as a file."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def route_to(host: str | None) -> Route | None:
    """How the kernel would send to `host`. Connecting a datagram socket sends nothing."""
    if host is None:
        return None
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    # gloo cannot mix address families, and hosts may list a name's addresses in any order.
    for family, kind, _, _, address in sorted(found, key=lambda each: each[0] != socket.AF_INET):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            local, *rest = probe.getsockname()
            if family == socket.AF_INET or not rest[-1]:  # A scoped address means nothing afar.
                return Route(local, str(address[0]))
    return None


def devices_on(route: Route | None) -> list[Any]:
    """gloo's devices: on the interfaces that the user named, or else on the route's address.

    Left to itself, gloo takes what the host name resolves to. That is often 127.0.1.1, or an
    address on a management network. Every rank reaches the store, so the route to it is better.
    """
    gloo = dist.ProcessGroupGloo
    if len(names := os.environ.get("GLOO_SOCKET_IFNAME", "")) > 1:  # As torch reads it.
        return [gloo.create_device(interface=name) for name in names.split(",") if name]
    return [gloo.create_device(hostname=route.local) if route else gloo.create_default_device()]


def gloo_group(
    store: dist.Store, rank: int, size: int, devices: list[Any], timeout: timedelta
) -> Any:
    """Blocks until every rank is connected. `new_group` would rename the user's later groups."""
    atexit.unregister(_let_gloo_finish)
    atexit.register(_let_gloo_finish)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def _let_gloo_finish() -> None:
    """gloo's threads need the interpreter to drop a collective's tensors, just after it has ended.

    If Python is shutting down by then, the process aborts. torch has no way to wait for them.
    """
    time.sleep(0.1)


def connect_seconds(size: int) -> float:
    """How long ranks that are all present may take to connect. Each connects to every other."""
    return 10 + size / 4


class Mailbox:
    """Messages to rank 0 through the c10d store, for which the sender waits for no other rank."""

    def __init__(self, name: str) -> None:
        self._store = BoundedStore(
            dist.PrefixStore(f"ray_syncval/{name}", c10d._get_default_store())
        )
        self._seen = 0
        self._unread: list[int] = []

    def post(self, data: bytes) -> None:
        self._store.ask(lambda store: store.set(str(store.add("posted", 1)), data))

    def collect(self) -> Iterator[bytes]:
        """All that has been posted, with each sender's messages in order. For rank 0 alone."""
        posted = self.count("posted")
        self._unread += range(self._seen + 1, posted + 1)
        self._seen = posted
        # A number is drawn before its message is there. Looking backwards, a sender's later message
        # is never seen without its earlier one.
        there = [n for n in reversed(self._unread) if self._store.ask(partial(_is_there, n))]
        for number in reversed(there):
            data = self._store.ask(partial(_take, number))
            self._unread.remove(number)
            yield data

    def count(self, name: str, add: int = 0) -> int:
        """A counter that all ranks share."""
        return self._store.add(name, add)


def _is_there(number: int, store: Any) -> bool:
    return bool(store.check([str(number)]))


def _take(number: int, store: Any) -> bytes:
    data: bytes = store.get(str(number))
    store.delete_key(str(number))
    return data
