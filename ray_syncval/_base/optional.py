"""Packages that a user may not have, or that are slow to import."""

import sys
from importlib.util import find_spec
from typing import Any

from ray_syncval._base.errors import SetupError


class MissingExtra(SetupError, ImportError):
    """An ImportError too, so that code that treats the framework as optional catches it."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"ray_syncval.{extra} needs {' and '.join(missing)}. "
            f"Install the extra: pip install 'ray-syncval[{extra}]'."
        )


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Whether `value` is of one of a module's classes. It imports nothing.

    Whoever holds such a value has imported its module.
    """
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n, ()) for n in names))
