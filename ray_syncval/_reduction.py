"""Reduces a dict of values over all ranks."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ray_syncval._errors import SyncValError, by_rank
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._limits import default_limits
from ray_syncval._log import is_first, logger
from ray_syncval._rules import Merge, Rules, flatten_rules
from ray_syncval._values import plain

T = TypeVar("T")


def reduce_metrics(
    values: Mapping[str, Any],
    reduce: Rules | None = None,
    *,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> dict[str, Any]:
    """Reduce `values` over all ranks, as `SyncValTrainer` does to a report.

    Every rank must make the call, and every rank gets the same plain dict.

    Values are matched by name, in nested dicts too, and None counts as absent. Without a rule, a
    value that is equal on all ranks passes unchanged, numbers that differ are averaged, and any
    other value comes from the lowest rank that has it.

    Args:
        values: Python numbers, NumPy values, tensors, or any other value that can be pickled.
        reduce: A rule for each key that needs one: "mean", "sum", "min", "max", "rank0" or
            `WeightedBy(key)`. A nested key is written "outer/inner".
        timeout: Seconds to wait for the other ranks. The default is the trainer's, or 1800.
        max_exchange_bytes: The most that all ranks together may send. The default is the
            trainer's, or 2 GiB.

    Raises:
        SyncValError: On every rank, if a rank is absent or a rule cannot be applied.
    """
    exchange = Exchange("reduce_metrics", default_limits())
    exchange.override_limits(timeout=timeout, max_exchange_bytes=max_exchange_bytes)
    return reduce_over(exchange, values, reduce, lambda: None)[0]


def reduce_over(
    exchange: Exchange, values: Mapping[str, Any], rules: Rules | None, extra: Callable[[], T]
) -> tuple[dict[str, Any], list[T], set[str]]:
    """The reduced values, every rank's `extra()` from the same exchange, and the rules used."""
    exchange.require_group()
    messages = exchange.share(
        lambda: (_as_report(values), flatten_rules(rules), extra()), lambda message: message[0]
    )
    reports, all_rules, extras = zip(*messages, strict=True)
    if all_rules.count(all_rules[0]) != len(all_rules):
        found = [str(dict(sorted(rules.items()))) for rules in all_rules]
        raise SyncValError(f"The ranks gave different `reduce` rules ({by_rank(found)}).")
    merge = Merge(all_rules[0])
    reduced = merge(reports)
    if exchange.rank == 0:
        _tell(merge)
    return reduced, list(extras), merge.used_rules


def _as_report(values: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise SyncValError(f"Metrics must be a dict, not a {type(values).__name__}.")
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
            merge.averaged,
            "%s differed between ranks and had no rule in `reduce`, so the plain mean was taken. "
            "It is exact only if every rank saw as many rows: see WeightedBy and validate.",
        ),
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
        if new := [key for key in keys if is_first((message, key))]:
            logger.warning(message, ", ".join(map(repr, new)))
