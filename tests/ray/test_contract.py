"""What `ray_syncval/_ray` takes from Ray beyond its public API. Run these first on a new Ray."""

import importlib
import inspect
import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
import ray
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from ray import tune

import ray_syncval._ray
from ray_syncval._ray import contract
from ray_syncval._ray.contract import TABLES, find
from ray_syncval._ray.driver.monitor import attach
from tests.ray.contacts import contacts, defined_names, inherited, members, rays_words

pytestmark = pytest.mark.contract
ROOT = Path(ray_syncval._ray.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))
LISTED = {name for table in TABLES for names in table.values() for name in names}
LISTED |= {*contract.IN_CORE, *contract.OPTIONAL}
# Beside the frameworks' own names, these files can reach only what is in Ray's modules for them.
INTEGRATIONS = "train/lightning/*.py", "train/huggingface/**/*.py"


def used_names():
    ours = {name for path in ROOT.parent.rglob("*.py") for name in defined_names(path.read_text())}
    homes = [home for table in TABLES for home in table if ":" in home]
    homes += [f"{module}:{name}" for module, names in contract.IMPORTED.items() for name in names]
    classes = [find(home) for home in homes if not home.startswith(contract.INTEGRATIONS)]
    used = {}
    for path in SOURCES:
        if path.name != "contract.py":
            found = contacts(path.read_text(), ours)
            if path.stem in ("frameworks", "lightning", "transformers"):
                found &= rays_words(*INTEGRATIONS)
            else:
                found &= rays_words(
                    "train/**/*.py",
                    "tune/**/*.py",
                    "air/**/*.py",
                    "data/**/*.py",
                    "_private/*.py",
                    "util/*.py",
                )
                found |= members(path.read_text(), classes) - ours
            module = ".".join(path.relative_to(ROOT.parents[1]).with_suffix("").parts)
            used[module] = found | (set() if "tensorflow" in module else inherited(module))
    return used


def test_the_contract_lists_every_use():
    assert {module: left for module, used in used_names().items() if (left := used - LISTED)} == {}


def test_the_contract_lists_nothing_else():
    sources = [path.read_text() for path in SOURCES if path.name != "contract.py"]
    text = "".join(sources)
    assert {name for name in LISTED if not re.search(rf"\b{name}\b", text)} == set()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import ray._private.state", "ray._private.state"),
        ("from ray.tune.utils import util_function", "util_function"),
        ("from ray import _raylet", "_raylet"),
        ("from ray.train._internal import session as s\ns.get_session()", "get_session"),
        ("def f(trial):\n    return trial._runner", "_runner"),
        ("getattr(scheduler, '_rungs', None)", "_rungs"),
        ("manager.save = ours", "save"),
        ("with replaced(module, Actor=ours): pass", "Actor"),
        ("frame.f_locals['trial']", "trial"),
        ("names = frame.f_locals\nnames['trial']", "trial"),
    ],
)
def test_the_search_finds_each_kind_of_use(source, name):
    assert contacts(source) == {name}


def test_the_search_finds_overrides_and_patches_on_self():
    assert {"step", "_last_training_result"} <= inherited("ray_syncval._ray.trial.trainable")


def test_the_search_finds_a_member_of_an_internal_class():
    source = "controller.get_live_trials(), controller.of_our_own"
    assert members(source, [find(contract._TUNE)]) == {"get_live_trials"}


@pytest.mark.parametrize("in_integration", [False, True])
def test_ray_has_all_that_is_listed(in_integration):
    assert contract.missing_names(in_integration=in_integration) == []


class Bare:
    pass


@pytest.mark.parametrize(
    ("home", "name", "lost"),
    [
        ("ray.train._internal.checkpoint_manager", "_CheckpointManager", "_checkpoint_results"),
        ("ray.tune.execution.experiment_state", "_ExperimentCheckpointManager", "_sync_every_n"),
        ("ray.tune.schedulers.pbt", "_PBTTrialState", "last_checkpoint"),
        ("ray.train", "DataConfig", "_datasets_to_split"),
        ("ray.tune.tune", "run", "run.mode"),
    ],
)
def test_a_lost_attribute_of_instances_or_variable_of_a_frame_is_noticed(
    monkeypatch, home, name, lost
):
    stand_in = (lambda metric: metric) if name == "run" else Bare
    monkeypatch.setattr(importlib.import_module(home), name, stand_in)
    assert any(lost in each for each in contract.missing_names.__wrapped__())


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
        "import ray.train.torch, ray.train.v2._internal.callbacks as m; del m.DatasetsCallback",
    ],
    ids=["attribute", "import"],
)
def test_a_ray_that_lacks_a_name_gives_one_clear_error(damage):
    last = run_python(f"{damage}; from ray_syncval import SyncValTrainer").stderr.splitlines()[-1]
    assert "SetupError" in last and damage.rpartition(".")[2] in last
    assert contract.SUPPORTED in last and f"Ray {ray.__version__} lacks" in last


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
        self.facts = found.trials == trials, [*found.ranked_by], found.run.rpartition("_")[0]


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
