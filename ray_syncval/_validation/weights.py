"""Makes sure that every rank scores the model that rank 0 would save."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.log import caveat
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._exchange.layout import GROUP_ADVICE, Ranks, Ties, joined
from ray_syncval._tensors.values import map_tensors
from ray_syncval._validation.checksums import checksums
from ray_syncval._validation.meshes import Piece
from ray_syncval._validation.model import Model, overwrite
from ray_syncval._validation.state import State


class Summary(NamedTuple):
    """One rank's model, for the ranks to compare."""

    tensors: list[int]
    parameters: int  # How many of the tensors, from the start, are parameters.
    pieces: dict[int, Piece]
    extras: dict[str, int]
    ties: Ties


class _Loan(NamedTuple):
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

    def checksums(self, ties: Ties | None = None) -> Summary:
        state = self._state
        self._extras = state.extras()
        self._start = _marks(state, self._extras)
        return Summary(
            [self._start[name][1] for name in state.tensors],
            len(state.parameters),
            {
                n: state.pieces[name] + self._model.piece_within(name)
                for n, name in enumerate(state.tensors)
                if name in state.pieces
            },
            {name: self._start[name][1] for name in self._extras},
            ties or self._model.ties(),
        )

    def moved(self) -> list[str]:
        """What has changed since the ranks agreed. A cache that only grew is not counted."""
        self._model.reshard()
        state = State(self._model)
        return [
            name
            for name, (shape, checksum) in _marks(state, state.extras()).items()
            if (before := self._start.get(name))
            and checksum != before[1]
            and (shape == before[0] or name not in state.unsaved)
        ]

    @contextmanager
    def of_rank_zero(self, summaries: Sequence[Summary], exchange: Exchange) -> Iterator[None]:
        """Lend each rank what differs from its own, from the lowest rank that should hold it."""
        with ExitStack() as undo:
            if self._extras:
                with suppress(Exception):
                    undo.callback(
                        self._restore, copy.deepcopy(self._extras), summaries[exchange.rank]
                    )
            if summaries.count(summaries[0]) != len(summaries):
                peers = _peers([each.ties for each in summaries])
                if loans := _loans(summaries, peers):
                    self._lend(loans, summaries, exchange, undo)
                if doubt := _between_parts(summaries, peers):
                    name = self._name(doubt, exchange)
                    _warn_of_parts(doubt, name, exchange.rank)
            yield

    def _name(self, loan: _Loan, exchange: Exchange) -> str:
        """Only the lender is sure to have the tensor."""
        mine = exchange.rank == loan.lender
        names = exchange.all_gather(lambda: [*self._state.tensors][int(loan.item)] if mine else "")
        return names[loan.lender]

    def _of_own_parts(self, drifted: list[_Loan], exchange: Exchange) -> list[_Loan]:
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
        self, loans: list[_Loan], summaries: Sequence[Summary], exchange: Exchange, undo: ExitStack
    ) -> None:
        rank, names = exchange.rank, list(self._state.tensors)
        drifted = [
            loan
            for loan in loans
            if isinstance(loan.item, int) and loan.item < summaries[loan.lender].parameters
        ]
        if drifted:
            ties = [each.ties for each in summaries]
            team = _teams(ties)
            if apart := [loan for loan in drifted if team[loan.lender] != team[loan.borrower]]:
                raise _refusal(apart, self._name(apart[0], exchange), ties)
            if parts := self._of_own_parts(drifted, exchange):
                _warn_of_parts(parts[0], self._name(parts[0], exchange), rank)
                kept = set(parts)
                loans = [loan for loan in loans if loan not in kept]
                drifted = [loan for loan in drifted if loan not in kept]
        if drifted:
            _warn_of_drift(drifted, self._name(drifted[0], exchange), ties, rank)
        own = self._extras | dict(enumerate(self._state.tensors.values()))
        lent = exchange.all_gather(
            lambda: {
                item: map_tensors(own[item], torch.clone)  # Sending fixes a storage's size.
                for item in {loan.item for loan in loans if loan.lender == rank}
            }
        )

        def borrow() -> list[str]:
            wanted = {}
            for lender, _, item in (loan for loan in loans if loan.borrower == rank):
                values = lent[lender][item]
                if isinstance(item, str):
                    wanted[item] = values
                    continue
                if own[item].shape != values.shape:
                    raise SetupError(
                        f"The model's {names[item]!r} has another shape than on rank {lender}."
                    )
                undo.callback(overwrite, own[item], own[item].detach().to("cpu", copy=True))
                overwrite(own[item], values)
            if wanted:
                with suppress(Exception):  # Then they still differ below.
                    self._state.load_extras(self._extras | wanted)
            torch.clear_autocast_cache()
            self._start = _marks(self._state, self._state.extras())
            expected = zip(wanted, checksums(wanted.values()), strict=True)
            return [name for name, mark in expected if self._start.get(name, (0, 0))[1] != mark]

        stuck = {r: found for r, found in enumerate(exchange.all_gather(borrow)) if found}
        if stuck and rank == 0:
            caveat(
                "state-differs",
                f"The model's {next(iter(stuck.values()))[0]!r} on {name_ranks(stuck)} differs "
                "from rank 0's, and `load_state_dict` does not set it. If the output depends on "
                "it, the score mixes the ranks' models. Build the same model on every rank.",
            )

    def _restore(self, extras: dict[str, Any], before: Summary) -> None:
        now = self._state.extras()
        if dict(zip(now, checksums(now.values()), strict=True)) != before.extras:
            with suppress(Exception):  # What cannot be set was not lent either.
                self._state.load_extras(extras)


