"""Keeps the ranks of a loop together where each would act on a score of its own.

`ReduceLROnPlateau` gets the score of all ranks, and a rank that stops early alone fails the run.
Both must know whether another rank has gone on to something else. torch counts the collectives
that a rank has started, so a rank that has come to a halt posts its counts in the store, and a
thread on each of the others compares them with its own.
"""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ray_syncval._base.errors import RankError
from ray_syncval._base.libraries import replaced
from ray_syncval._base.warn import warn
from ray_syncval._distributed.channel import Channel
from ray_syncval._distributed.network import BoundedStore

RETURNED = "has returned from the training function"
ADVICE = (
    "If the loop stops early, every rank must decide by the same number: "
    'ray_syncval.reduce_metrics({"loss": loss})["loss"].'
)
_TICK_S = 0.5
# In a large world, the ranks together look at the store about this often in a second.
_LOOKS_PER_S = 100
# The longest wait at a scheduler that the ranks have never stepped together. The others may be
# waiting for this rank where we cannot see it, as for a file that it writes.
_FIRST_STEP_S = 30.0
# Calls that torch counts as collectives, though only some ranks make them.
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "monitored_barrier")
_IN_COLLECTIVE = ("torch.autograd", "torch.distributed", "torch.nn.parallel")


class _Halt(NamedTuple):
    """Where a rank stands that needs the others, or that has left."""

    rank: int
    doing: str
    turn: int  # Of our own next exchange.
    steps: int  # Of `ReduceLROnPlateau`.
    collectives: dict[str, int]  # By group.


