"""Our errors, and the phrases they share."""

from collections.abc import Iterable, Sequence


class SyncValError(RuntimeError):
    """The base of every error that ray_syncval raises."""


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
