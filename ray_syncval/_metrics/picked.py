"""The pair `(metric, fn)`, in which `fn` picks the metric's arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ray_syncval._base.log import Caveat
from ray_syncval._metrics.base import Accumulator, BatchPosition, RowSink


class PickedAccumulator(Accumulator):
    def __init__(self, inner: Accumulator, pick: Callable[..., Any]) -> None:
        self._inner = inner
        self._pick = pick

    @property
    def at_root(self) -> bool:
        return self._inner.at_root

    @property
    def merges(self) -> bool:
        return self._inner.merges

    def merge(self, states: Sequence[Any]) -> Any:
        return self._inner.merge(states)

    def held_bytes(self) -> int:
        return self._inner.held_bytes()

    def settings(self) -> str:
        return self._inner.settings()

    def observe_rows(self, sink: RowSink) -> bool:
        return self._inner.observe_rows(sink)

    def caveats(self, states: Sequence[Any]) -> Iterable[Caveat]:
        # Whoever picks the arguments has put them in order.
        return (each for each in self._inner.caveats(states) if each.name != "argument-order")

    def update(self, position: BatchPosition, /, *args: Any, **kwargs: Any) -> None:
        picked = self._pick(*args, **kwargs)
        if isinstance(picked, tuple):
            self._inner.update(position, *picked)
        elif isinstance(picked, Mapping):
            self._inner.update(position, **picked)
        else:
            self._inner.update(position, picked)

    def state(self) -> Any:
        return self._inner.state()

    def compute(self, states: Sequence[Any]) -> Any:
        return self._inner.compute(states)
