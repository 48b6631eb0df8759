"""Public classes of Train V2, for which type checkers would otherwise see V1's of the same name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.train.v2.api.config import ScalingConfig
    from ray.train.v2.api.result import Result
else:
    from ray.train import Result, ScalingConfig

__all__ = ["Result", "ScalingConfig"]
