"""Other people's packages: whether they are there, and changes to them that last for one block."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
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


@contextmanager
def replaced(holder: Any, **attributes: Any) -> Iterator[None]:
    """Set plain attributes of a module, class or object, and put back what was there."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            own = dict(vars(holder))
            setattr(holder, name, value)
            if name in own:
                undo.callback(setattr, holder, name, own[name])
            else:
                undo.callback(delattr, holder, name)
        yield


@contextmanager
def while_imported(
    module: str, block: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Enter `block()` as soon as somebody else has imported `module`, and leave it at the end."""
    with ExitStack() as undo:
        if module in sys.modules:
            undo.enter_context(block())
        else:
            finder = _ImportWatcher(module, lambda: undo.enter_context(block()))
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
        yield


class _ImportWatcher(MetaPathFinder, Loader):
    """Leaves a module to its own loader, and calls back when that has run."""

    def __init__(self, module: str, then: Callable[[], object]) -> None:
        self._module = module
        self._then = then
        self._loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        # Only those behind us, so that two watchers of one module do not ask each other in turn.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                self._loader, spec.loader = spec.loader, self
                return spec
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()
