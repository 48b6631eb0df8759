"""What the user's epoch-end hooks have to work with, now that ranks take unequal shares."""

from collections import deque
from numbers import Number
from typing import Any

import torch
from torch import nn

from ray_syncval._base.errors import SetupError
from ray_syncval._ray.context import current_context

_LIGHTNINGS = {"_current_fx_name", "_fabric", "_metric_attributes", "_trainer"}
_NOT_THE_USERS = _LIGHTNINGS | set(vars(nn.Module())) - {"_buffers"}
# Counters are small. A larger tensor is known by its identity.
_READ_ELEMENTS = 10_000


def holders(trainer: Any) -> dict[str, Any]:
    """The module and the user's own callbacks, by names that are the same on every rank."""
    found = {"self": trainer.lightning_module}
    for callback in trainer.callbacks:
        kind = type(callback)
        if kind.__module__.partition(".")[0] not in ("lightning", "pytorch_lightning"):
            name = kind.__name__
            while name in found:
                name += "'"
            found[name] = callback
    return found


class KeptState:
    """Notices the attributes in which steps keep something for later, such as a list of outputs."""

    def __init__(self, trainer: Any) -> None:
        self._holders = holders(trainer)
        self._before = self._marks()

    def changed(self) -> list[str]:
        return [name for name, mark in self._marks().items() if mark != self._before.get(name)]

    def _marks(self) -> dict[str, Any]:
        return {
            f"{owner}.{name}": _mark(value, 2)
            for owner, holder in self._holders.items()
            for name, value in vars(holder).items()
            if name not in _NOT_THE_USERS
        }


def _mark(value: Any, depth: int) -> Any:
    """Something that changes when rows are added to `value`, or None."""
    if isinstance(value, torch.Tensor):
        return repr(value.sum().item()) if _is_counter(value) else id(value)
    if isinstance(value, Number):
        return repr(value)
    if isinstance(value, list | set | deque):
        nested = [len(item) for item in value if isinstance(item, list)]
        return len(value), nested
    if not depth or callable(value):
        return None
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return {name: _mark(item, depth - 1) for name, item in items.items()} or None


def _is_counter(tensor: torch.Tensor) -> bool:
    """Whether it is small and can be read. FSDP leaves views of storage that it has freed."""
    is_plain = (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    )
    return is_plain and tensor.numel() <= min(_READ_ELEMENTS, tensor.untyped_storage().nbytes())


def gather_rows(tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
    """`self.all_gather`, which would hang on unequal shares. They come as one rank's rows."""
    parts = current_context().exchange("self.all_gather").all_gather(tensor.cpu)
    if len({part.shape for part in parts}) == 1:
        return torch.stack(parts).to(tensor.device)
    if len({(part.ndim, part.shape[1:]) for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise SetupError(f"`self.all_gather` cannot join the ranks' shapes {shapes} by rows.")
    return torch.cat(parts)[None].to(tensor.device)
