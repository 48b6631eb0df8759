"""What the cluster tests assume of a worker holds for a forked one."""

import os
import random
import sys

import numpy as np
import psutil
import pytest
import ray
import torch

from tests.support.fork_server import forks_workers
from tests.support.scripted import eventually, is_running

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.skipif(not forks_workers(), reason="Workers are not forked."),
]


@ray.remote
class Probe:
    def facts(self):
        return {
            "pid": os.getpid(),
            "forked": sys.orig_argv[1] == "-c",
            "greeting": os.environ.get("GREETING"),
            "draws": {random.random(), np.random.rand(), torch.rand(1, dtype=float).item()},
        }


def start(**env_vars):
    actor = Probe.options(runtime_env={"env_vars": env_vars}).remote()
    return actor, ray.get(actor.facts.remote())


def test_forks_have_their_own_environment_random_numbers_and_title():
    (_actor, first), (_other, second) = start(), start(GREETING="hello")
    assert first["forked"] and second["forked"]
    assert (first["greeting"], second["greeting"]) == (None, "hello")
    assert not first["draws"] & second["draws"]
    process = psutil.Process(first["pid"])
    assert process.cmdline()[0].startswith("ray::Probe")
    assert psutil.Process() in process.parents()


def test_a_setting_that_ray_reads_on_import_gets_a_fresh_process():
    _, facts = start(RAY_DEDUP_LOGS_AGG_WINDOW_S="7")
    assert not facts["forked"]


def greeting_of(process):
    try:
        return process.as_dict(["environ"], {})["environ"].get("GREETING")
    except psutil.NoSuchProcess:  # Such as an earlier test's actor.
        return None


@pytest.mark.parametrize("victim", [0, 1], ids=["fork", "stand-in"])
def test_a_fork_and_its_stand_in_end_together(victim):
    _actor, facts = start(GREETING=f"victim {victim}")
    (stand_in,) = (
        process
        for process in psutil.Process().children(recursive=True)
        if greeting_of(process) == f"victim {victim}"
    )
    pair = [psutil.Process(facts["pid"]), stand_in]
    assert pair[0] != pair[1]
    pair[victim].kill()
    eventually(lambda: not is_running(pair[1 - victim].pid), 10)
