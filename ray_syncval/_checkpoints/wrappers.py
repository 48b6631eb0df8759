"""Sees through what libraries put around a model, an optimizer or a scheduler."""

from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.libraries import is_instance


def layers(given: Any) -> list[Any]:
    """The wrappers around an object, from the outside in, and then the object."""
    inner = _wrapped(given)
    return [given] if inner is None else [given, *layers(inner)]


def _wrapped(given: Any) -> Any:
    if isinstance(given, nn.Module):
        return child(given, wrapped_name(given))
    held = getattr(given, "__dict__", {}).values()
    if groups := getattr(given, "param_groups", None):
        return next((e for e in held if getattr(e, "param_groups", None) is groups), None)
    if is_scheduler(given):
        return None
    return next(filter(is_scheduler, held), None)


def wrapped_name(module: nn.Module) -> str:
    """The name under which a wrapper holds its model. It is empty for any other module."""
    if isinstance(module, DistributedDataParallel | DataParallel | AveragedModel):
        return "module"
    if is_engine(module):
        return "module"
    names = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
    return next((name for name in names if name in module._modules), "")


def child(owner: nn.Module | None, name: str) -> nn.Module | None:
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
        and not isinstance(given, nn.Module | Optimizer)
    )
