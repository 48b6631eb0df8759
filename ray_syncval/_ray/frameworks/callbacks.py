"""Keeps Ray's own framework callbacks from reporting scores of earlier steps.

A callback is known by its frame, so nothing is patched and no framework is imported.
"""

from collections.abc import Callable
from types import FrameType

from ray_syncval._ray import contract
from ray_syncval._ray.frameworks import keras, transformers
from ray_syncval._ray.frameworks.lightning import LightningReports
from ray_syncval._ray.frameworks.stale import Metrics
from ray_syncval._ray.stack import callers


class FrameworkReports:
    """The reports of one run."""

    def __init__(self) -> None:
        self._filters: dict[contract.Frame, Callable[[FrameType, Metrics], Metrics]] = {
            contract.AIR_KERAS_REPORT: keras.fresh_metrics,
            contract.KERAS_REPORT: keras.fresh_metrics,
            contract.LIGHTNING_REPORT: LightningReports().fresh_metrics,
            contract.TRANSFORMERS_REPORT: transformers.fresh_metrics,
        }

    def fresh_metrics(self, metrics: Metrics) -> Metrics:
        """`metrics` without what the calling callback carried over from earlier steps."""
        contract.require()  # The loop may have imported a framework since the last look.
        filters = {code: fn for known, fn in self._filters.items() if (code := known.code())}
        for frame in callers() if filters else ():
            if frame.f_code in filters:
                return filters[frame.f_code](frame, metrics)
        return metrics
