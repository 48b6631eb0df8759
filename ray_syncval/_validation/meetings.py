"""Lets `step` or a metric call a sharded model that is not part of the one being scored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ray_syncval._base.errors import SyncValError
from ray_syncval._exchange.exchange import Combine, Exchange, Parts
from ray_syncval._validation.interception import CallSite
from ray_syncval._validation.stand_ins import unequal_calls

T = TypeVar("T")


class _Waiting(NamedTuple):
    origin: str


class Meetings:
    """The ranks meet before each of its collectives, so that none waits for one that is done."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._ended: SyncValError | None = None

    def meet(self, origin: CallSite) -> None:
        try:
            _require_all_or_none(self._exchange.all_gather(lambda: _Waiting(str(origin))))
        except SyncValError as error:
            self._ended = error
            raise

    def close(self, work: Callable[[], T], parts: Parts, combine: Combine) -> list[T]:
        """Every rank's `work()`, which may hold meetings."""
        failure = None
        try:
            result = work()
        except BaseException as error:
            failure = error
        if self._ended is not None:  # That was the other ranks' last exchange.
            raise self._ended

        def outcome() -> T:
            if failure is not None:
                raise failure
            return result

        sent = self._exchange.all_gather(outcome, parts, combine=combine)
        _require_all_or_none(sent)
        return sent


def _require_all_or_none(sent: Sequence[Any]) -> None:
    waiting = [each for each in sent if type(each) is _Waiting]
    if 0 < len(waiting) < len(sent):
        raise unequal_calls(waiting[0].origin)
