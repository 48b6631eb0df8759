"""Python messages between ranks. A failure on one rank becomes an error on all of them."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from ray_syncval._base.errors import (
    KINDS,
    LimitError,
    RankError,
    SetupError,
    SyncValError,
    by_rank,
    describe,
    kind_of,
    odd_ranks,
)
from ray_syncval._base.limits import Limits
from ray_syncval._distributed import wire
from ray_syncval._distributed.channel import Channel, TooLarge

T = TypeVar("T")
# Splits a message into its metrics, to say which of them made it too large.
Parts = Callable[[Any], Mapping[Any, Any]]


class Exchange:
    """The exchanges of one public call. Every rank must use it in the same way."""

    def __init__(self, call: str, channel: Channel | None, limits: Limits) -> None:
        self._call = call
        self._channel = channel
        self._refusal: SyncValError | None = None
        self.limits = limits
        self.rank, self.size = (channel.rank, channel.size) if channel else (0, 1)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads' calls off the channel. If one comes, both calls fail."""
        if (channel := self._channel) is None:
            yield
            return
        if not channel.lock.acquire(blocking=False):
            channel.clashes += 1
            raise self._two_threads()
        try:
            yield
        finally:
            channel.lock.release()

    def all_gather(
        self, make: Callable[[], T], parts: Parts | None = None, *, read_only: bool = False
    ) -> list[T]:
        """Every rank's `make()`, in rank order. If it raises on any rank, all ranks raise.

        A message with `parts` carries metrics, and is held to the size limit. With
        `read_only`, ranks that sent the same bytes share one object, decoded once.
        """
        with self.exclusive():
            messages, by_new_thread = self._swap(make, parts, read_only)
            if by_new_thread and self._channel:
                # It may have met another thread's call, on a rank that had sent its message before
                # it refused this one. That rank says so now.
                self._swap(int, None, True)
                self._channel.thread = threading.current_thread()
        return messages

    def _swap(
        self, make: Callable[[], T], parts: Parts | None, read_only: bool
    ) -> tuple[list[T], bool]:
        """The messages, and whether any came from another thread than that rank's last did."""
        channel = self._channel
        message: Any = None
        cause = None
        try:
            if self._refusal is not None:
                raise self._refusal
            message = make()
            if channel is None:
                return [message], False
            data = self._packed(channel, None, message)
        except Exception as error:
            cause = error
            if channel is None:
                self._fail([_failure(error)], cause)
            channel.roster.raise_alarm(channel.turn)
            data = self._packed(channel, _failure(error), None)
        except BaseException as error:
            self.leave(f"was interrupted by {type(error).__name__}.")
            raise
        limit = self.limits.max_exchange_bytes if parts else math.inf
        try:
            received = channel.all_gather(data, self._call, self.limits.timeout, limit)
        except TooLarge as refusal:
            self._refuse_size(parts(message) if parts and cause is None else {}, refusal.args[0])
        decoded = wire.loads_alike(received) if read_only else map(wire.loads, received)
        calls, clashes, is_new, errors, messages = zip(*decoded, strict=True)
        if max(clashes) > channel.settled_clashes:
            # A rank that has refused fewer calls than another is a call behind it from then on.
            channel.settled_clashes = min(clashes)
            raise self._two_threads() from cause
        if len(set(calls)) > 1:
            raise SetupError(
                f"The ranks made different calls at the same point ({by_rank(calls)}). "
                "Every rank must make the same calls in the same order.",
                ranks=odd_ranks(calls),
            ) from cause
        if errors.count(None) != len(errors):
            self._fail(errors, cause)
        return list(messages), any(is_new)

    def _packed(self, channel: Channel, failure: tuple[str, str] | None, message: Any) -> bytes:
        is_new = threading.current_thread() is not channel.thread
        return wire.dumps((self._call, channel.clashes, is_new, failure, message))

    def _two_threads(self) -> SetupError:
        return SetupError(
            f"`{self._call}` is refused, since one thread called us while another thread was in a "
            "call that needs every rank. The ranks cannot tell which calls belong together, so "
            "make them one after the other."
        )

    def from_root(self, make: Callable[[], T], parts: Parts | None = None) -> T:
        """Rank 0's `make()`, on every rank."""
        shared: list[Any] = self.all_gather(lambda: make() if self.rank == 0 else {}, parts)
        return shared[0]  # type: ignore[no-any-return]

    def at_root(self, values: dict[str, Any], finish: Callable[[list[Any]], T]) -> T:
        """Send `values` to rank 0 alone. It calls `finish` on them, and all get the result.

        Rank 0 holds each large tensor once: its own are not copied, nor those that it receives.
        `values` is emptied once it is sent, so that `finish` can free them.
        """
        if self._channel is None:
            return self.from_root(lambda: finish([values]))
        own: list[Any] = []

        def measure() -> tuple[int, int]:
            parcel = wire.Parcel(values)
            own.append(parcel.pack() if self.rank else parcel.open())
            return parcel.nbytes, self.limits.max_exchange_bytes

        lengths, limits = zip(*self.all_gather(measure), strict=True)
        if sum(lengths) > min(limits):
            self._refuse_size(values, min(limits))
        with self.exclusive():
            received = self._channel.gather(
                own.pop() if self.rank else b"", [0, *lengths[1:]], self._call, self.limits.timeout
            )[1:]
        values.clear()

        def opened() -> list[Any]:
            # Popped, so that `finish` has the memory of whatever was copied out of a part.
            return [own.pop(), *(wire.Parcel.unpack(received.pop(0)) for _ in lengths[1:])]

        return self.from_root(lambda: finish(opened()), dict)

    def alarmed(self) -> bool:
        """Whether another rank has failed and waits for this one at the next exchange."""
        return self._channel is not None and self._channel.roster.alarmed(self._channel.turn)

    def leave(self, reason: str) -> None:
        """Tell the others that this rank comes to no further exchange."""
        if self._channel is not None:
            self._channel.leave(reason)

    def departures(self) -> dict[int, str]:
        """Why ranks have left, the earliest first."""
        if self._channel is not None:
            with suppress(RuntimeError):
                return {rank: reason for rank, _, reason in self._channel.roster.departures()}
        return {}

    def override_limits(self, **given: float | None) -> None:
        """Take a call's own limits. A bad one fails the first exchange, so no rank waits for it."""
        try:
            self.limits = self.limits.override(**given)
        except SyncValError as error:
            self._refusal = error

    def require_group(self) -> None:
        """Refuse to take one launched process for the whole job."""
        launched = os.environ.get("WORLD_SIZE", "1")
        if self.size == 1 and launched.isdigit() and int(launched) > 1:
            raise SetupError(
                f"WORLD_SIZE is {launched}, but there is no process group, so `{self._call}` would "
                "see this rank alone. Call torch.distributed.init_process_group first."
            )

    def _fail(
        self, failures: Sequence[tuple[str, str] | None], cause: Exception | None
    ) -> NoReturn:
        kinds = {KINDS[failure[0]] for failure in failures if failure}
        kind = kinds.pop() if kinds in ({SetupError}, {LimitError}) else RankError
        texts = [failure[1] if failure else None for failure in failures]
        ranks = [rank for rank, failure in enumerate(failures) if failure]
        raise kind(f"`{self._call}` failed on {by_rank(texts)}", ranks=ranks) from cause

    def _refuse_size(self, parts: Mapping[Any, Any], limit: int) -> NoReturn:
        totals: Counter[Any] = Counter()
        for sizes in self.all_gather(lambda: {k: len(wire.dumps(v)) for k, v in parts.items()}):
            totals.update(sizes)
        raise too_large(totals, "max_exchange_bytes", limit)


def _failure(error: Exception) -> tuple[str, str]:
    return kind_of(error).__name__, describe(error)


def too_large(sizes: Mapping[Any, int], option: str, limit: int) -> LimitError:
    largest = max(sizes, key=sizes.__getitem__, default=None)
    return LimitError(
        f"The metrics are over the limit of {limit:,} bytes, and {largest!r} is the largest, with "
        f"{sizes.get(largest, 0):,}. Make it smaller, or raise `{option}`."
    )
