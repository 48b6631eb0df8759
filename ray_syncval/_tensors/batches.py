"""The one walk over nested batches, outputs and reports, and the one count of their rows."""

import copy
import dataclasses
import sys
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from inspect import isclass, ismodule, isroutine
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_ATOMS = frozenset({int, float, str, bool, bytes, type(None)})
# The keys that lead to a part of a nested value.
Path = tuple[Any, ...]


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a list, tuple, mapping or dataclass. None for anything else."""
    if type(value) in _ATOMS or isinstance(value, Tensor):
        return None
    if isinstance(value, list | tuple):
        # A packed sequence moves as a whole, since its batch sizes must stay on the CPU.
        return None if isinstance(value, PackedSequence) else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def with_children(value: Any, new: Mapping[Any, Any]) -> Any:
    """A container of the same type as `value`, with other items under the keys of `new`."""
    if isinstance(value, list | tuple):
        items = [new.get(place, item) for place, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    is_mapping = isinstance(value, Mapping)
    own = dict(value) if is_mapping and not isinstance(value, MutableMapping) else copy.copy(value)
    for key, item in new.items():
        if is_mapping:
            own[key] = item
        else:
            object.__setattr__(own, key, item)
    return own


def map_leaves(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to all that is no container. A container in which nothing changed is kept."""
    if (items := children(value)) is None:
        return fn(value)
    changed = {key: new for key, old in items if (new := map_leaves(old, fn)) is not old}
    return with_children(value, changed) if changed else value


def map_tensors(value: Any, fn: Callable[[Tensor], Any]) -> Any:
    return map_leaves(value, lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf)


def named_leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All inside `value` that is no container, with the keys that lead to it."""
    if (items := children(value)) is None:
        yield path, value
    else:
        for key, item in items:
            yield from named_leaves(item, (*path, key))


def leaves(value: Any) -> Iterator[Any]:
    return map(itemgetter(1), named_leaves(value))


def count_rows(*values: Any, asked: int | None = None) -> int | None:
    """The rows of one batch, by the first of `values` that shows them. None if none does.

    A list of tensors may hold rows or columns. The other values then tell which, as does `asked`,
    the number of rows that the loader was asked for.
    """
    found: list[int] = []
    for value in values:
        counts = possible_rows(value)
        found = [count for count in found if count in counts] or found or counts
        if len(found) == 1 or asked in found:
            break
    return asked if asked in found else next(iter(found), None)


def possible_rows(value: Any) -> list[int]:
    """The numbers of rows that `value` could hold, the likeliest first."""
    if (items := children(value)) is None:
        try:
            return [int(value.shape[0])] if hasattr(type(value), "__array__") else []
        except Exception:  # It has no dimension, or is of somebody else's type.
            return []
    shared: list[int] | None = None
    for _, item in items:
        if counts := possible_rows(item):
            shared = [count for count in shared or counts if count in counts]
            if not shared:
                break
    # Items that are alike may each be a row.
    is_rows = is_listed(value) and len({_kind(item) for item in value} - {None}) <= 1
    return list(dict.fromkeys([*(shared or ()), len(value)])) if is_rows else shared or []


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim if getattr(item, "is_nested", False) or 0 not in item.shape else None
    return None if item is None else "single" if children(item) is None else type(item)


def is_listed(value: Any) -> bool:
    """Whether `value` is a container whose items could be rows, as they have no names."""
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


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
    non_blocking = device.type != "cpu"

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(value, moved)


def to_host(value: Any) -> Any:
    return map_tensors(value, Tensor.cpu)


def placed_like(value: Any, other: Any) -> Any:
    """`value` with each tensor on the device of the one in its place in `other`."""
    devices = (leaf.device for leaf in leaves(other) if isinstance(leaf, Tensor))
    return map_tensors(value, lambda tensor: tensor.to(next(devices, tensor.device)))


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
    """The data in a batch, also inside objects such as graphs, in an order that is fixed.

    It comes as plain dense tensors, ints, floats, strings, bytes and UNREAD.
    """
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
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)], 0
    if (items := children(value)) is not None:
        return [item for _, item in items], 0
    if isinstance(value, deque | PackedSequence):
        return list(value), 0
    if isinstance(value, set | frozenset):
        return sorted((item for item in value if isinstance(item, _LOOSE)), key=repr), 0
    if isinstance(value, PurePath):
        return [value.name], 0
    if isinstance(value, bytearray | memoryview):
        return [bytes(value)], 0
    if isinstance(value, torch.nn.Module) or isroutine(value) or isclass(value) or ismodule(value):
        return [], 0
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
