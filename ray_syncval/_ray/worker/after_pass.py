"""An observer of a pass that wants only its scores."""

from collections.abc import Callable
from typing import Any

from ray_syncval._exchange.exchange import Exchange


class AfterPass:
    def __init__(self, note: Callable[[dict[str, Any]], None]) -> None:
        self._note = note

    def start(self, *args: object) -> None:
        pass

    def batch(self, *args: object) -> None:
        pass

    def finish(self, exchange: Exchange, name: str | None, scores: dict[str, Any]) -> None:
        self._note(scores)
