"""Our errors, and the phrases they share."""

from collections.abc import Iterable, Sequence


class SyncValError(RuntimeError):
    """The base of every error that ray_syncval raises.

    `ranks` holds the ranks at fault, in order. It is empty if the cause lies with no rank in
    particular.

    Example:
        >>> try:
        ...     validate(model, [], {"loss": nn.MSELoss()})
        ... except SyncValError as error:
        ...     print(type(error).__name__)
        SetupError
    """

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = tuple(sorted(ranks))


class SetupError(SyncValError):
    """A set-up is refused, as it would give a wrong number or none. A retry would fail again.

    Example:
        >>> try:
        ...     validate(model, loader, {"loss": nn.MSELoss})
        ... except SetupError as error:
        ...     print(error)
        `validate` failed on rank 0: Metric 'loss' is a class. Pass MSELoss(...).
    """


class RankError(SyncValError):
    """The `ranks` have raised, left or died, so the call fails on all ranks.

    Example:
        >>> try:
        ...     validate(model, loader, {"loss": nn.MSELoss()}, step=lambda model, batch: 1 / 0)
        ... except RankError as error:
        ...     print(error.ranks, error)
        (0,) `validate` failed on rank 0: ZeroDivisionError: division by zero
    """


class RankTimeoutError(SyncValError):
    """The `ranks` did not come to a call within `timeout`.

    Example:
        >>> try:
        ...     scores = reduce_metrics({"loss": 0.5}, timeout=60)
        ... except RankTimeoutError as error:
        ...     print("Still waiting for", error.ranks)
    """


class LimitError(SyncValError):
    """Something is past a stated limit. The message names the option that raises it, if one does.

    Example:
        >>> try:
        ...     scores = validate(model, loader, {"loss": nn.MSELoss()}, max_exchange_bytes=2**20)
        ... except LimitError:
        ...     scores = validate(model, loader, {"loss": nn.MSELoss()})
    """


# What other ranks may have to raise for an error, by the name under which it travels.
KINDS = {
    kind.__name__: kind
    for kind in (SetupError, RankTimeoutError, LimitError, RankError, SyncValError)
}


def kind_of(error: BaseException) -> type[SyncValError]:
    """The public class of one of our errors, and RankError for any other."""
    return next((kind for kind in KINDS.values() if isinstance(error, kind)), RankError)


def describe(error: BaseException) -> str:
    """An exception as one string that any rank can print."""
    if isinstance(error, SyncValError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def name_ranks(ranks: Iterable[int], most: int = 16) -> str:
    """'rank 1', or 'ranks 1, 2 and 5'."""
    names = [str(rank) for rank in sorted(ranks)]
    if len(names) == 1:
        return f"rank {names[0]}"
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"


def by_rank(texts: Sequence[str | None], most: int = 4) -> str:
    """Each distinct text behind the ranks that hold it: 'rank 0: a; ranks 1 and 2: b'."""
    holders: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        if text is not None:
            holders.setdefault(text, []).append(rank)
    parts = [f"{name_ranks(ranks)}: {text}" for text, ranks in holders.items()]
    if len(parts) > most:
        parts[most:] = [f"and {len(parts) - most} more"]
    return "; ".join(parts)


def odd_ranks(values: Sequence[object]) -> list[int]:
    """The ranks whose value is not rank 0's."""
    return [rank for rank, value in enumerate(values) if value != values[0]]
