"""Puts an end to waits that torch would let go on: for gloo to connect, or the store to answer."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch.distributed import Store

T = TypeVar("T")
ANSWER_S = 10.0
_EXIT_S = 2.0
_NAME = "ray_syncval wait"


class Background(Generic[T]):
    """A call on a thread of its own, which holds up neither its caller nor, for long, an exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._start = time.monotonic()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name=_NAME, daemon=True)
        self._thread.start()

    def ends_within(self, seconds: float) -> bool:
        """Wait until the call has ended, or has run for that long since it began."""
        left = self._start + seconds - time.monotonic()
        self._thread.join(min(max(left, 0.0), threading.TIMEOUT_MAX))
        return not self._thread.is_alive()

    def age(self) -> float:
        return time.monotonic() - self._start

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._result = call()
        except Exception as error:
            self._error = error


@atexit.register
def _let_calls_end() -> None:
    """A call that returns from torch while Python shuts down aborts the process."""
    deadline = time.monotonic() + _EXIT_S
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0.0))


class StoreSilent(RuntimeError):
    """The store has not answered, though its connection is still open."""


class BoundedStore:
    """Requests to a c10d store. Across a cut link, torch's own wait for as long as TCP retries."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: Background[Any] | None = None

    def ask(self, requests: Callable[[Any], T], patience: float = ANSWER_S) -> T:
        """`requests(store)`. Nothing more is sent while an earlier request has no answer."""
        if self._last is None or self._last.ends_within(patience):
            self._last = asked = Background(lambda: requests(self._store))
            if asked.ends_within(patience):
                return asked.result()
        raise StoreSilent(f"no answer for {self._last.age():.0f} s")

    def read(self, key: str) -> str:
        """A key's value, which is empty if it has not been set."""
        return self.ask(lambda store: store.get(key).decode() if store.check([key]) else "")

    def add(self, key: str, amount: int) -> int:
        return self.ask(lambda store: int(store.add(key, amount)))
