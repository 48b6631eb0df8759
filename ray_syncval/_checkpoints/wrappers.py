"""What wrappers do to a model's state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ray_syncval._base.optional import is_instance

_PARALLEL = (DistributedDataParallel, DataParallel)


def is_fsdp1(model: nn.Module) -> bool:
    """Whether any of it is in the older FSDP, whose shards are flat, plain tensors."""
    kind = "FullyShardedDataParallel"
    return any(is_instance(module, "torch.distributed.fsdp", kind) for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    """Whether each rank holds only a part of the model."""
    return (
        is_fsdp1(model)
        or any(is_instance(m, "torch.distributed.fsdp", "FSDPModule") for m in model.modules())
        or any(is_instance(p, "torch.distributed.tensor", "DTensor") for p in model.parameters())
    )


def layers(model: nn.Module) -> list[nn.Module]:
    """The wrappers around a model, from the outside in, and then the model."""
    if isinstance(model, (*_PARALLEL, AveragedModel)):
        return [model, *layers(model.module)]
    compiled = _child(model, "_orig_mod")
    return [model] if compiled is None else [model, *layers(compiled)]


def _child(owner: nn.Module | None, name: str) -> nn.Module | None:
    # Not getattr, which a wrapper may pass on. TorchScript's table of modules has no `get`.
    return owner._modules[name] if owner is not None and name in owner._modules else None


def bare_key(model: nn.Module, key: str) -> str:
    """The key that the same model would have with no wrapper around any of its parts."""
    kept = []
    owner: nn.Module | None = model
    for part in key.split("."):
        if part not in ("_orig_mod", "_checkpoint_wrapped_module") and not (
            part == "module" and isinstance(owner, _PARALLEL)
        ):
            kept.append(part)
        owner = _child(owner, part)
    return ".".join(kept)


@contextmanager
def in_shards(model: nn.Module) -> Iterator[None]:
    """Have the older FSDP give and take each rank's own part, as the newer one does."""
    if not is_fsdp1(model):
        yield
        return
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about calls that the user did not make.
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            yield
