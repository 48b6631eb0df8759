"""Watches what a sharded model or its `step` sends between ranks that got different batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from ray_syncval._base.errors import SetupError
from ray_syncval._exchange.layout import GROUP_ADVICE, Layout, Ranks, largest_in
from ray_syncval._tensors.values import leaves
from ray_syncval._validation.interception import Call, CallSite, call_site
from ray_syncval._validation.meshes import ranks_of
from ray_syncval._validation.stand_ins import MadeUpWorld, reduction_of

_SUMS = ("allreduce", "all_reduce")
_GATHERS = ("allgather", "all_gather", "_allgather")


class Crossings:
    """Such a sum or gather may only log, or it may belong to an axis that the model does not show.

    A refusal waits for the next exchange, since other ranks may be inside the model until then.
    """

    def __init__(self, layout: Layout, wrapped: Iterable[Ranks]) -> None:
        self._wrapped = [set(ranks) for ranks in wrapped]
        self._layout = layout
        self._is_cut = False
        self._tried: set[CallSite] = set()
        self._suspect: CallSite | None = None
        self._refusal: SetupError | None = None
        self.mixing: str | None = None  # The first collective that carried values.

    @property
    def suspect(self) -> str | None:
        """A sum or gather whose effect has not been tried."""
        return str(self._suspect) if self._suspect else None

    def raise_refusal(self) -> None:
        if self._refusal is not None:
            raise self._refusal

    @contextmanager
    def cut(self) -> Iterator[None]:
        """Within the block, suspects get nothing from the other ranks."""
        self._is_cut = True
        try:
            yield
        finally:
            self._is_cut, self._suspect = False, None

    def __call__(self, call: Call) -> Any:
        ranks = ranks_of(call.group)
        if self._layout.seats_among(ranks) == 1 or (origin := call_site(call)).is_fsdp:
            return call.proceed()
        carries = _carries_values(call)
        if carries:
            self.mixing = self.mixing or str(origin)
        if not call.name.startswith(_SUMS + _GATHERS):
            return call.proceed()
        tensors = [each for each in leaves(call.args[0]) if isinstance(each, Tensor)]
        size = sum(each.nbytes for each in tensors)
        # The group decides as one, or some of its ranks would wait for the others.
        most, least, carried = largest_in(call.group, [size, -size, carries], tensors[0].device)
        if most != -least:  # The backend would abort the process, or hang.
            self._refusal = self._refusal or hidden_axis(str(origin))
            return MadeUpWorld(alone=False)(call)
        if carried and not self._may_depend_on(ranks, origin):
            if self._is_cut:
                self._tried.add(origin)
                with suppress(SetupError):  # It has no stand-in, and so keeps its warning.
                    return MadeUpWorld(alone=True)(call)
            elif origin not in self._tried:
                self._suspect = self._suspect or origin
        return call.proceed()

    def _may_depend_on(self, ranks: Ranks, origin: CallSite) -> bool:
        """Whether a right result may need these ranks: for a mean over all, or for a weight."""
        if len(ranks) == self._layout.seats and not self._layout.shared:
            return True
        by_dtensor = origin.module.startswith("torch.distributed.tensor")
        return by_dtensor and "experimental" not in origin.module and set(ranks) in self._wrapped


def hidden_axis(origin: str) -> SetupError:
    return SetupError(
        f"The model or `step` combines values through {origin}, between ranks that got different "
        f"batches. If those ranks should share one batch, pass {GROUP_ADVICE}. If not, skip that "
        "call in evaluation mode, as `validate` combines the ranks itself."
    )


def _carries_values(call: Call) -> bool:
    """Whether it may carry a batch's values, and not only sizes or a flag that all are done."""
    floats = [t for t in leaves(call.args) if isinstance(t, Tensor) and t.is_floating_point()]
    if floats and call.name.startswith(_SUMS) and floats[0].numel() == 1:
        is_sum = any(reduction_of(call) == each for each in (ReduceOp.SUM, ReduceOp.AVG))
        return is_sum and floats[0].item() not in (0, 1)
    return bool(floats)
