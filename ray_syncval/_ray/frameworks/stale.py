"""What is done with values that a framework's callback carried over from earlier steps."""

from typing import Any

from ray_syncval._base.log import warn_once

Metrics = dict[str, Any]


def without(metrics: Metrics, stale: set[str], fix: str) -> Metrics:
    if stale := stale & set(metrics):
        warn_once(
            f"{sorted(stale)} may come from other weights than the checkpoint's, and are left out "
            f"of such reports. {fix} Tune stops at a report that lacks its metric, unless "
            "TUNE_DISABLE_STRICT_METRIC_CHECKING=1 is set on the driver."
        )
    return {key: value for key, value in metrics.items() if key not in stale}
