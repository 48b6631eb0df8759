"""What the user's epoch-end hooks have to work with, now that ranks take unequal shares."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.context import current_context
from ray_syncval._tensors.batches import map_tensors, to_host

_LIGHTNINGS = {"_current_fx_name", "_fabric", "_metric_attributes", "_trainer"}
_NOT_THE_USERS = _LIGHTNINGS | set(vars(nn.Module())) - {"_buffers"}
# Counters are small. A larger tensor is known by its identity.
_READ_ELEMENTS = 10_000
# The holder, its attribute, and up to two keys or attributes inside that.
_Path = tuple[Any, ...]
_DEPTH = 4


def is_lightnings(value: Any) -> bool:
    return type(value).__module__.startswith(
        ("lightning.", "lightning_fabric.", "pytorch_lightning.")
    )


def holders(trainer: Any) -> dict[str, Any]:
    """The module and the user's own callbacks, by names that are the same on every rank."""
    found = {"self": trainer.lightning_module}
    for callback in trainer.callbacks:
        if not is_lightnings(callback):
            name = type(callback).__name__
            while name in found:
                name += "'"
            found[name] = callback
    return found


class KeptState:
    """Notices the attributes in which steps keep something for later, such as a list of outputs."""

    def __init__(self, trainer: Any) -> None:
        self._holders = holders(trainer)
        self._before = self._marks()

    def changed(self) -> tuple[list[str], list[str]]:
        """All that have changed, and those of the module's that are single numbers."""
        marks = {path: m for path, m in self._marks().items() if m != self._before.get(path)}
        numbers = [path for path, m in marks.items() if isinstance(m, str) and path[0] == "self"]
        return _names(marks), _names(numbers)

    def _marks(self) -> dict[_Path, Any]:
        return {
            path: mark
            for owner, holder in self._holders.items()
            for name, value in vars(holder).items()
            if name not in _NOT_THE_USERS
            for path, mark in _marks_in(value, (owner, name))
        }


def _names(paths: Iterable[_Path]) -> list[str]:
    return sorted({f"{path[0]}.{path[2 if path[1] == '_buffers' else 1]}" for path in paths})


def _marks_in(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """Things that change when rows are added to `value`. That of a single number is a text."""
    if isinstance(value, Number):
        yield path, repr(value)
    elif isinstance(value, torch.Tensor):
        if _is_counter(value):
            total = repr(value.sum().item())
            yield path, total if value.numel() == 1 else (value.shape, total)
        else:
            yield path, id(value)
    elif isinstance(value, np.ndarray):
        yield path, hash(value.tobytes()) if value.size <= _READ_ELEMENTS else id(value)
    elif isinstance(value, list | set | deque):
        yield path, (len(value), [len(item) for item in value if isinstance(item, list)])
    elif len(path) < _DEPTH and not callable(value):
        items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, item in items.items():
            yield from _marks_in(item, (*path, name))


def _is_counter(tensor: torch.Tensor) -> bool:
    """Whether it is small and can be read. FSDP leaves views of storage that it has freed."""
    is_plain = (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    )
    return is_plain and tensor.numel() <= min(_READ_ELEMENTS, tensor.untyped_storage().nbytes())


def gather_rows(data: Any, group: Any = None, sync_grads: bool = False, *, device: Any) -> Any:
    """An `all_gather` that does not hang on unequal shares. They come as one rank's rows."""
    parts = current_context().exchange("self.all_gather").all_gather(lambda: to_host(data))
    return map_tensors(_joined(parts), lambda tensor: tensor.to(device))


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        if len(set(map(len, parts))) > 1:  # An item for each batch.
            return [_joined([item]) for part in parts for item in part]
        items = [_joined(list(column)) for column in zip(*parts, strict=True)]
        return getattr(first, "_make", type(first))(items)
    if not isinstance(first, torch.Tensor):
        return first
    if len({part.shape for part in parts}) == 1:
        return torch.stack(parts)
    if len({(part.ndim, part.shape[1:]) for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise SetupError(f"`self.all_gather` cannot join the ranks' shapes {shapes} by rows.")
    return torch.cat(parts)[None]
