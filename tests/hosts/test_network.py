"""The hosts themselves, on which the other tests rely."""

import contextlib
import os
import socket
import time
from functools import partial
from pathlib import Path

import psutil

from tests.hosts.network import NAMES, Network


def round_trip(address):
    """The shortest time that it takes to be refused."""
    times = []
    for _ in range(5):
        start = time.monotonic()
        with contextlib.suppress(ConnectionRefusedError):
            socket.create_connection((address, 9), 20)
        times.append(time.monotonic() - start)
    return min(times)


def test_each_has_its_own_name_and_disk_and_no_way_out(network):
    for host, name in zip(network.hosts, NAMES, strict=True):
        assert host.run("hostname").strip() == name
        assert host.run("ls", host.disk) == ""
        host.run("touch", host.disk / "file")
        assert host.run("ip", "route").split()[::9] == ["10.77.0.0/24"]
        assert "GLOO_SOCKET_IFNAME" not in host.run("env")


def test_a_delayed_link_is_slow_both_ways(network):
    first, second, _ = network.hosts
    with network.delayed(second, 20):
        assert first.submit(round_trip, second.address)() >= 0.039


def test_nothing_is_left_behind(request):
    mounts, links = Path("/proc/self/mounts").read_text(), socket.if_nameindex()
    with contextlib.closing(Network()) as network:
        paths = [f"/proc/{host.pid}/ns/net" for host in (network.switch, *network.hosts)]
        namespaces = set(map(os.readlink, paths))
        for path in paths:  # Held open, or any process's next namespace could get its number.
            request.addfinalizer(partial(os.close, os.open(path, os.O_RDONLY)))
        network.hosts[0].run("setsid", "--fork", "sleep", "600")
        network.switch.start("sleep", "600")
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            assert os.readlink(f"/proc/{pid}/ns/net") not in namespaces
    assert (Path("/proc/self/mounts").read_text(), socket.if_nameindex()) == (mounts, links)
    assert not network.shared.parent.exists()
