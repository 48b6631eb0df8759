"""Imports go one way, and each part takes from outside only what its job needs."""

import ast
import sys
from pathlib import Path

import pytest

import ray_syncval

PACKAGE = Path(ray_syncval.__file__).parent
STORAGE = {"cloudpickle", "numpy", "pyarrow"}
TORCH = {*STORAGE, "torch"}
RAY = {*TORCH, "pandas", "ray"}
# A part imports only itself and the parts above it, and from outside only these packages.
LAYERS = {
    "_base": {"packaging", "pyarrow"},
    "_results": {*STORAGE, "matplotlib", "tensorboardX"},
    "_tensors": {*TORCH, "xxhash"},
    "_distributed": TORCH,
    "_metrics": {*TORCH, "torchmetrics"},
    "_data": TORCH,
    "_validation": {*TORCH, "tqdm"},
    "_checkpoints": {*TORCH, "safetensors"},
    "_ray": RAY,
    "_ray.worker": {*RAY, "transformers"},
    "_ray.trial": RAY,
    "_ray.driver": {*RAY, "mlflow"},
    "_api": RAY,
    "tensorflow": {*RAY, "tensorflow", "tf_keras"},
    "transformers": {*TORCH, "accelerate", "transformers"},
    "lightning": {*TORCH, "lightning", "pytorch_lightning", "torchmetrics"},
    "__main__": set(),
}


def layer_of(module):
    name = module.removeprefix("ray_syncval.") + "."
    return max((layer for layer in LAYERS if name.startswith(f"{layer}.")), key=len, default=None)


def imports_of(module, source):
    """Every module that is imported, also inside a function or for type checkers."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] if node.level else []
            home = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{home}.{alias.name}" for alias in node.names)


def forbidden(module, source):
    order, own = list(LAYERS), layer_of(module)
    if own is None:
        return ["It is in no layer."]

    def is_allowed(name):
        top = name.partition(".")[0]
        if top == "ray_syncval":
            return layer_of(name) in order[: order.index(own) + 1]
        return top in sys.stdlib_module_names - {"unittest"} or top in LAYERS[own]

    return [name for name in imports_of(module, source) if not is_allowed(name)]


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        source = path.read_text()
        if name != "ray_syncval.__init__":
            yield name, source


def test_every_import_follows_the_order():
    found = {name: forbidden(name, source) for name, source in modules()}
    assert len(found) > 50
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("_data.choose", "from ray_syncval._ray.inputs import origin_of"),
        ("_data.deep.down", "def f():\n    import ray_syncval._validation.run"),
        ("_ray.worker.session", "from ray_syncval._ray import driver"),
        ("_ray.worker.session", "from ..trial import controller"),
        ("_ray.contract", "from ray_syncval._ray.worker.gate import ReportGate"),
        ("_metrics.sums", "from ray_syncval import validate"),
        ("_metrics.sums", "from ray_syncval._errors import SyncValError"),
        ("_results.record", "import torch"),
        ("_results.ranking", "from ray.tune import Result"),
        ("_api.best", "from unittest import mock"),
        ("_loose", ""),
    ],
)
def test_the_search_finds_a_wrong_import(module, source):
    assert forbidden(f"ray_syncval.{module}", source)


def test_the_architecture_page_covers_every_folder():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    folders = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/__init__.py")]
    assert folders
    assert [str(folder) for folder in folders if f"`{folder}/`" not in page] == []
