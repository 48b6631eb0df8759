"""What the calls in a rank's loop share. It imports no Ray.

`validate` and its siblings are plain functions, so they look the context up here, once, and pass
on what is in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ray_syncval._base.limits import Limits
from ray_syncval._exchange.connection import Connection
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._exchange.layout import RunLayout
from ray_syncval._ray.inputs import RaySources
from ray_syncval._validation.observers import PassObserver
from ray_syncval._validation.options import PassOptions


class LoopSession(Protocol):
    """What a loop has only under one of our trainers."""

    def log(self, values: Mapping[str, Any]) -> None: ...

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]: ...


@dataclass(frozen=True)
class RankContext:
    """A worker of our trainers has one for each run. The default serves any other process."""

    connection: Connection = field(default_factory=Connection)
    limits: Limits = field(default_factory=Limits)
    sources: RaySources = field(default_factory=RaySources)
    layout: RunLayout | None = None
    session: LoopSession | None = None

    def observers(self, options: PassOptions, model: object) -> list[PassObserver]:
        return self.session.observers(options, model) if self.session else []

    def exchange(self, call: str, **limits: float | None) -> Exchange:
        """The exchanges of one public call, which may have limits of its own."""
        exchange = Exchange(call, self.connection.channel(), self.limits)
        exchange.override_limits(**limits)
        return exchange


_context = RankContext()


def current_context() -> RankContext:
    return _context


def set_context(context: RankContext) -> None:
    global _context
    _context = context
