"""Which of this host's addresses the other ranks can reach, and a gloo group on it.

Left to itself, gloo takes what the host name resolves to. That is often 127.0.1.1, or an address
on a management network. Every rank reaches the store, so the route to it is a better guide.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

ADVICE = "Set GLOO_SOCKET_IFNAME to a network interface that joins the nodes."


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


def route_by_name() -> Route | None:
    """To this host's name, unless that is on loopback while gloo may join other hosts."""
    route = route_to(socket.gethostname())
    on_loopback = all(name in ("lo", "lo0") for name in _named_interfaces())
    return route if route and (route.leaves_host or on_loopback) else None


def _named_interfaces() -> list[str]:
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return [name for name in names.split(",") if name and len(names) > 1]  # As torch reads it.


def devices_on(route: Route | None) -> list[Any]:
    """gloo's devices: on the interfaces that the user named, or else on the route's address."""
    gloo = dist.ProcessGroupGloo
    if names := _named_interfaces():
        return [gloo.create_device(interface=name) for name in names]
    return [gloo.create_device(hostname=route.local) if route else gloo.create_default_device()]


def gloo_group(
    store: dist.Store, rank: int, size: int, devices: list[Any], timeout: timedelta
) -> Any:
    """Blocks until every rank is connected. `new_group` would rename the user's later groups."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def connect_seconds(size: int) -> float:
    """How long ranks that are all present may take to connect. Each connects to every other."""
    return 10 + size / 4
