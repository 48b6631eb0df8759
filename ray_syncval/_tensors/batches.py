"""Walks over the nested values that batches, outputs and reports are made of."""

import copy
import dataclasses
import sys
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_ATOMS = frozenset({int, float, str, bool, bytes, type(None)})


def _same(value: Any) -> Any:
    return value


def map_tensors(
    value: Any, fn: Callable[[Tensor], Tensor], other: Callable[[Any], Any] = _same
) -> Any:
    """Apply `fn` to each tensor, and `other` to each object that is no known container.

    Containers keep their type, and one in which nothing changed is returned as it is.
    """
    if isinstance(value, Tensor):
        return fn(value)
    if type(value) in _ATOMS:
        return value
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return other(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, fn, other) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = _changed(value.items(), fn, other)
        if not changed:
            return value
        result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, new in changed:
            result[key] = new
        return result
    if _is_dataclass(value):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        changed = _changed(fields, fn, other)
        value = copy.copy(value) if changed else value
        for name, new in changed:
            object.__setattr__(value, name, new)
        return value
    return other(value)


def _changed(
    items: Any, fn: Callable[[Tensor], Tensor], other: Callable[[Any], Any]
) -> list[tuple[Any, Any]]:
    return [(key, new) for key, old in items if (new := map_tensors(old, fn, other)) is not old]


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is not a container."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from leaves(item)
    elif _is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name))
    else:
        yield value


def rough_bytes(value: Any) -> int:
    """A lower bound on the bytes that sending `value` takes."""
    return sum(
        leaf.nbytes
        if isinstance(leaf, Tensor | np.ndarray)
        else (len(leaf) if isinstance(leaf, str | bytes) else 1)
        for leaf in leaves(value)
    )


def raw_bytes(tensor: Tensor) -> Tensor:
    """A tensor's elements as a flat tensor of bytes, without a copy where possible."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def to_device(value: Any, device: torch.device) -> Any:
    """Move tensors, and objects with a `to` method, such as graph batches."""
    if type(value) is list or type(value) is tuple:  # The usual batch, without the general walk.
        for item in value:
            if type(item) is not Tensor or item.device != device:
                break
        else:
            return value
    # A copy to the host must finish before it is read; a copy to a device is ordered by its stream.
    non_blocking = device.type == "cuda"
    return map_tensors(
        value,
        lambda tensor: tensor.to(device, non_blocking=non_blocking),
        lambda other: other.to(device) if callable(getattr(other, "to", None)) else other,
    )


def to_host(value: Any) -> Any:
    return map_tensors(value, Tensor.cpu)


def widened(value: Any) -> Any:
    """`value` with its float tensors in at least 32 bits."""
    return value if type(value) is Tensor and value.itemsize >= 4 else map_tensors(value, _widen)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def plain(value: Any) -> Any:
    """`value` with its tensors and NumPy values turned into Python numbers and lists."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | UserList):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        items = [plain(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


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
