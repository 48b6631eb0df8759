"""Finds the values in a batch of any class: as dense tensors, numbers and text."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Stands for a part of a batch that may hold data, but cannot be read.
UNREAD = object()
# How many objects, one inside another, are opened. Past `_NEAR` only arrays count, since loose
# numbers and text so far down tend to be a process's own settings.
_NEAR, _FAR = 2, 5
_LOOSE = (int, float, str, bytes)


def contents(batch: Any) -> Iterator[Any]:
    """Plain dense tensors, ints, floats, strings, bytes and UNREAD, in an order that is fixed."""
    return _walk(batch, 0, ())


def _walk(value: Any, depth: int, parents: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from _dense(value)
    elif isinstance(value, _LOOSE):
        if depth <= _NEAR:
            yield value
    elif value is not None and id(value) not in parents:
        try:
            parts, steps = _parts(value)
        except Exception:  # Other people's code. No batch may fail for being looked at.
            parts, steps = None, 0
        if parts is None:
            yield UNREAD
        elif depth + steps <= _FAR:
            parents = (*parents, id(value))
            for part in parts:
                yield from _walk(part, depth + steps, parents)


def _parts(value: Any) -> tuple[list[Any] | None, int]:
    """What `value` holds, or None if that is hidden; and 1 if an object had to be opened."""
    kind = type(value)
    if isinstance(value, list | tuple | deque):
        return list(value), 0
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)], 0
    if isinstance(value, set | frozenset):
        return sorted((item for item in value if isinstance(item, _LOOSE)), key=repr), 0
    if isinstance(value, PurePath):
        return [value.name], 0
    if isinstance(value, bytearray | memoryview):
        return [bytes(value)], 0
    if isinstance(value, torch.nn.Module) or isroutine(value) or isclass(value) or ismodule(value):
        return [], 0
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)], 0
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        return _of_array(np.asarray(value)), 0
    if hasattr(value, "__dict__"):
        return [vars(value)], 1
    package = kind.__module__.partition(".")[0]
    is_setting = package in sys.stdlib_module_names or package in ("torch", "numpy")
    return [] if is_setting else None, 0


def _of_array(array: np.ndarray[Any, Any]) -> list[Any]:
    if array.dtype.kind in "biufc":
        native = array.dtype.newbyteorder("=")
        return [torch.from_numpy(np.require(array, native, ["C", "W"]))]
    if array.dtype.kind in "mM":
        return _of_array(array.astype(np.int64))
    return list(array.ravel().tolist())


def _dense(tensor: Tensor) -> list[Any]:
    try:
        parts = _unpacked(tensor)
    except Exception:  # As above.
        return [UNREAD]
    return [tensor] if parts is None else [each for part in parts for each in _dense(part)]


def _unpacked(tensor: Any) -> list[Tensor] | None:
    """The tensors in which a special one keeps its values. None for a plain one."""
    if type(tensor) is not Tensor:
        if hasattr(tensor, "__tensor_flatten__"):
            return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        with torch._C.DisableTorchFunctionSubclass():
            bare = Tensor.as_subclass(tensor, Tensor)
        if type(bare) is not Tensor:
            raise TypeError
        return [bare]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo()
        return [entries._indices(), entries._values()]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_complex():
        return [torch.view_as_real(tensor.resolve_conj())]
    if tensor.is_meta:
        raise TypeError
    return None
