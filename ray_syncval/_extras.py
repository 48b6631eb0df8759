"""The error for a framework that is not installed."""

from importlib.util import find_spec

from ray_syncval._errors import SyncValError


class MissingExtra(SyncValError, ImportError):
    """An ImportError too, so that code that treats the framework as optional catches it."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtra(
            f"ray_syncval.{extra} needs {' and '.join(missing)}. "
            f"Install the extra: pip install 'ray-syncval[{extra}]'."
        )
