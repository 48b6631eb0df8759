"""What a function can reach and change, noted so that a change can be seen and undone."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_syncval._tensors.values import raw_bytes

# The search goes by breadth, and ends after this many objects. It does not enter longer containers.
_MOST_OBJECTS = 200
# Larger tensors and arrays are not copied, so changes inside them are not seen.
_MOST_BYTES = 2**20
_CLOSED = (int, float, str, bytes, type(None), type, ModuleType, logging.Logger, nn.Parameter)
# Their objects are shared with other threads, so nothing in them may be put back.
_SHARED = ("threading", "queue", "concurrent", "multiprocessing", "logging", "tqdm", "ray")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}


class HeldState:
    """The contents of what `root` holds: its attributes, closure and globals, and theirs."""

    def __init__(self, root: Any, enough: int = _MOST_OBJECTS) -> None:
        """With `enough`, the search ends once it has noted that many holders."""
        # The instances of classes that were reached.
        self.objects: list[Any] = []
        self._saved: list[tuple[Any, Any]] = []
        # How to read and to set each global or slot, and its value.
        self._variables: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        seen: dict[int, Any] = {}
        waiting = deque([root])
        while waiting and len(seen) < _MOST_OBJECTS and len(self._saved) < enough:
            value = waiting.popleft()
            if not isinstance(value, _CLOSED) and id(value) not in seen:
                seen[id(value)] = value
                with suppress(Exception):  # What cannot be read is taken to hold nothing.
                    waiting.extend(self._enter(value))

    def __bool__(self) -> bool:
        """Whether anything that was reached could change."""
        return bool(self._saved or self._variables)

    def _enter(self, value: Any) -> Iterable[Any]:
        """Note the contents of `value`, and return what it holds."""
        if isinstance(value, FunctionType):
            return () if _is_foreign(value.__module__) else self._enter_function(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, BuiltinMethodType | MethodWrapperType):
            return [value.__self__]
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, tuple):
            return value[:_MOST_OBJECTS]
        if isinstance(value, Tensor | np.ndarray):
            if type(value) is np.ndarray and value.nbytes <= _MOST_BYTES:
                self._saved.append((value, value.copy()))
            elif type(value) is Tensor and _is_dense(value) and value.nbytes <= _MOST_BYTES:
                self._saved.append((value, (value.detach().clone(), version(value))))
            return ()
        if isinstance(value, CellType | dict | list | set | deque):
            contents = _contents(value)
            self._saved.append((value, contents))
            return contents if len(contents) <= _MOST_OBJECTS else ()
        return () if _package(type(value).__module__) in _SHARED else self._enter_object(value)

    def _enter_function(self, function: FunctionType) -> list[Any]:
        held = [
            *(function.__closure__ or ()),
            *(function.__defaults__ or ()),
            vars(function) or None,
        ]
        names = function.__globals__
        for name in function.__code__.co_names:
            if name in names:
                held.append(value := names[name])
                if not (callable(value) or isinstance(value, ModuleType)):
                    self._variables.append(
                        (partial(names.get, name), partial(names.__setitem__, name), value)
                    )
        return held

    def _enter_object(self, value: Any) -> list[Any]:
        self.objects.append(value)
        held = []
        if isinstance(own := getattr(value, "__dict__", None), dict):
            self._saved.append((own, _contents(own)))
            held += [item for name, item in own.items() if name not in _MODULE_INTERNALS]
        for kind in type(value).__mro__:
            if _is_foreign(kind.__module__):
                continue
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType) and "__slots__" in vars(kind):
                    read = partial(getattr, value, name, None)
                    self._variables.append((read, partial(setattr, value, name), read()))
                    held.append(read())
                elif name in ("__call__", "forward") or (
                    isinstance(member, list | dict | set) and not name.startswith("__")
                ):
                    held.append(member)
        return held

    def changed(self) -> bool:
        """Whether anything has changed. It does not wait for a device."""
        return any(True for _ in self._undoings())

    def restore(self) -> None:
        for undo in list(self._undoings()):
            undo()

    def _undoings(self) -> Iterator[Callable[[], None]]:
        for read, write, value in self._variables:
            if read() is not value:
                yield partial(write, value)
        for holder, saved in self._saved:
            if not _holds(holder, saved):
                yield partial(_put_back, holder, saved)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_foreign(module: str | None) -> bool:
    """Whether code is from where no score is kept in globals or classes."""
    return _package(module) in ("builtins", "numpy", "torch", *_SHARED)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, CellType):
        with suppress(ValueError):  # The variable has no value yet.
            return [holder.cell_contents]
        return []
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def version(tensor: Tensor) -> int:
    """It rises with each change in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def _holds(holder: Any, saved: Any) -> bool:
    if isinstance(holder, np.ndarray):
        return bool(holder.tobytes() == saved.tobytes())
    if isinstance(holder, Tensor):
        copy, at_first = saved
        if not holder.is_cpu:
            return bool(version(holder) == at_first)
        return torch.equal(raw_bytes(holder), raw_bytes(copy))
    contents = _contents(holder)
    return len(contents) == len(saved) and all(map(operator.is_, contents, saved))


def _put_back(holder: Any, saved: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = saved
    elif isinstance(holder, Tensor):
        with torch.inference_mode(holder.is_inference()):
            holder.data = holder.data.resize_as_(saved[0]).copy_(saved[0])
    elif isinstance(holder, CellType):
        holder.cell_contents = saved[0] if saved else None
    else:
        holder.clear()
        if isinstance(holder, dict):
            half = len(saved) // 2
            for key, item in zip(saved[:half], saved[half:], strict=True):
                holder[key] = item
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(saved)
