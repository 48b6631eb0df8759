"""What is said of a framework's own validation, unless its set-up shows that it is exact."""

from typing import Any, NamedTuple

import torch

INEXACT = "inexact-validation"
# The attribute by which a trainer or a loop shows that we have made it exact.
EXACT_MARK = "_syncval_exact"


class Doubt(NamedTuple):
    framework: str
    message: str
    keys: frozenset[str]  # The names under which its scores would be reported.


def has_running_statistics(model: Any) -> bool:
    """Whether training leaves each rank with other buffers, as BatchNorm does."""
    return any(
        getattr(module, "running_mean", None) is not None
        and not isinstance(module, torch.nn.SyncBatchNorm)
        for module in model.modules()
    )
