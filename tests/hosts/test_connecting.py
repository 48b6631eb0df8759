"""One rank on each host, without Ray."""

import itertools
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from ray_syncval import SyncValError, reduce_metrics
from ray_syncval._distributed import roster
from tests.helpers import logged
from tests.hosts.network import PATIENCE_S, eventually

PORTS = itertools.count(29500)
MEAN = {"rank": 1.0}


def as_rank(rank, store_host, port, done, job, *args):
    store = dist.TCPStore(store_host, port, 3, rank == 0, timedelta(seconds=PATIENCE_S))
    # Training's group finds its interface by itself, as NCCL does.
    chosen = os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    del os.environ["GLOO_SOCKET_IFNAME"]
    if chosen:
        os.environ["GLOO_SOCKET_IFNAME"] = chosen
    dist.barrier()
    try:
        return job(rank, *args)
    except SyncValError as error:
        return error
    finally:  # So that no rank's outcome depends on how soon another exits.
        (done / str(rank)).touch()
        eventually(lambda: len(list(done.iterdir())) == 3, "the other ranks")


def launch(network, store_host, job, *args, **variables):
    """Start the ranks. Returns a function that waits for each one's result or error."""
    port = next(PORTS)
    (done := network.shared / str(port)).mkdir()
    results = [
        host.submit(as_rank, rank, store_host, port, done, job, *args, **variables)
        for rank, host in enumerate(network.hosts)
    ]
    return lambda: [result() for result in results]


def mean_rank(rank, timeout=1800):
    return reduce_metrics({"rank": float(rank)}, timeout=timeout)


def mean_rank_when_told(rank, directory, timeout, connect_first):
    if connect_first:
        mean_rank(rank)
    Path(directory, f"ready{rank}").touch()
    eventually(Path(directory, "go").exists, "the test")
    return mean_rank(rank, timeout)


def warnings_when_told(rank, directory):
    roster.WARN_EVERY_S = 5
    with logged() as messages:
        return mean_rank_when_told(rank, directory, 1800, True), messages


def late_over_a_file_store(rank, path):
    dist.init_process_group("gloo", init_method=path.as_uri(), rank=rank, world_size=3)
    mean_rank(rank)
    time.sleep(5 * (rank == 2))
    with logged() as messages:
        mean = mean_rank(rank, timeout=12)
    dist.barrier()
    return mean, messages


def all_ready(directory):
    eventually(lambda: len(list(directory.glob("ready*"))) == 3, "the ranks")


@pytest.fixture(autouse=True, scope="module")
def _forks(network):
    for host in network.hosts:
        host.use_forks(__name__)


@pytest.fixture(autouse=True)
def _names_as_on_debian(network):
    network.name_hosts(lambda host: "127.0.1.1")


@pytest.mark.parametrize("known_by", ["address", "name"])
def test_host_names_that_point_to_loopback(network, known_by):
    # By name, the store's own host reaches it on loopback, and the others do not.
    assert launch(network, getattr(network.hosts[0], known_by), mean_rank)() == [MEAN] * 3


def test_host_names_that_point_to_a_network_that_does_not_join_the_hosts(network):
    def management(host):
        return host.address.replace("10.77.0.", "10.78.0.")

    for host in network.hosts:
        host.ip(f"address add {management(host)}/32 dev lo")
    network.name_hosts(management)
    assert launch(network, network.hosts[0].address, mean_rank)() == [MEAN] * 3


def test_a_slow_rank_is_not_called_dead_where_no_store_shows_its_address(network):
    path = network.shared / "store"
    results = [
        host.submit(late_over_a_file_store, rank, path, GLOO_SOCKET_IFNAME="eth0")
        for rank, host in enumerate(network.hosts)
    ]
    assert [result() for result in results] == [(MEAN, [])] * 3


def test_ipv6(network):
    if not Path("/proc/net/if_inet6").exists():
        pytest.skip("needs a kernel with IPv6")
    for host in network.hosts:
        host.ip(f"address add {host.address6}/64 dev eth0 nodad")
    assert launch(network, network.hosts[0].address6, mean_rank)() == [MEAN] * 3


def test_the_user_s_interface_is_used_even_if_it_does_not_join_the_hosts(network):
    errors = launch(network, network.hosts[0].address, mean_rank, GLOO_SOCKET_IFNAME="lo")()
    assert all("could not connect to the other ranks over gloo" in str(each) for each in errors)


def test_two_hosts_that_cannot_reach_each_other_fail_all_long_before_the_timeout(network, tmp_path):
    results = launch(network, network.hosts[0].address, mean_rank_when_told, tmp_path, 1800, False)
    all_ready(tmp_path)
    with network.kept_apart(*network.hosts[1:]):
        (tmp_path / "go").touch()
        errors = results()
    assert len({str(error) for error in errors}) == 1
    assert "could not connect" in str(errors[0]) and errors[0].ranks in [(1,), (2,)]


@pytest.mark.parametrize("victim", [2, 0])
def test_a_host_that_is_cut_off_is_named_and_does_not_hang_itself(network, tmp_path, victim):
    results = launch(network, network.hosts[0].address, mean_rank_when_told, tmp_path, 5, True)
    all_ready(tmp_path)
    host = network.hosts[victim]
    with network.cut_off(host):
        (tmp_path / "go").touch()
        errors = results()
    for error in errors:
        assert "cut off" in str(error)
        assert host.name in str(error) or host.address in str(error) or error is errors[victim]
    assert victim == 0 or [error.ranks for error in errors[:2]] == [(2,), (2,)]


@pytest.mark.parametrize("victim", [2, 0])
def test_a_link_that_comes_back_within_the_timeout_costs_only_a_warning(network, tmp_path, victim):
    results = launch(network, network.hosts[0].address, warnings_when_told, tmp_path)
    all_ready(tmp_path)
    host = network.hosts[victim]
    with network.cut_off(host):
        (tmp_path / "go").touch()
        time.sleep(16)  # Longer than a rank waits for the store.
    means, logs = zip(*results(), strict=True)
    assert list(means) == [MEAN] * 3
    others = [line for rank, lines in enumerate(logs) if rank != victim for line in lines]
    assert any("cut off" in line and (host.address in line or host.name in line) for line in others)
