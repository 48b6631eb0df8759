"""All the metrics of one pass, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ray_syncval._base.errors import SyncValError, describe, kind_of
from ray_syncval._base.log import caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition, RowSink
from ray_syncval._metrics.build import accumulator_for, named_metrics
from ray_syncval._tensors.values import widened


def _blame(name: str, error: Exception, hint: str = "") -> SyncValError:
    return kind_of(error)(f"Metric {name!r}: {describe(error)}{hint}")


class Scorer:
    """All ranks know of the same caveats, so `warns` is true on rank 0 alone."""

    def __init__(self, metrics: Any, device: torch.device | None, *, warns: bool = True) -> None:
        self._warns = warns
        named = named_metrics(metrics)
        self._types = {name: type(metric).__name__ for name, (metric, _) in named.items()}
        self._picked = {name for name, (_, pick) in named.items() if pick is not None}
        self._accumulators: dict[str, Accumulator] = {}
        for name, pair in named.items():
            try:
                self._accumulators[name] = accumulator_for(pair, device)
            except Exception as error:
                raise _blame(name, error) from error

    def names(self) -> list[str]:
        return list(self._accumulators)

    def kinds(self) -> dict[str, str]:
        """Each metric in words, for the ranks to compare."""
        return {
            name: f"{self._types[name]} {each.settings()}".strip()
            for name, each in self._accumulators.items()
        }

    def observe_rows(self, name: str, sink: RowSink) -> bool:
        """Tell `sink` of a metric's value for each row. False if it is no mean over rows."""
        return self._accumulators[name].observe_rows(sink)

    def update(self, position: BatchPosition, output: Any, target: Any) -> None:
        output, target = widened(output), widened(target)
        for name, accumulator in self._accumulators.items():
            try:
                accumulator.update(position, output, target)
            except Exception as error:
                hint = ""
                ours = isinstance(error, SyncValError)
                if not (ours or name in self._picked or isinstance(output, Tensor)):
                    hint = (
                        f" (The output is a {type(output).__name__}. To give a metric a part of "
                        "it, pass the pair (metric, lambda output, target: (..., target)).)"
                    )
                raise _blame(name, error, hint) from error

    def held_bytes(self) -> dict[str, int]:
        return {name: each.held_bytes() for name, each in self._accumulators.items()}

    def is_at_root(self, name: str) -> bool:
        return self._accumulators[name].at_root

    def merges(self, name: str) -> bool:
        return self._accumulators[name].merges

    def merge(self, name: str, states: Sequence[Any]) -> Any:
        return self._accumulators[name].merge(states)

    def states(self, *, at_root: bool) -> dict[str, Any]:
        """The states that go to rank 0 alone, or those that go to every rank."""
        states = {}
        for name, accumulator in self._accumulators.items():
            if accumulator.at_root == at_root:
                try:
                    states[name] = accumulator.state()
                except Exception as error:
                    raise _blame(name, error) from error
        return states

    def compute(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The results of the metrics in `states`, which has one entry a rank."""
        return {name: self.result(name, [own[name] for own in states]) for name in states[0]}

    def result(self, name: str, states: Sequence[Any]) -> Any:
        """One metric's result, from its state on each rank."""
        accumulator = self._accumulators[name]
        try:
            result = accumulator.compute(states)
        except Exception as error:
            raise _blame(name, error) from error
        for each in accumulator.caveats(states) if self._warns else ():
            caveat(each.name, f"Metric {name!r}: {each.message}")
        return result
