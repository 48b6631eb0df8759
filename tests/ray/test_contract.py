"""What `ray_syncval/_ray` takes from Ray beyond its public API. Run these first on a new Ray."""

import ast
import importlib
import inspect
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from ray import tune

import ray_syncval._ray
from ray_syncval._ray import contract
from ray_syncval._ray.driver.attach import attach

pytestmark = pytest.mark.contract
SOURCES = sorted(Path(ray_syncval._ray.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_every_name_that_we_import_from_ray_exists(source):
    for node in ast.parse(source.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ray":
            module = importlib.import_module(node.module)
            for name in node.names:
                assert hasattr(module, name.name) or importlib.import_module(
                    f"{node.module}.{name.name}"
                )


def test_every_attribute_that_we_override_exists():
    assert contract.missing_names() == []


def test_our_report_takes_the_arguments_of_rays():
    from ray_syncval._ray.worker.session import Session

    ours, rays = (inspect.signature(each.report).parameters for each in Session.__mro__[:2])
    assert list(ours) == list(rays)


def test_the_range_in_the_error_is_the_one_in_the_metadata():
    (ray,) = (each for each in map(Requirement, requires("ray-syncval")) if each.name == "ray")
    assert ray.specifier == SpecifierSet(contract.SUPPORTED)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    "damage",
    [
        "from ray.train.v2._internal.execution import controller as m; "
        "del m.TrainController._poll_workers",
        "import ray.train.torch, ray.train.v2._internal.util as m; del m.ObjectRefWrapper",
    ],
    ids=["attribute", "import"],
)
def test_a_ray_that_lacks_a_name_gives_one_clear_error(damage):
    last = run_python(f"{damage}; from ray_syncval import SyncValTrainer").stderr.splitlines()[-1]
    assert "SetupError" in last and damage.rpartition(".")[2] in last
    assert contract.SUPPORTED in last


UNCHANGED = """
import inspect, os, sys
import ray.air.session, ray.data, ray.train.torch, ray.tune
from ray_syncval._ray import contract
contract.missing_names()  # Imports Ray's modules.

def look():
    found = {("environ", key): value for key, value in os.environ.items()}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.split(".")[0] == "ray" else ():
            found[name, key] = id(value)
            if inspect.isclass(value) and value.__module__.split(".")[0] == "ray":
                found.update({(name, key, k): id(v) for k, v in vars(value).items()})
    return found

before = look()
from ray_syncval import *
after = look()
watched = [key for key in after if key in before or key[0] == "environ"]
print([key for key in watched if before.get(key) != after[key]])
"""


def test_importing_the_package_changes_nothing_in_ray():
    done = run_python(UNCHANGED)
    assert done.stdout.strip() == "[]", done.stdout + done.stderr


class Probe(tune.Callback):
    def on_experiment_end(self, trials, **info):
        found = attach()
        self.facts = found.trials == trials, found.tuned_metrics(), found.run


@pytest.mark.usefixtures("cluster")
def test_tunes_controller_is_on_the_stack_of_a_callback(tmp_path):
    probe = Probe()
    analysis = tune.run(
        lambda config: {"x": 1},
        metric="x",
        mode="max",
        callbacks=[probe],
        storage_path=str(tmp_path),
        verbose=0,
    )
    assert probe.facts == (True, ["x"], analysis.trials[0].storage._timestamp)
    assert attach() is None
