"""Walks over the nested values that batches, outputs and reports are made of."""

import copy
import dataclasses
from collections import UserList
from collections.abc import Callable, Iterator, Mapping, MutableMapping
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
