"""Sees through what libraries put around a model, an optimizer or a scheduler."""

from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.libraries import is_instance

_PARALLEL = (DistributedDataParallel, DataParallel)
_HOLDERS = ("_orig_mod", "_checkpoint_wrapped_module")  # Of compiled and recomputed modules.


def layers(given: Any) -> list[Any]:
    """The wrappers around an object, from the outside in, and then the object."""
    found = [given]
    while (inner := _wrapped(found[-1])) is not None and all(inner is not each for each in found):
        found.append(inner)
    return found


def _wrapped(given: Any) -> Any:
    if isinstance(given, nn.Module):
        return _child(given, wrapped_name(given))
    held = getattr(given, "__dict__", {}).values()
    if is_scheduler(given):
        return None
    if groups := getattr(given, "param_groups", None):
        return next((e for e in held if getattr(e, "param_groups", None) is groups), None)
    return next(filter(is_scheduler, held), None)


def wrapped_name(module: nn.Module) -> str:
    """The name under which a wrapper holds its model. It is empty for any other module."""
    if isinstance(module, (*_PARALLEL, AveragedModel)) or is_engine(module):
        return "module"
    return next((name for name in _HOLDERS if name in module._modules), "")


def bare_key(model: nn.Module, key: str) -> str:
    """The key that the same model would have with no wrapper around any of its parts."""
    if "module" not in key and "_orig_mod" not in key:
        return key
    kept = []
    owner: nn.Module | None = model
    for part in key.split("."):
        # Within a model, an average is a part like any other.
        is_parallel = isinstance(owner, _PARALLEL) or is_engine(owner)
        if part not in _HOLDERS and not (part == "module" and is_parallel):
            kept.append(part)
        owner = _child(owner, part)
    return ".".join(kept)


def _child(owner: nn.Module | None, name: str) -> nn.Module | None:
    # Not getattr, which a wrapper may pass on. TorchScript's table of modules has no `get`.
    return owner._modules[name] if owner is not None and name in owner._modules else None


def is_engine(given: Any) -> bool:
    return is_instance(given, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_scheduler(given: Any) -> bool:
    """Whether it steers an optimizer. Those of timm and DeepSpeed have no base class of torch's."""
    optimizer = getattr(given, "__dict__", {}).get("optimizer")
    return (
        hasattr(optimizer, "param_groups")
        and hasattr(given, "step")
        and not hasattr(given, "param_groups")
        and not isinstance(given, nn.Module)
    )
