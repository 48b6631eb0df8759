"""The verdict on shares that the user made: every row once, refused, or not known."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_syncval._base.errors import SetupError
from ray_syncval._exchange.layout import Layout
from ray_syncval._sharding import counting
from ray_syncval._sharding.base import Gather
from ray_syncval._sharding.options import DataOptions
from ray_syncval._sharding.overlap import Coverage, Draw
from ray_syncval._sharding.row_sample import warn_if_shared
from ray_syncval._sharding.sketch import Sketch, unlike_first


class Account(NamedTuple):
    """What one rank has read of its own share."""

    first: Sketch
    last: Sketch
    sample: list[int]  # Of its rows' checksums.
    batches: int
    rows: int | None  # By the loader's count where there is one.
    draws: int  # How many loaders with indices lie behind the share.
    repeats: bool
    target_rows: int | None = None  # Where a wrapper stands between the loader and the pass.
    vouched: bool = False  # Whether our own trainer split the data.
    stated_rows: int | None = None  # The length of an IterableDataset.
    hint: str = ""  # Why rows may be missing.
    cut_off: int = 0  # The rows that a wrapper took from its loader's last batch.


def verify_shares(
    accounts: Sequence[Account],
    draws: Sequence[Draw],
    gather: Gather,
    layout: Layout,
    options: DataOptions,
) -> None:
    """Refuse on every rank, or warn on seat 0, unless the shares are seen to be right."""
    total, doubt = counting.total_of(each.rows for each in accounts), None
    may_overlap = False
    if layout.seats > 1 and not all(each.vouched for each in accounts):
        comparable = len({each.draws for each in accounts}) == 1
        found = [draw.coverage(gather) for draw in draws] if comparable else []
        total, doubt = _judge(accounts, found, total, options.expected_rows)
        may_overlap = not found or not all(each and each.same_data for each in found)
    counting.check_total(total, doubt, options, layout.seat)
    if layout.seat == 0 and may_overlap:
        warn_if_shared([each.sample for each in accounts])
    if layout.seat == 0 and any(each.repeats for each in accounts):
        counting.warn_of_repeats()


def _judge(
    accounts: Sequence[Account],
    found: Sequence[Coverage | None],
    total: int | None,
    expected: int | None,
) -> tuple[int | None, str | None]:
    """The number of rows, and the warning that they need unless the user expected as many."""
    known = [each for each in found if each is not None]
    all_known = bool(found) and len(known) == len(found)
    if all_known and all(each.complete for each in known):
        cut = sum(each.cut_off for each in accounts)
        return (total - cut, counting.unconfirmed(total - cut)) if total and cut else (total, None)
    scored = counting.total_of(each.target_rows for each in accounts)
    if all_known and scored != total and scored == sum(each.distinct for each in known):
        return scored, counting.unconfirmed(scored)  # The wrapper may have taken the repeats out.
    disjoint = all_known and all(each.total == each.distinct for each in known)
    copied = any(each.copied for each in known) or (not disjoint and _ends_alike(accounts))
    if copied and (total is None or total != expected):
        raise _copies_error(len(accounts))
    for each in known:
        # Copies of the whole dataset, in the expected total, may be equal rows of other data.
        if each.counts_twice and (not copied or each.distinct < each.whole):
            raise each.refusal()
    if total is not None and all(each.stated_rows == total for each in accounts):
        return total, None
    shortfall = next(filter(None, (each.shortfall() for each in known)), None)
    hint = next((each.hint for each in accounts if each.hint), "")
    return total, shortfall or counting.unconfirmed(total, hint)


def _ends_alike(accounts: Sequence[Account]) -> bool:
    """Whether the shares begin alike, end alike and are as long."""
    firsts, lasts = [each.first for each in accounts], [each.last for each in accounts]
    as_long = len({(each.batches, each.rows) for each in accounts}) == 1
    return firsts[0].telling and as_long and not unlike_first(firsts) and not unlike_first(lasts)


def _copies_error(seats: int) -> SetupError:
    return SetupError(
        "presharded=True says that each rank holds its own share, but all ranks read the same "
        f"rows, so each would count {seats} times. Pass presharded=False. If they are different "
        "rows with equal values, pass their total as expected_rows."
    )
