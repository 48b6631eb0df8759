"""What is said of a framework's own validation, and of values that it carried over."""

from typing import Any, NamedTuple

import torch

from ray_syncval._base.warn import warn_once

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


Metrics = dict[str, Any]


def without(metrics: Metrics, stale: set[str], fix: str) -> Metrics:
    if stale := stale & set(metrics):
        warn_once(
            f"{sorted(stale)} may come from other weights than the checkpoint's, and are left out "
            f"of such reports. {fix} Tune stops at a report that lacks its metric, unless "
            "TUNE_DISABLE_STRICT_METRIC_CHECKING=1 is set on the driver."
        )
    return {key: value for key, value in metrics.items() if key not in stale}
