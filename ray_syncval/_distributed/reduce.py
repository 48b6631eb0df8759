"""Reduces a dict of values over all ranks."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ray_syncval._base.errors import SetupError, by_rank, odd_ranks
from ray_syncval._base.warn import process_warnings, warn
from ray_syncval._distributed.exchange import Exchange
from ray_syncval._distributed.groups import ParallelGroups, Ranks, RunLayout, given_ranks, layout_of
from ray_syncval._distributed.rules import Merge, Rule, Rules, flatten_rules
from ray_syncval._tensors.batches import plain

T = TypeVar("T")


def reduce_over(
    exchange: Exchange,
    values: Mapping[str, Any],
    rules: Rules | None,
    extra: Callable[[], T],
    *,
    data_parallel: Any = None,
    run_layout: RunLayout | None = None,
) -> tuple[dict[str, Any], list[T], set[str]]:
    """The reduced values, every rank's `extra()` from the same exchange, and the rules used."""
    exchange.require_group()
    own: dict[str, Rule] = {}
    layout = run_layout.last if run_layout else None

    def message() -> tuple[dict[str, Any], str, Ranks | None, T]:
        report = _as_report(values)
        own.update(flatten_rules(rules))
        return report, _in_words(own), given_ranks(data_parallel, run_layout), extra()

    sent = exchange.all_gather(message, lambda sent: sent[0])
    reports, all_rules, groups, extras = zip(*sent, strict=True)
    if others := odd_ranks(all_rules):
        raise SetupError(
            f"The ranks gave different `reduce` rules ({by_rank(all_rules)}).", ranks=others
        )
    if any(groups):
        layout = layout_of([ParallelGroups(given=group) for group in groups], exchange.rank)
        if run_layout and data_parallel is None:
            run_layout.declared = layout
    merge = Merge(own)
    if layout and layout.shared:
        reports = tuple(merge.without_copies(reports, layout.members))
    reduced = merge(reports)
    if run_layout and not layout:
        run_layout.summed_blindly |= any(own[path] == "sum" for path in merge.used_rules)
    if exchange.rank == 0:
        _tell(merge)
    return reduced, list(extras), merge.used_rules


def _in_words(rules: Mapping[str, Rule]) -> str:
    """For the ranks to compare. Text is quicker to send and to decode than the rules."""
    each = (f"{at} by {r if isinstance(r, str) else 'weight ' + r.key}" for at, r in rules.items())
    return ", ".join(sorted(each)) or "none"


def _as_report(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise SetupError(f"Metrics must be a dict, not a {type(values).__name__}.")
    return {
        key if type(key) is str else plain(key): value if type(value) is float else _as_value(value)
        for key, value in values.items()
    }


def _as_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _as_report(value)
    if isinstance(value, Tensor | np.ndarray) and all(length == 1 for length in value.shape):
        return value.item()
    return plain(value)


def _tell(merge: Merge) -> None:
    for keys, message in (
        (
            merge.picked,
            "%s differed between ranks and had no rule in `reduce`. Only single numbers are "
            "averaged, so the lowest rank's value was taken.",
        ),
        (
            merge.filler,
            "%s had a value on rank 0 and exactly 0 on every other rank, and was averaged. "
            'If the zeros are filler, give it the rule "rank0" in `reduce`, or report None.',
        ),
        (merge.weightless, "%s had weight 0 on every rank, so it is NaN."),
    ):
        if new := [key for key in keys if process_warnings.is_first((message, key))]:
            warn(message % ", ".join(map(repr, new)))
    if new := [key for key in merge.unlike_copies if process_warnings.is_first(("copies", key))]:
        warn(
            f"{', '.join(map(repr, new))} differed between ranks that share a batch, so the lowest "
            "rank's value was taken. Report the whole batch's value there, or None.",
            name="copies-differ",
        )
