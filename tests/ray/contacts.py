"""Finds, in our source, each contact with Ray beyond its public API."""

import ast
import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import ray

from ray_syncval._ray.contract import find, has

# The modules from which Ray's documentation has users import.
PUBLIC = {
    "ray",
    "ray.actor",
    "ray.air",
    "ray.data",
    "ray.exceptions",
    "ray.train",
    "ray.train.backend",
    "ray.train.huggingface.transformers",
    "ray.train.lightning",
    "ray.train.tensorflow",
    "ray.train.torch",
    "ray.tune",
    "ray.tune.experiment",
    "ray.tune.logger",
    "ray.tune.schedulers",
    "ray.tune.search.sample",
    "ray.util",
    "ray.util.debug",
    "ray.util.placement_group",
    "ray.util.queue",
    "ray.util.scheduling_strategies",
}
# Documented fields, which we set on our own copies of Ray's configs.
PUBLIC_FIELDS = {"num_to_keep", "num_workers"}
# Of the standard library and the frameworks, whose names Ray's source also has.
STANDARD = {
    "__code__",
    "__float__",
    "__init__",
    "__iter__",
    "__next__",
    "_current_frames",
    "_getframe",
    "backward",
    "batch_sampler",
    "gather",
    "get_last_checkpoint",
    "item",
    "msg",
    "reducer_override",
    "remainder",
    "self",
}
# Internal classes have these too, but we use them on public ones, of Ray's or of others.
ALSO_PUBLIC = {
    "batch_sampler",
    "checkpoint_config",
    "current",
    "experiment_path",
    "get",
    "get_context",
    "get_experiment_name",
    "get_local_rank",
    "get_local_world_size",
    "get_node_rank",
    "get_storage",
    "get_world_rank",
    "get_world_size",
    "is_finished",
    "iter_batches",
    "last_result",
    "log_trial_result",
    "max",
    "num_workers",
    "on_checkpoint",
    "on_trial_result",
    "placement_group",
    "resolve",
    "sort",
    "storage_context",
    "storage_path",
    "train",
}
_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in _NAMED_TUPLES


def runtime_nodes(node):
    """Every node but those that only a type checker reads, and that it therefore checks."""
    yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from runtime_nodes(child)


def defined_names(source):
    """The methods, fields and attributes that this source gives to its own classes."""
    names = set()
    for owner in ast.walk(ast.parse(source)):
        for node in ast.walk(owner) if isinstance(owner, ast.ClassDef) else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                if isinstance(node, ast.Name) and any(node in ast.walk(s) for s in _fields(owner)):
                    names.add(node.id)
                elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                    names.add(node.attr)
    return names


def _fields(owner):
    return [each for each in owner.body if isinstance(each, ast.Assign | ast.AnnAssign)]


@cache
def rays_words(*folders):
    root = Path(ray.__file__).parent
    paths = [path for folder in folders for path in root.glob(folder)]
    return {word for path in paths for word in re.findall(r"\w+", path.read_text())}


def contacts(source, ours=frozenset()):
    """The names of Ray's that `source` imports, reads, sets or looks for in a frame.

    `ours` are the names that the package defines. On `self` they are left to `inherited`.
    """
    nodes = list(runtime_nodes(ast.parse(source)))
    found, modules, frames = set(), set(), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            found |= {a.name for a in node.names if _is_internal(a.name)}
        elif isinstance(node, ast.ImportFrom) and _is_rays(node.module):
            for alias in node.names:
                if _is_internal(node.module) and inspect.ismodule(
                    find(f"{node.module}.{alias.name}")
                ):
                    modules.add(alias.asname or alias.name)
                elif _is_internal(node.module) or is_private(alias.name):
                    found.add(alias.name)
        elif isinstance(node, ast.Assign) and ast.unparse(node.value).endswith(".f_locals"):
            frames.add(ast.unparse(node.targets[0]))
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_set = isinstance(node.ctx, ast.Store) and node.attr not in PUBLIC_FIELDS
            if ast.unparse(node.value) in modules or (
                (is_private(node.attr) or (is_set and node.attr != "__class__"))
                and not (node.attr in ours and _may_be_ours(node))
            ):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and is_private(str(node.value)):
            found |= {node.value} - ours
        elif isinstance(node, ast.Call):
            is_patch = ast.unparse(node.func) == "replaced"
            found |= {k.arg for k in node.keywords if k.arg and (is_patch or is_private(k.arg))}
            if ast.unparse(node.func).endswith(".f_locals.get"):
                found.add(node.args[0].value)
        elif isinstance(node, ast.Subscript):
            holder = ast.unparse(node.value)
            found |= (
                {node.slice.value} if holder.endswith(".f_locals") or holder in frames else set()
            )
    return found - STANDARD


def _may_be_ours(node):
    """A name that both we and Ray use counts as Ray's, unless it is on `self`."""
    rays = rays_words("train/**/*.py", "tune/**/*.py", "data/iterator.py")
    return ast.unparse(node.value) in ("self", "cls", "super()") or not (
        is_private(node.attr) and node.attr in rays
    )


def _is_rays(module):
    return module.partition(".")[0] == "ray"


def _is_internal(module):
    return _is_rays(module) and module not in PUBLIC


def inherited(module):
    """Each name that one of this module's classes defines or sets over an internal Ray class's."""
    found = set()
    for kind in vars(import_module(module)).values():
        if inspect.isclass(kind) and kind.__module__ == module:
            names = defined_names(inspect.getsource(kind))
            for base in filter(_is_internal_class, kind.__mro__):
                found |= {n for n in names if not n.startswith("__") and has(base, n)}
    return found - STANDARD


def members(source, classes):
    """The attributes that `source` reads, and that one of Ray's internal `classes` has."""
    internal = [kind for kind in classes if inspect.isclass(kind) and _is_internal_class(kind)]
    nodes = runtime_nodes(ast.parse(source))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - ALSO_PUBLIC
    return {n for n in names if not n.startswith("_") and any(has(kind, n) for kind in internal)}


def _is_internal_class(kind):
    homes = "ray.data", "ray.train", "ray.train.backend", "ray.tune", "ray.tune.schedulers"
    exported = (find(f"{home}:{kind.__name__}") for home in homes)
    return _is_rays(kind.__module__) and kind not in exported