def _marks(state: State, extras: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    values = state.tensors | extras | state.unsaved
    shapes = (getattr(value, "shape", None) for value in values.values())
    return dict(zip(values, zip(shapes, checksums(values.values()), strict=True), strict=True))


def _peers(ties: Sequence[Ties]) -> list[list[int]]:
    """The groups of ranks that should hold the same layers.

    With `data_parallel`, the ranks of one seat may each hold another part of the model.
    """
    everyone = tuple(range(len(ties)))
    groups = [each.given or everyone for each in ties] + [e.copies for e in ties if e.copies]
    numbers = joined(groups, len(ties))
    return [[rank for rank in everyone if numbers[rank] == n] for n in range(max(numbers) + 1)]


def _teams(ties: Sequence[Ties]) -> Ranks:
    """A number for each rank, which is the same for ranks that the model links."""
    return joined(
        (g for each in ties for g in each.split + each.mirrored + each.wrapped), len(ties)
    )


def _loans(summaries: Sequence[Summary], groups: list[list[int]]) -> list[_Loan]:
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
                    loans.append(_Loan(lender, rank, item))
    return loans


def _between_parts(summaries: Sequence[Summary], groups: list[list[int]]) -> _Loan | None:
    """A tensor that differs between ranks which the model links, and `data_parallel` does not."""
    team = _teams([each.ties for each in summaries])
    firsts: dict[int, int] = {}
    for rank in map(min, groups):
        first = firsts.setdefault(team[rank], rank)
        one, other = summaries[first], summaries[rank]
        if _outline(one) == _outline(other):
            for item, checksum in enumerate(one.tensors):
                same_piece = one.pieces.get(item) == other.pieces.get(item)
                if same_piece and checksum != other.tensors[item]:
                    return _Loan(first, rank, item)
    return None


def _outline(summary: Summary) -> Any:
    cuts = {item: [length for _, length in piece] for item, piece in summary.pieces.items()}
    return len(summary.tensors), {item: lengths for item, lengths in cuts.items() if lengths}


def _difference(loans: list[_Loan], name: str) -> str:
    others = name_ranks(sorted({loan.borrower for loan in loans}))
    return f"The weights on {others} differ from rank {loans[0].lender}'s, as in {name!r}"


def _warn_of_parts(loan: _Loan, name: str, rank: int) -> None:
    if rank == 0:
        caveat(
            "weights-differ",
            f"{_difference([loan], name)}. Each rank uses its own, which is right if they are "
            "different parts of the model, such as experts. If they are copies, no checkpoint "
            "reproduces the score: build them with one seed, and keep them equal.",
        )


def _warn_of_drift(drifted: list[_Loan], name: str, ties: Sequence[Ties], rank: int) -> None:
    if rank == 0:
        undeclared = ties[0].split and ties[0].given is None
        caveat(
            "weights-differ",
            f"{_difference(drifted, name)}, though the model is wrapped. Rank "
            f"{drifted[0].lender}'s weights are scored. Check that every rank loads the same "
            "checkpoint and steps the same optimizer."
            + (f" If that layer is split by hand, pass {GROUP_ADVICE}." if undeclared else ""),
        )


def _refusal(apart: list[_Loan], name: str, ties: Sequence[Ties]) -> SetupError:
    """For parameters that differ between ranks that nothing keeps in step."""
    if ties[0].given is not None:
        fix = (
            "though `data_parallel` says that they hold the same part of one model. Pass the axis "
            "along which the data differs, and build that part alike along it."
        )
    elif any(each.split or each.mirrored or each.wrapped for each in ties):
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
