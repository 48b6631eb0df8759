"""Messages to rank 0 through the c10d store, for which the sender waits for no other rank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ray_syncval._exchange.background import BoundedStore


class Mailbox:
    def __init__(self, name: str) -> None:
        self._store = BoundedStore(
            dist.PrefixStore(f"ray_syncval/{name}", c10d._get_default_store())
        )
        self._seen = 0
        self._unread: list[int] = []

    def post(self, data: bytes) -> None:
        self._store.ask(lambda store: store.set(str(store.add("posted", 1)), data))

    def collect(self) -> Iterator[bytes]:
        """All that has been posted, with each sender's messages in order. For rank 0 alone."""
        posted = self.count("posted")
        self._unread += range(self._seen + 1, posted + 1)
        self._seen = posted
        # A number is drawn before its message is there. Looking backwards, a sender's later message
        # is never seen without its earlier one.
        there = [n for n in reversed(self._unread) if self._store.ask(partial(_is_there, n))]
        for number in reversed(there):
            data = self._store.ask(partial(_take, number))
            self._unread.remove(number)
            yield data

    def count(self, name: str, add: int = 0) -> int:
        """A counter that all ranks share."""
        return self._store.add(name, add)


def _is_there(number: int, store: Any) -> bool:
    return bool(store.check([str(number)]))


def _take(number: int, store: Any) -> bytes:
    data: bytes = store.get(str(number))
    store.delete_key(str(number))
    return data
