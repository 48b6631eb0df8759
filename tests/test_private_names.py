"""Private Ray names stay in `ray_syncval/_ray`."""

import ast
from pathlib import Path

import pytest

import ray_syncval

PACKAGE = Path(ray_syncval.__file__).parent
# The modules from which Ray's documentation has users import.
PUBLIC = {
    "ray",
    "ray.air",
    "ray.data",
    "ray.train",
    "ray.train.huggingface.transformers",
    "ray.train.lightning",
    "ray.train.tensorflow",
    "ray.train.torch",
    "ray.tune",
    "ray.tune.experiment",
}


def private_ray_names(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            uses = [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            uses = [(node.module or "", alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("ray."):
            uses = [("ray", node.attr)]
        else:
            continue
        found += [
            f"{module}.{name}"
            for module, name in uses
            if module.partition(".")[0] == "ray"
            and (module not in PUBLIC or name.startswith("_") or name == "v2")
        ]
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.state",
        "from ray.train.v2.api import x",
        "from ray import _raylet",
        "ray.train._x",
    ],
)
def test_the_search_finds_a_private_name(source):
    assert private_ray_names(source)


def test_no_module_outside_ray_uses_one():
    modules = [path for path in PACKAGE.rglob("*.py") if "_ray" not in path.parts]
    assert modules
    assert {str(p): names for p in modules if (names := private_ray_names(p.read_text()))} == {}
