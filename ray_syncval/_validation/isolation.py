"""Keeps users' code from communicating while the ranks work on different batches.

No collective leaves this rank, so none can hang. Code that starts one is run twice: as if every
other rank held this same batch, and as if this process were alone. If both give the same result,
that is the one-process answer. If not, the code would mix up the ranks' batches, and is refused.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ray_syncval._base.errors import SetupError, describe
from ray_syncval._exchange import wire
from ray_syncval._exchange.layout import GROUP_ADVICE
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.build import named_metrics
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._tensors.values import leaves, map_tensors
from ray_syncval._validation.interception import CallSite, Interceptor
from ray_syncval._validation.model import overwrite
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.stand_ins import MadeUpWorld, unequal_calls

T = TypeVar("T")
_STEP = "The model or `step`"
_STEP_FIX = (
    "Skip that call in evaluation mode, as `validate` combines the ranks itself. If ranks share "
    f"one batch on purpose, as under tensor or context parallelism, pass {GROUP_ADVICE}."
)
_METRIC_FIX = "Turn its communication off, as `validate` combines the ranks itself."
# What ranks broadcast, and what they took for granted that they would have received.
Broadcasts = tuple[set[int], dict[int, str]]


class Isolation:
    def __init__(self, interceptor: Interceptor, metrics: Any, device: torch.device | None) -> None:
        self._interceptor = interceptor
        self._metrics = metrics
        self._device = device
        self.meet: Callable[[CallSite], None] | None = None
        self.unconfirmed: str | None = None  # A collective that a second run did not repeat.
        self._world = MadeUpWorld(self._meet, alone=False)
        self._may_repeat = True  # For the first batch, and for any after one that was repeated.
        self._has_repeated = False
        self._sent: set[int] = set()
        self._assumed: dict[int, str] = {}

    # `step` and `update` run for each batch, so they spell `_run` out, to save a call.

    def step(self, step: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        # A step may change its batch. A whole copy is made only where a second run is likely.
        if self._may_repeat:
            spare, self._may_repeat = _spare(batch), self._has_repeated
        else:
            spare = batch if type(batch) is list else _shallow(batch)
        world = self._interceptor.handler = self._world
        try:
            result = step(model, batch)
        except Exception as error:
            _explain(_STEP, world, error)
            raise
        finally:
            self._interceptor.handler = None
        if world.first is None:
            return result
        _explain(_STEP, world)
        first = _cloned(result)
        self._may_repeat = self._has_repeated = True
        self._renew((batch, spare))
        return self._confirm(_STEP, lambda: _cloned(step(model, _spare(spare))), world, first)

    def update(self, scorer: Scorer, position: BatchPosition, output: Any, target: Any) -> None:
        world = self._interceptor.handler = self._world
        try:
            scorer.update(position, output, target)
        except Exception as error:
            _explain("A metric", world, error)
            raise
        finally:
            self._interceptor.handler = None
        if world.first is not None:
            _explain("A metric", world)
            self._renew((output, target))
            for name, (metric, pick) in named_metrics(self._metrics).items():
                given = metric if pick is None else (metric, pick)
                self._confirm_metric(name, given, position, (output, target))

    def compute(self, compute: Callable[..., T], *args: Any) -> T:
        """Run what takes all ranks' rows, or all of this rank's, as one process would."""
        alone, what = MadeUpWorld(alone=True), "A metric's `compute`"
        groups = dist.get_pg_count()
        result = self._run(alone, what, compute, *args)
        if dist.get_pg_count() != groups:
            raise SetupError(
                f"{what} made a process group, but it runs without the other ranks, so a later "
                "`new_group` would hang. Make the group before the pass."
            )
        # Code that did not ask for the number of ranks may have noted it earlier.
        doubtful = alone.first and not alone.asked_size
        if doubtful and not _alike(
            result, self._run(MadeUpWorld(alone=False), what, compute, *args)
        ):
            _refuse(what, alone.first)
        return result

    def broadcasts(self) -> Broadcasts | None:
        return (self._sent, self._assumed) if self._sent or self._assumed else None

    def _meet(self, origin: CallSite) -> None:
        if self.meet is None:
            raise unequal_calls(origin)
        self.meet(origin)

    def _renew(self, inputs: Any) -> None:
        """Leave the world of the last call, and undo what its collectives did to `inputs`."""
        world, self._world = self._world, MadeUpWorld(self._meet, alone=False)
        held = {_storage(leaf) for leaf in leaves(inputs)}
        for tensor, values in reversed(world.writes):
            if _storage(tensor) in held:
                overwrite(tensor, values)

    def _confirm_metric(self, name: str, metric: Any, position: BatchPosition, pair: Any) -> None:
        def updated() -> Scorer:
            scorer = Scorer({name: metric}, self._device, warns=False)
            scorer.update(position, *_cloned(pair))
            return scorer

        def result(scorer: Scorer) -> Any:
            state = scorer.states(at_root=False) | scorer.states(at_root=True)
            try:
                return scorer.compute([state])
            except Exception:  # One batch may be too little for a score.
                return wire.dumps(state)

        what, world = f"Metric {name!r}", MadeUpWorld(self._meet, alone=False)
        scorer = self._run(world, what, updated)
        if world.first is not None:
            first = self._run(MadeUpWorld(alone=True), what, result, scorer)
            self._confirm(what, lambda: result(updated()), world, first)

    def _confirm(self, what: str, again: Callable[[], T], world: MadeUpWorld, first: T) -> T:
        """The result of a process that is alone, if it is the one found among copies."""

        def repeat(within: MadeUpWorld) -> T:
            with preserved_randomness(device=self._device):
                return self._run(within, what, again, origin=world.first)

        try:
            alone = repeat(second := MadeUpWorld(self._meet, alone=True))
        except SetupError:  # The code may have noted its rank earlier, and trip over rank 0.
            alone = repeat(second := MadeUpWorld(self._meet, alone=True, keeps_rank=True))
        if not second.first and not second.asked_size:  # It may have kept the made-up values.
            self.unconfirmed = str(world.first)
        # The first run drew other random numbers than the later ones do.
        if not _alike(first, alone) and not _alike(
            repeat(MadeUpWorld(self._meet, alone=False)), alone
        ):
            _refuse(what, world.first)
        self._sent |= world.sent
        if world.kept:
            garbling = MadeUpWorld(self._meet, alone=False, garbles_broadcasts=True)
            try:
                matters = not _alike(repeat(garbling), alone)
            except SetupError:
                matters = True
            for tensor, values in reversed(garbling.writes):
                overwrite(tensor, values)
            if matters:
                self._assumed |= dict.fromkeys(world.kept, _refusal(what, world.first))
        return alone

    def _run(
        self, world: MadeUpWorld, what: str, fn: Callable[..., T], *args: Any, origin: Any = None
    ) -> T:
        self._interceptor.handler = world
        try:
            result = fn(*args)
        except Exception as error:
            _explain(what, world, error, origin)
            raise
        finally:
            self._interceptor.handler = None
        _explain(what, world)
        return result


def _explain(
    what: str, world: MadeUpWorld, error: Exception | None = None, origin: Any = None
) -> None:
    """Refuse if a collective had no stand-in, or if one may be why the code raised."""
    if world.refused:
        _refuse(what, world.refused, error)
    if error is not None and (origin := world.first or origin):
        message = f"{_refusal(what, origin)} Without the other ranks: {describe(error)}"
        raise SetupError(message) from error


@contextmanager
def as_one_process() -> Iterator[None]:
    """Within the block, `torch.distributed` answers as if this rank were the only one."""
    interceptor = Interceptor()
    with interceptor.installed():
        interceptor.handler = MadeUpWorld(alone=True)
        yield


def require_same_broadcasts(by_rank: Sequence[Broadcasts | None]) -> None:
    """Refuse if a result rests on values that a rank kept, and that no source would have sent."""
    sent = set().union(*(each[0] for each in by_rank if each))
    for rank, each in enumerate(by_rank):
        for checksum, message in each[1].items() if each else ():
            if checksum not in sent:
                raise SetupError(message, ranks=[rank])


def _refusal(what: str, origin: CallSite | None) -> str:
    return (
        f"{what} communicates with other ranks, through {origin}, and its result depends on them. "
        "The ranks score different batches, so that would hang or mix them up. "
        + (_STEP_FIX if what == _STEP else _METRIC_FIX)
    )


def _refuse(what: str, origin: CallSite | None, cause: Exception | None = None) -> NoReturn:
    raise SetupError(_refusal(what, origin)) from cause


def _shallow(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _spare(batch: Any) -> Any:
    with suppress(Exception):  # Other people's containers may not be built as we build them.
        batch = _cloned(batch)
    return _shallow(batch)


def _cloned(value: Any) -> Any:
    return map_tensors(value, torch.clone)


def _storage(value: Any) -> int | None:
    plain = type(value) is Tensor and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if plain else None


def _alike(one: Any, other: Any, depth: int = 4) -> bool:
    """Equal, but for the rounding of a sum over copies that is divided again."""
    ones, others = list(leaves(one)), list(leaves(other))
    return len(ones) == len(others) and all(
        _leaves_alike(a, b, depth) for a, b in zip(ones, others, strict=True)
    )


def _leaves_alike(one: Any, other: Any, depth: int) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if not one.is_floating_point() or not one.numel():
            return torch.equal(one, other)
        slack = max(1e-5, 2 * torch.finfo(one.dtype).eps)
        typical = one.nan_to_num(0, 0, 0).abs().double().mean().item()
        return torch.allclose(one, other, slack, slack * typical, equal_nan=True)
    if isinstance(one, np.ndarray | np.generic | float):
        one, other = np.asarray(one), np.asarray(other)
        if one.dtype.kind == other.dtype.kind == "f":
            return _leaves_alike(
                torch.tensor(one), torch.tensor(other).to(torch.tensor(one)), depth
            )
        return np.array_equal(one, other)
    if hasattr(one, "__dict__") and type(one) is type(other):
        return one is other or not depth or _alike(vars(one), vars(other), depth - 1)
    return bool(one == other)
