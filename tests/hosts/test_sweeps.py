"""Sweeps on a Ray node for each host."""

import importlib.util
import json
import re
import secrets

import pytest

from tests.hosts import jobs, s3
from tests.hosts.network import NAMES, eventually

pytestmark = pytest.mark.cluster
RATES = [0.01, 0.2]
# Ray would take a minute to give up on a node. This takes 20 s, still well after a pass does.
HEALTH_CHECKS = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "2"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}


@pytest.fixture(scope="module")
def head(network):
    first = network.hosts[0]
    for host in network.hosts:
        host.use_forks(jobs.__name__, **HEALTH_CHECKS, **TOKEN)
    for host in network.hosts:
        role = ["--head", "--include-dashboard=false"]
        node = host.start(
            *("ray", "start", "--block"),
            *(role if host is first else [f"--address={first.address}:6379"]),
            *(f"--node-ip-address={host.address}", "--num-cpus=2", "--num-gpus=0"),
            f"--object-store-memory={100 * 2**20}",
        )
        # One after another, since Ray gives a node's processes only seconds to start.
        node.await_output("Ray runtime started")
    return first


@pytest.fixture(scope="module")
def server(network):
    s3.start(network.switch)
    return network.switch.address


def start(head, job, storage, *args):
    return head.submit(jobs.drive, head.address, job, str(storage), *args)


def sweep(head, storage, rates=RATES):
    return start(head, jobs.sweep, storage, rates)()


def check_winner(best, hosts=NAMES):
    assert best["errors"] == []
    assert (best["lr"], best["metrics"]["epoch"]) == (0.2, jobs.EPOCHS - 1)
    assert best["metrics"]["val_loss"] == pytest.approx(best["reference"], rel=1e-9)
    assert best["metrics"]["hosts"] == " ".join(hosts)
    assert best["files"] == ["shard0", "shard1", "shard2", "weight.npy"]


def test_trials_that_span_the_hosts_reproduce_their_winner(head):
    check_winner(sweep(head, head.shared / "plain"))


def test_with_20_ms_of_delay_on_a_link(network, head):
    with network.delayed(network.hosts[1], 20):
        check_winner(sweep(head, head.shared / "delayed"))


@pytest.mark.parametrize("key", s3.KEYS)
def test_on_s3_with_a_key_that_can_delete_or_not(head, server, key):
    assert head.submit(s3.can_delete, server, key)() == (key == "owner")
    check_winner(sweep(head, s3.uri(server, key, key)))


def test_a_lone_fit_on_s3_with_a_key_that_cannot_delete(head, server):
    check_winner(start(head, jobs.lone_fit, s3.uri(server, "keeper", "lone"))())


def test_storage_on_a_host_s_own_disk_is_refused(head):
    (error,) = sweep(head, head.disk / "runs", [0.2])["errors"]
    assert "does not share the storage path" in error


def test_the_tensorflow_trainer_where_host_names_point_to_loopback(network, head):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs tensorflow")
    network.name_hosts(lambda host: "127.0.1.1")
    try:
        metrics = start(head, jobs.tensorflow_fit, head.shared / "tf")()
    finally:
        network.name_hosts()
    assert metrics["rank"] == 0 + 1 + 2


# The last, as the cluster loses a node.
def test_a_host_that_is_cut_off_in_a_pass_is_named_and_its_trial_resumes(network, head, tmp_path):
    result = start(head, jobs.sweep, head.shared / "cut", [0.2], str(tmp_path))
    eventually(lambda: len(list(tmp_path.iterdir())) == 3, "every rank to be in the pass")
    (note,) = tmp_path.glob("victim *")
    _, rank, name = note.name.split()
    with network.cut_off(network.hosts[NAMES.index(name)]):
        (tmp_path / "cut").touch()
        best = result()
    kind, message = json.loads((tmp_path / "error").read_text())
    assert kind == "RankTimeoutError"
    assert f"timed out after {jobs.PASS_TIMEOUT_S} s waiting for rank {rank}." in message
    assert "cut off" in message and name in message
    log = "".join(each.read_text() for each in tmp_path.glob("log *"))
    assert re.search(rf"has waited \d+ s for rank {rank}\. .*cut off.*{name}", log)
    check_winner(best, [other for other in NAMES if other != name])
    assert best["metrics"]["first"] == 1
