"""Which report is best. Pure."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

from ray_syncval._base.errors import SetupError

T = TypeVar("T")
# The key under which a stored report names its checkpoint, as in Ray's own results.
CHECKPOINT_DIR_NAME = "checkpoint_dir_name"


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under the names by which Tune knows them, such as "val/loss"."""
    flat = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def count_nans(metrics: Mapping[Any, Any], among: Iterable[str] | None = None) -> int:
    flat = flatten(metrics)
    values = flat.values() if among is None else map(flat.get, among)
    return sum(isinstance(value, float) and math.isnan(value) for value in values)


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: str

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise SetupError(f"`metric` must be the name of a reported key, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise SetupError(f"`mode` must be 'min' or 'max', not {self.mode!r}.")

    @property
    def sign(self) -> float:
        """The factor that makes a score a loss."""
        return 1.0 if self.mode == "min" else -1.0

    def score(self, metrics: Mapping[Any, Any]) -> float | None:
        """A report's score, or None if it has no finite one."""
        found = (
            metrics[self.metric] if self.metric in metrics else flatten(metrics).get(self.metric)
        )
        return finite(found)

    def beats(self, score: float | None, other: float | None) -> bool:
        """Whether `score` is strictly better. Any score beats none, and none beats nothing."""
        if score is None or other is None:
            return score is not None
        return score < other if self.mode == "min" else score > other

    def best(self, scored: Iterable[tuple[float | None, T]]) -> tuple[float, T] | None:
        """The first of the best pairs, or None if no pair has a score."""
        pairs = ((score, item) for score, item in scored if score is not None)
        return min(pairs, key=lambda pair: self.sign * pair[0], default=None)


def finite(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None
