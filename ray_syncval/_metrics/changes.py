"""Tells what a call has changed in an object or a function. It only ever reads them."""

import dis
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ray_syncval._tensors.batches import children
from ray_syncval._tensors.checksums import checksums, is_dense, is_large, version

_MOST_OBJECTS = 200  # That a search enters, and that are read in one container.
_DEEPEST = 6
_CLOSED = (int, float, str, bytes, type(None), type, ModuleType, logging.Logger, Tensor, np.ndarray)
# Their objects are shared with other threads, and hold no score.
_SHARED = ("threading", "queue", "concurrent", "multiprocessing", "logging", "tqdm", "ray")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}


class _Items(NamedTuple):
    length: int
    last: list[Any]  # The marks of its last items.


def mark(value: Any, of_tensor: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """Something small that changes when `value` does. Objects are not opened."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Tensor):
        return of_tensor(value)
    if isinstance(value, np.ndarray):
        return value.shape, checksums([value.flat[:: value.size // 2**16 + 1].tobytes()])
    if isinstance(value, set):
        return len(value), sorted(map(str, list(value)))[:_MOST_OBJECTS]
    if isinstance(value, list | tuple | deque | dict) and depth < _DEEPEST:
        items = list(value.values() if isinstance(value, dict) else value)[-_MOST_OBJECTS:]
        return _Items(len(value), [mark(item, of_tensor, depth + 1) for item in items])
    return repr(value) if isinstance(value, float | np.generic) else type(value).__name__


def changed(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    """The marks in `after` that are new or different."""
    return {key: now for key, now in after.items() if now != before.get(key)}


def attribute_marks(holder: Any, skipped: Collection[str]) -> dict[str, Any]:
    """Marks of an object's own attributes, which other processes can compare with theirs."""
    return {
        name: mark(value, lambda tensor: checksums([tensor]))
        for name, value in vars(holder).items()
        if name not in skipped
    }


def is_count_of_calls(before: Any, after: Any) -> bool:
    """Whether a mark has moved as under `calls += 1` or `calls.append(1)`."""
    if isinstance(before, _Items) and isinstance(after, _Items):
        return after.length == before.length + 1 and all(item in (1, None) for item in after.last)
    return type(after) is int and type(before or 0) is int and after == (before or 0) + 1


def only_appends_to(holder: Any, name: Any, now: Any) -> bool:
    """Whether `holder` is a function that adds to the list in that variable, and never reads it."""
    if not (isinstance(holder, FunctionType) and isinstance(now, _Items)):
        return False
    return _uses(holder.__code__, name) in ({"append"}, {"extend"}, {"append", "extend"})


def _uses(code: CodeType, name: Any) -> set[str | None]:
    """The attribute that the code takes wherever it names a variable, or None if it takes none."""
    uses = {
        after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        for one, after in pairwise(dis.get_instructions(code))
        if one.opcode not in dis.hasconst and isinstance(name, str) and one.argval == name
    }
    return uses.union(*(_uses(each, name) for each in code.co_consts if type(each) is CodeType))


class Reach:
    """The variables that a function can reach: its attributes, closure and globals, and theirs."""

    def __init__(self, root: Any) -> None:
        self.marks: dict[tuple[int, Any], Any] = {}  # By the holder's id and the variable's name.
        self.holders: dict[int, Any] = {}
        self.owners: dict[int, Any] = {}  # The object through which each holder was reached.
        waiting = deque([(root, None)])
        while waiting and len(self.holders) < _MOST_OBJECTS:
            holder, owner = waiting.popleft()
            if isinstance(holder, _CLOSED) or id(holder) in self.holders:
                continue
            owner = owner if children(holder) is not None and owner is not None else holder
            self.holders[id(holder)], self.owners[id(holder)] = holder, owner
            with suppress(Exception):  # What cannot be read is taken to hold nothing.
                for name, value in _variables(holder):
                    if not _is_small_dict(value):  # Its entries are variables of their own.
                        self.marks[id(holder), name] = mark(value, _unsynced)
                    waiting.append((value, owner))
                if isinstance(holder, list | tuple):
                    waiting.extend((item, owner) for item in holder[:_MOST_OBJECTS])


def _is_small_dict(value: Any) -> bool:
    return isinstance(value, dict) and len(value) <= _MOST_OBJECTS


def _unsynced(tensor: Tensor) -> Any:
    """A tensor's mark, without waiting for a device. FSDP leaves views of storage that it freed."""
    if isinstance(tensor, nn.Parameter):
        return None
    if is_dense(tensor) and tensor.is_cpu and not is_large(tensor):
        return tensor.untyped_storage().nbytes() and checksums([tensor])
    return id(tensor), version(tensor)


def _variables(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, FunctionType):
        yield from enumerate(value.__defaults__ or ())
        yield from list(vars(value).items())
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
        if _is_users(value.__module__):
            names = value.__globals__
            yield from ((name, names[name]) for name in value.__code__.co_names if name in names)
    elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
        yield from enumerate([value.__self__, getattr(value, "__func__", None)])
    elif isinstance(value, partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif _is_small_dict(value):
        yield from list(value.items())
    elif type(value).__module__.partition(".")[0] not in _SHARED:
        own = list(getattr(value, "__dict__", {}).items())
        yield from ((name, item) for name, item in own if name not in _MODULE_INTERNALS)
        for kind in type(value).__mro__:
            if _is_users(kind.__module__):
                slots = vars(kind).get("__slots__", ())
                yield from ((name, getattr(value, name, None)) for name in slots)
                for name, member in vars(kind).items():
                    is_data = isinstance(member, list | dict | set) and not name.startswith("__")
                    if is_data or name in ("__call__", "forward"):
                        yield (kind.__name__, name), member


def _is_users(module: str | None) -> bool:
    """Whether code is not an installed library's, whose globals hold caches and no scores."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "builtins" and not path.startswith(_INSTALLED)
