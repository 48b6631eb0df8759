"""What wrappers do to a model's state."""

from torch import nn

from ray_syncval._base.optional import is_instance


def is_sharded(model: nn.Module) -> bool:
    """Whether each rank holds only a part of the model."""
    kinds = ("FSDPModule", "FullyShardedDataParallel")
    return any(is_instance(m, "torch.distributed.fsdp", *kinds) for m in model.modules()) or any(
        is_instance(p, "torch.distributed.tensor", "DTensor") for p in model.parameters()
    )
