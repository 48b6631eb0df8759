"""Trials with `datasets` leave Ray Data one CPU, of however many the cluster has now."""

import pytest
import ray
from ray.air import ResourceRequest
from ray.air.execution import PlacementGroupResourceManager

from ray_syncval._base.warn import Warnings
from ray_syncval._ray.driver.admission import SpareCpu
from tests.support.scripted import eventually

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def spare():
    eventually(lambda: not any("_group_" in name for name in ray.cluster_resources()))
    spare = SpareCpu(PlacementGroupResourceManager(), Warnings())
    yield spare
    spare.clear()
    groups = ray.util.placement_group_table
    eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))


def acquire(spare, request):
    return eventually(lambda: spare.pass_on() or spare.acquire_resources(request))


def pending():
    groups = ray.util.placement_group_table().values()
    return [list(group["bundles"].values()) for group in groups if group["state"] == "PENDING"]


def test_a_trial_waits_as_demand_until_another_ends(spare):
    request = ResourceRequest([{"CPU": 1}, {"CPU": 1}])
    for _ in range(2):
        spare.request_resources(request)
    first = acquire(spare, request)
    assert eventually(lambda: spare.pass_on() or pending()) == [[{"CPU": 1}] * 3]
    assert not spare.has_resources_ready(request)
    spare.free_resources(first)
    acquire(spare, request)
    assert pending() == []


def test_a_group_of_somebody_elses_counts_too(spare, warnings_given):
    other = ray.util.placement_group([{"CPU": 2}])
    eventually(lambda: f"CPU_group_{other.id.hex()}" in ray.cluster_resources())
    spare.request_resources(request := ResourceRequest([{"CPU": 2}]))
    spare.pass_on()
    assert spare.get_resource_futures() == []
    assert len(warnings_given("Other placement groups hold 2 CPUs")) == 1
    ray.util.remove_placement_group(other)
    acquire(spare, request)


@pytest.mark.parametrize(
    ("cpus", "each", "at_once"), [(256, 2, 127), (257, 2, 128), (3, 0.4, 5), (4, 4, 1)]
)
def test_as_many_run_as_leave_one_cpu(spare, monkeypatch, cpus, each, at_once):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": cpus})
    request = ResourceRequest([{"CPU": each, "absent": 1}])
    for _ in range(at_once + 2):
        spare.request_resources(request)
    spare.pass_on()
    assert len(spare.get_resource_futures()) == at_once
    for _ in range(at_once + 2):
        spare.cancel_resource_request(request)
    assert spare.get_resource_futures() == []
