"""Packages that a user may not have, or that are slow to import."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from ray_syncval._base.errors import SetupError

# Older versions lack something that we build on.
OLDEST = {"lightning": "2.1", "pytorch_lightning": "2.1", "transformers": "4.46"}


class MissingExtra(SetupError, ImportError):
    """An ImportError too, so that code that treats the framework as optional catches it."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"ray_syncval.{extra} needs {' and '.join(missing)}. "
            f"Install the extra: pip install 'ray-syncval[{extra}]'."
        )


def require_version(package: str) -> None:
    found, oldest = import_module(package).__version__, OLDEST[package]
    if Version(found).release < Version(oldest).release:
        raise MissingExtra(
            f"ray_syncval needs {package} {oldest} or later, and this is {found}. "
            f"Upgrade it: pip install '{package}>={oldest}'."
        )


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Whether `value` is of one of a module's classes. It imports nothing.

    Whoever holds such a value has imported its module.
    """
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n, ()) for n in names))
