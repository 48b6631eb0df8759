import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from ray_syncval import SyncValError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("extra", "absent"),
    [
        ("tensorflow", "tensorflow"),
        ("tensorflow", "tf_keras"),
        ("transformers", "transformers"),
        ("transformers", "accelerate"),
    ],
)
def test_a_missing_library_names_the_extra(monkeypatch, extra, absent):
    monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delitem(sys.modules, f"ray_syncval.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"needs {absent}\..*'ray-syncval\[{extra}\]'") as caught:
        importlib.import_module(f"ray_syncval.{extra}")
    assert isinstance(caught.value, SyncValError)


def test_lightning_needs_one_of_its_two_packages(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    monkeypatch.delitem(sys.modules, "ray_syncval.lightning", raising=False)
    with pytest.raises(ImportError, match=r"needs lightning\..*'ray-syncval\[lightning\]'"):
        importlib.import_module("ray_syncval.lightning")


def test_a_transformers_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.40.2")
    monkeypatch.delitem(sys.modules, "ray_syncval.transformers", raising=False)
    with pytest.raises(SyncValError, match=r"this is 4\.40\.2.*pip install 'transformers>="):
        importlib.import_module("ray_syncval.transformers")


def test_the_lightning_example_names_the_extra():
    example = str(Path(__file__).parents[2] / "examples" / "tune_lightning.py")
    code = f"import runpy, sys; sys.modules['lightning'] = None; runpy.run_path({example!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "'ray-syncval[lightning]'" in done.stderr


def test_the_core_imports_no_framework():
    code = (
        "import sys; from ray_syncval import *; "
        "print({'tensorflow', 'tf_keras', 'lightning', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
