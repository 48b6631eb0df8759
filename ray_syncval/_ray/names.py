"""Looks up names in Ray's modules, classes and functions, without making or calling anything."""

import dis
import inspect
import sys
from importlib import import_module
from operator import attrgetter
from types import CodeType
from typing import NamedTuple


class Frame(NamedTuple):
    """A function of Ray's that we recognise on the stack, and the variables that we read there."""

    home: str  # As "module:Class.method".
    variables: tuple[str, ...]

    def code(self) -> CodeType | None:
        """None if its module has not been imported, as it cannot be running then."""
        if module_of(self.home) not in sys.modules:
            return None
        return _code(find(self.home))


def module_of(home: str) -> str:
    return home.partition(":")[0]


def find(home: str) -> object:
    """The object at "module" or "module:Class.method", or None if there is none."""
    module, _, path = home.partition(":")
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    try:
        return attrgetter(path)(found) if path else found
    except AttributeError:
        return None


def has(owner: object, name: str) -> bool:
    """Whether `name` is an attribute of `owner` or its instances, or occurs in that function."""
    if code := _code(owner):
        return name in (*code.co_varnames, *code.co_cellvars, *code.co_consts)
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    methods = (value for base in getattr(owner, "__mro__", ()) for value in vars(base).values())
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for code in map(_code, methods)
        if code and name in code.co_names
        for step in dis.get_instructions(code)
    )


def _code(function: object) -> CodeType | None:
    return inspect.unwrap(function).__code__ if inspect.isfunction(function) else None
