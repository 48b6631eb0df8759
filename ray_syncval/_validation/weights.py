"""Makes sure that every rank scores the model that rank 0 would save."""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.warn import warn
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import GROUP_ADVICE, ParallelGroups, Ranks, joined
from ray_syncval._tensors.batches import map_tensors, placed_like, to_host
from ray_syncval._tensors.checksums import checksums, glances, is_large, version
from ray_syncval._validation.model import (
    Model,
    Piece,
    is_partitioned,
    is_spread,
    local_part,
    overwrite,
    piece_of,
    spec_of,
)

_PARTS = (
    ". Each rank uses its own, which is right if they are different parts of the model, such as "
    "experts. If they are copies, no checkpoint reproduces the score: build them with one seed, "
    "and keep them equal."
)
_DRIFTED = (
    ", though the model is wrapped. Rank {}'s weights are scored. Check that every rank loads the "
    "same checkpoint and steps the same optimizer."
)


class State:
    """The parts of a model's state that another rank may hold too."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.tensors: dict[str, Tensor] = {}
        self.pieces: dict[str, Piece] = {}
        self.unsaved: dict[str, Tensor | None] = {}  # Buffers that no checkpoint holds.
        if model.fsdp1:
            self._add_flat_parameters()
        else:
            for name, parameter in model.inner.named_parameters():
                if not is_partitioned(parameter):
                    self._add(name, parameter)
        self.parameters = set(self.tensors)
        for path, module in model.inner.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is None:  # The pass may fill it, with a first hidden state.
                    self.unsaved[f"{path}.{name}".lstrip(".")] = None
                elif name not in module._non_persistent_buffers_set:
                    self._add(f"{path}.{name}".lstrip("."), buffer)
                elif not nn.parameter.is_lazy(buffer):
                    self.unsaved[f"{path}.{name}".lstrip(".")] = local_part(buffer)
        self._metadata = None

    def _add(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise SetupError(f"{name!r} has no values yet. Run the lazy model once first.")
        if (spec := spec_of(tensor)) is None:
            self.tensors[name] = tensor
        elif spec.mesh.get_coordinate() is not None:
            self._add_piece(name, local_part(tensor), piece_of(spec))

    def _add_flat_parameters(self) -> None:
        wrappers = set(map(id, self._model.fsdp1))  # A module may define ==, as torchmetrics' do.
        for path, module in self._model.inner.named_modules():
            if id(module) in wrappers and (handle := module._handle):
                piece = ((module.rank, module.world_size),) if handle.uses_sharded_strategy else ()
                shard = getattr(handle.flat_param, "_local_shard", handle.flat_param)
                self._add_piece(f"{path}._flat_param".lstrip("."), shard, piece)

    def _add_piece(self, name: str, tensor: Tensor, piece: Piece) -> None:
        # No other rank holds a piece of a tensor that is cut into one for each.
        if math.prod(length for _, length in piece) < dist.get_world_size():
            self.tensors[name], self.pieces[name] = tensor, piece

    def glances(self) -> dict[str, tuple[int, int]]:
        """For each large parameter, what shows that it was written to without reading it all."""
        large = {n: t for n, t in self.tensors.items() if n in self.parameters and is_large(t)}
        found = zip(map(version, large.values()), glances(large.values()), strict=True)
        return dict(zip(large, found, strict=True))

    def extras(self) -> dict[str, Any]:
        """What modules save beside parameters and buffers, such as packed quantized weights."""
        model = self._model
        if not any(map(_saves_more, model.modules)):
            return {}
        saved: Any = {}
        with suppress(Exception):  # A model that cannot be saved may still be scored.
            if not model.fsdp1:
                saved = model.inner.state_dict()
            else:  # Its `state_dict` gathers the shards.
                for path, module in model.inner.named_modules():
                    if _overrides(module, "get_extra_state"):
                        saved[f"{path}._extra_state".lstrip(".")] = module.get_extra_state()
        self._metadata = getattr(saved, "_metadata", None)
        names = {name for name, _ in model.inner.named_parameters()} | self.tensors.keys()
        known = set(map(_address, self.tensors.values())) - {None}
        return {
            name: value
            for name, value in saved.items()
            if name not in names and not is_spread(value) and _address(value) not in known
        }

    def load_extras(self, extras: dict[str, Any]) -> None:
        """Each tensor goes to the device of the one that it replaces."""
        given: Any = OrderedDict(copy.deepcopy(extras))
        for name, own in self.extras().items():
            if name in given:
                given[name] = placed_like(given[name], own)
        if self._model.fsdp1:
            for name, value in given.items():
                self._model.inner.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
        else:
            given._metadata = self._metadata
            self._model.inner.load_state_dict(given, strict=False)


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _saves_more(module: nn.Module) -> bool:
    methods = "get_extra_state", "_save_to_state_dict", "state_dict"
    return bool(module._state_dict_hooks) or any(_overrides(module, name) for name in methods)


def _address(value: Any) -> int | None:
    try:
        return value.data_ptr() if isinstance(value, Tensor) else None
    except RuntimeError:  # A sparse tensor has none.
        return None


class Summary(NamedTuple):
    """One rank's model, for the ranks to compare."""

    tensors: list[int]
    parameters: int  # How many of the tensors, from the start, are parameters.
    pieces: dict[int, Piece]
    extras: dict[str, int]
    parallel_groups: ParallelGroups


