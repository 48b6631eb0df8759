"""How other parts watch a pass."""

from typing import Any, Protocol

from ray_syncval._exchange.exchange import Exchange
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._sharding.base import Share


class PassObserver(Protocol):
    """Is called on every rank, for one set after another."""

    def start(self, scorer: Scorer, share: Share) -> None:
        """Before a set's first batch. An exception fails the pass on all ranks."""

    def batch(self, position: BatchPosition, output: Any, target: Any) -> None:
        """After the metrics took a batch. Each batch comes once, on one rank."""

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        """After a set was scored. Its name is None if it is the only one.

        Every rank must use the exchange alike, and may raise only through it.
        """