class Together:
    """Make it on the loop's thread. `epochs` counts the reads begun of each split Ray Dataset."""

    def __init__(
        self,
        channel: Channel,
        timeout: float,
        fail: Callable[[Exception], None],
        epochs: Mapping[str, int],
    ) -> None:
        self._epochs = epochs
        self._channel = channel
        self._timeout = timeout
        self._fail = fail
        self._open_store = partial(BoundedStore, dist.PrefixStore("together", channel.store))
        self._store = self._open_store()
        self._pause = max(_TICK_S, channel.size / _LOOKS_PER_S)
        self._loop = threading.get_ident()
        self._uneven: set[object] = set()  # The groups whose counts say nothing.
        self._steps = 0
        self._is_apart = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the loop."""
        marking = {
            name: self._marking(getattr(dist.ProcessGroup, name)) for name in _POINT_TO_POINT
        }
        over = threading.Event()
        threading.Thread(
            target=self._watch, args=(over,), name="syncval-ranks", daemon=True
        ).start()
        with ExitStack() as undo:
            undo.callback(over.set)
            undo.enter_context(replaced(dist.ProcessGroup, **marking))
            yield
        with suppress(RuntimeError):
            self._post(self._store, "left", self._channel.turn, RETURNED)

    @contextmanager
    def one_plateau(self, reduce: Callable[[float], float]) -> Iterator[None]:
        """A block in which `ReduceLROnPlateau` takes the reduced value, if all ranks step it."""
        original = ReduceLROnPlateau.step

        @wraps(original)
        def step(scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() == self._loop and not self._is_apart:
                own = metrics if isinstance(metrics, float) else float(metrics)
                self._is_apart = not self._all_step()
                metrics = metrics if self._is_apart else reduce(own)
            original(scheduler, metrics, *args, **kwargs)

        with replaced(ReduceLROnPlateau, step=step):
            yield

    def _all_step(self) -> bool:
        """Wait until all ranks have come to this step, or one has gone elsewhere."""
        self._steps += 1
        store, key, start = self._store, f"step/{self._steps}", time.monotonic()
        if store.add(f"{key}/ranks", 1) == self._channel.size:
            if _decide(store, key, "all") == "all":
                return True
            warn(
                "The ranks step ReduceLROnPlateau at different points, so each goes by its own "
                "value, and their rates may part. Give it a value from ray_syncval.reduce_metrics.",
                name="rates-differ",
            )
            return False
        patience = self._timeout if self._steps > 1 else min(self._timeout, _FIRST_STEP_S)
        while not (verdict := store.read(key)):
            if (waited := time.monotonic() - start) > _TICK_S:
                self._post(store, "stepping", self._channel.turn, "")
                if waited > patience or store.read("left"):
                    _decide(store, key, "some")
            time.sleep(min(0.0002 + waited / 10, self._pause))
        return verdict == "all"

    def _watch(self, over: threading.Event) -> None:
        store, before = self._open_store(), None
        while not over.wait(self._pause):
            with suppress(RuntimeError):  # A lost store is for the loop's own calls to report.
                if waiting := self._channel.waiting:
                    self._post(store, "waiting", waiting[0], f"waits in `{waiting[1]}`")
                if (halt := _read(store, "stepping")) and self._has_skipped(halt):
                    _decide(store, f"step/{halt.steps}", "some")
                halt = _read(store, "left") or _read(store, "waiting")
                stuck = halt if halt and self._waits_in_vain(halt) else None
                if stuck and stuck == before:
                    return self._fail(
                        RankError(
                            f"Rank {stuck.rank} {stuck.doing}, while rank {self._channel.rank} "
                            "went on to `backward`, another collective or a dataset's next epoch, "
                            "and waits for it there. Every rank must make the same calls in the "
                            f"same order. {ADVICE} If the loop trains on what it has read without "
                            "gradients, such as features, pass exact_validation=False.",
                            ranks=[stuck.rank],
                        )
                    )
                before = stuck

    def _has_skipped(self, halt: _Halt) -> bool:
        """Whether this rank has gone past the step at which another waits."""
        waiting = self._channel.waiting
        is_past = bool(waiting and waiting[0] >= halt.turn) or bool(self._ahead_of(halt))
        return is_past and self._steps < halt.steps

    def _waits_in_vain(self, halt: _Halt) -> bool:
        """Whether this rank is in a collective to which the other will never come."""
        groups = self._ahead_of(halt)
        if not groups or self._channel.turn > halt.turn:  # The two have met since.
            return False
        # NCCL only queues the work. On gloo, it may be another thread's, such as an async save.
        frame = sys._current_frames().get(self._loop)
        is_inside = frame and str(frame.f_globals.get("__name__")).startswith(_IN_COLLECTIVE)
        return bool(is_inside) or any(
            each.startswith("dataset") or "nccl" in each for each in groups
        )

    def _ahead_of(self, halt: _Halt) -> list[str]:
        own = self._collectives()
        return [group for group, count in halt.collectives.items() if own.get(group, 0) > count]

    def _collectives(self) -> dict[str, int]:
        """How many this rank has started, in each of its groups."""
        # Ray starts an epoch of a split dataset only once every rank has asked for it.
        counts = {f"dataset {name}": count for name, count in dict(self._epochs).items()}
        group: Any
        for group, name in list(c10d._world.pg_names.items()):
            with suppress(Exception):  # Its backend may not count, or it was destroyed just now.
                first = dist.get_global_rank(group, 0)
                if group not in self._uneven:
                    key = f"{dist.get_backend(group)} {name} {first}"
                    counts[key] = group._get_sequence_number_for_group()
        return counts

    def _marking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: object, *args: Any, **kwargs: Any) -> Any:
            self._uneven.add(group)
            return method(group, *args, **kwargs)

        return call

    def _post(self, store: BoundedStore, key: str, turn: int, doing: str) -> None:
        text = json.dumps(_Halt(self._channel.rank, doing, turn, self._steps, self._collectives()))
        store.ask(lambda raw: raw.set(key, text))


def _read(store: BoundedStore, key: str) -> _Halt | None:
    return _Halt(*json.loads(text)) if (text := store.read(key)) else None


def _decide(store: BoundedStore, key: str, verdict: str) -> str:
    """The first verdict that any rank gave."""
    return store.ask(lambda raw: str(raw.compare_set(key, "", verdict).decode()))