class WeightCopy(NamedTuple):
    lender: int
    borrower: int
    item: int | str  # The number of a tensor, or the name of an extra.


class Weights:
    """Compares each part of a model's state between the ranks that should hold the same one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = State(model)
        self._extras: dict[str, Any] = {}
        self._start: dict[str, tuple[Any, int]] = {}
        self._glances: dict[str, tuple[int, int]] = {}

    def checksums(self, parallel_groups: ParallelGroups) -> Summary:
        """The only time in a pass that all the weights are read."""
        state = self._state
        self._extras = state.extras()
        self._start = _marks(state.tensors | self._extras | state.unsaved)
        self._glances = state.glances()
        return Summary(
            [self._start[name][1] for name in state.tensors],
            len(state.parameters),
            {
                n: state.pieces[name] + self._model.piece_within(name)
                for n, name in enumerate(state.tensors)
                if name in state.pieces
            },
            {name: self._start[name][1] for name in self._extras},
            parallel_groups,
        )

    def moved(self) -> list[str]:
        """What has changed since the ranks agreed. A cache that only grew is not counted."""
        self._model.reshard()
        state = State(self._model)
        values = state.tensors | state.extras() | state.unsaved
        for name, _ in state.glances().items() & self._glances.items():
            del values[name]
        return [
            name
            for name, (shape, checksum) in _marks(values).items()
            if (before := self._start.get(name))
            and checksum != before[1]
            and (shape == before[0] or name not in state.unsaved)
        ]

    @contextmanager
    def use_rank0_weights(self, summaries: Sequence[Summary], exchange: Exchange) -> Iterator[None]:
        """Lend each rank what differs from its own, from the lowest rank that should hold it."""
        with ExitStack() as undo:
            if self._extras:
                with suppress(Exception):  # On the host, as the scales of 4-bit weights are large.
                    saved = copy.deepcopy(to_host(self._extras))
                    undo.callback(self._restore, saved, summaries[exchange.rank])
            if summaries.count(summaries[0]) != len(summaries):
                peers = _peers([each.parallel_groups for each in summaries])
                if loans := _loans(summaries, peers):
                    self._lend(loans, summaries, exchange, undo)
                if doubt := _between_parts(summaries, peers):
                    self._warn([doubt], exchange, _PARTS)
            yield

    def _name(self, loan: WeightCopy, exchange: Exchange) -> str:
        """Only the lender is sure to have the tensor."""
        mine = exchange.rank == loan.lender
        names = exchange.all_gather(lambda: [*self._state.tensors][int(loan.item)] if mine else "")
        return names[loan.lender]

    def _warn(self, loans: list[WeightCopy], exchange: Exchange, rest: str) -> None:
        name = self._name(loans[0], exchange)
        if exchange.rank == 0:
            warn(_difference(loans, name) + rest, name="weights-differ")

    def _of_own_parts(self, drifted: list[WeightCopy], exchange: Exchange) -> list[WeightCopy]:
        """The loans that would overwrite what a borrower shards apart from its lender."""
        names = list(self._state.tensors)
        found = exchange.all_gather(
            lambda: [
                loan
                for loan in drifted
                if loan.borrower == exchange.rank
                and self._model.shards_without(names[int(loan.item)], loan.lender)
            ]
        )
        return [loan for loans in found for loan in loans]

    def _lend(
        self,
        loans: list[WeightCopy],
        summaries: Sequence[Summary],
        exchange: Exchange,
        undo: ExitStack,
    ) -> None:
        rank, names = exchange.rank, list(self._state.tensors)
        drifted = [
            loan
            for loan in loans
            if isinstance(loan.item, int) and loan.item < summaries[loan.lender].parameters
        ]
        if drifted:
            parallel_groups = [each.parallel_groups for each in summaries]
            team = _teams(parallel_groups)
            if apart := [loan for loan in drifted if team[loan.lender] != team[loan.borrower]]:
                raise _refusal(apart, self._name(apart[0], exchange), parallel_groups)
            if parts := self._of_own_parts(drifted, exchange):
                self._warn(parts[:1], exchange, _PARTS)
                kept = set(parts)
                loans = [loan for loan in loans if loan not in kept]
                drifted = [loan for loan in drifted if loan not in kept]
        if drifted:
            undeclared = parallel_groups[0].tensor_parallel and parallel_groups[0].given is None
            advice = f" If that layer is split by hand, pass {GROUP_ADVICE}." if undeclared else ""
            self._warn(drifted, exchange, _DRIFTED.format(drifted[0].lender) + advice)
        own = self._extras | dict(enumerate(self._state.tensors.values()))
        lent = exchange.all_gather(
            lambda: {
                item: map_tensors(own[item], _on_host)  # Sending fixes a storage's size.
                for item in {loan.item for loan in loans if loan.lender == rank}
            }
        )

        def borrow() -> list[str]:
            wanted, marks = {}, {}
            for lender, _, item in (loan for loan in loans if loan.borrower == rank):
                values = lent[lender][item]
                if isinstance(item, str):
                    wanted[item], marks[item] = values, summaries[lender].extras[item]
                    continue
                if own[item].shape != values.shape:
                    raise SetupError(
                        f"The model's {names[item]!r} has another shape than on rank {lender}."
                    )
                undo.callback(overwrite, own[item], _on_host(own[item]))
                overwrite(own[item], values)
                self._start[names[item]] = values.shape, summaries[lender].tensors[item]
            if wanted:
                with suppress(Exception):  # Then they still differ below.
                    self._state.load_extras(self._extras | wanted)
                self._start |= _marks(self._state.extras())
            torch.clear_autocast_cache()
            return [name for name in wanted if self._start.get(name, (0, 0))[1] != marks[name]]

        stuck = {r: found for r, found in enumerate(exchange.all_gather(borrow)) if found}
        if stuck and rank == 0:
            warn(
                f"The model's {next(iter(stuck.values()))[0]!r} on {name_ranks(stuck)} differs "
                "from rank 0's, and `load_state_dict` does not set it. If the output depends on "
                "it, the score mixes the ranks' models. Build the same model on every rank.",
                name="state-differs",
            )

    def _restore(self, extras: dict[str, Any], before: Summary) -> None:
        now = self._state.extras()
        if dict(zip(now, checksums(now.values()), strict=True)) != before.extras:
            with suppress(Exception):  # What cannot be set was not lent either.
                self._state.load_extras(extras)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _marks(values: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    shapes = (getattr(value, "shape", None) for value in values.values())
    return dict(zip(values, zip(shapes, checksums(values.values()), strict=True), strict=True))


def _peers(parallel_groups: Sequence[ParallelGroups]) -> list[list[int]]:
    """The groups of ranks that should hold the same layers.

    With `data_parallel`, the ranks of one dp_rank may each hold another part of the model.
    """
    everyone = tuple(range(len(parallel_groups)))
    groups = [each.given or everyone for each in parallel_groups]
    groups += [each.copies for each in parallel_groups if each.copies]
    numbers = joined(groups, len(parallel_groups))
    return [[rank for rank in everyone if numbers[rank] == n] for n in range(max(numbers) + 1)]


def _teams(parallel_groups: Sequence[ParallelGroups]) -> Ranks:
    """A number for each rank, which is the same for ranks that the model links."""
    return joined(chain.from_iterable(map(_links, parallel_groups)), len(parallel_groups))


def _links(groups: ParallelGroups) -> tuple[Ranks, ...]:
    return groups.tensor_parallel + groups.replicated + groups.data_parallel


def _loans(summaries: Sequence[Summary], groups: list[list[int]]) -> list[WeightCopy]:
    loans = []
    for peers in groups:
        first = min(peers)
        if odd := [r for r in peers if _outline(summaries[r]) != _outline(summaries[first])]:
            raise SetupError(
                f"The model on {name_ranks(odd)} has other layers than rank {first}'s. If the "
                f"ranks hold parts of one model, as in a pipeline, pass {GROUP_ADVICE}.",
                ranks=odd,
            )
        holders: dict[Any, tuple[int, int]] = {}
        for rank in sorted(peers):
            own = summaries[rank]
            items: list[tuple[Any, int]] = [*enumerate(own.tensors), *own.extras.items()]
            for item, checksum in items:
                lender, wanted = holders.setdefault((item, own.pieces.get(item)), (rank, checksum))
                if checksum != wanted:
                    loans.append(WeightCopy(lender, rank, item))
    return loans


def _between_parts(summaries: Sequence[Summary], groups: list[list[int]]) -> WeightCopy | None:
    """A tensor that differs between ranks which the model links, and `data_parallel` does not."""
    team = _teams([each.parallel_groups for each in summaries])
    firsts: dict[int, int] = {}
    for rank in map(min, groups):
        first = firsts.setdefault(team[rank], rank)
        one, other = summaries[first], summaries[rank]
        if _outline(one) == _outline(other):
            for item, checksum in enumerate(one.tensors):
                same_piece = one.pieces.get(item) == other.pieces.get(item)
                if same_piece and checksum != other.tensors[item]:
                    return WeightCopy(first, rank, item)
    return None


def _outline(summary: Summary) -> Any:
    cuts = {item: [length for _, length in piece] for item, piece in summary.pieces.items()}
    return len(summary.tensors), {item: lengths for item, lengths in cuts.items() if lengths}


def _difference(loans: list[WeightCopy], name: str) -> str:
    others = name_ranks(sorted({loan.borrower for loan in loans}))
    return f"The weights on {others} differ from rank {loans[0].lender}'s, as in {name!r}"


def _refusal(
    apart: list[WeightCopy], name: str, parallel_groups: Sequence[ParallelGroups]
) -> SetupError:
    """For parameters that differ between ranks that nothing keeps in step."""
    if parallel_groups[0].given is not None:
        fix = (
            "though `data_parallel` says that they hold the same part of one model. Pass the axis "
            "along which the data differs, and build that part alike along it."
        )
    elif any(map(_links, parallel_groups)):
        fix = (
            "and the model is wrapped over a part of the ranks only, so the layout is ambiguous. "
            f"If the groups hold parts of one model, pass {GROUP_ADVICE}. If each has a model of "
            "its own, score one at a time: load its weights into a copy on every rank."
        )
    else:
        fix = (
            "so the ranks do not hold one model. If every rank trains it, wrap it with "
            "ray.train.torch.prepare_model or DistributedDataParallel, and pass the wrapped model. "
            "If only rank 0 keeps it up to date, as with a moving average, send it first: "
            "for p in model.parameters(): torch.distributed.broadcast(p.data, 0). "
            f"If the ranks hold parts of one model, pass {GROUP_ADVICE}."
        )
    others = sorted({loan.borrower for loan in apart})
    return SetupError(f"{_difference(apart, name)}, {fix}", ranks=others)
