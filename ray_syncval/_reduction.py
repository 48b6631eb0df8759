"""Reduces a dict of values over all ranks."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ray_syncval._errors import SyncValError, by_rank
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._limits import default_limits
from ray_syncval._log import is_first, logger
from ray_syncval._rules import Merge, Rule, Rules, WeightedBy, flatten_rules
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
    own: dict[str, Rule] = {}

    def message() -> tuple[dict[str, Any], bytes, T]:
        report = _as_report(values)
        own.update(flatten_rules(rules))
        return report, _packed(own), extra()

    reports, packed, extras = zip(*exchange.share(message, lambda sent: sent[0]), strict=True)
    if packed.count(packed[0]) != len(packed):
        _require_same_rules(packed)
    merge = Merge(own)
    reduced = merge(reports)
    if exchange.rank == 0:
        _tell(merge)
    return reduced, list(extras), merge.used_rules


def _packed(rules: dict[str, Rule]) -> bytes:
    """The rules in a form that other ranks can compare without decoding it."""
    if not rules:
        return b""
    return pickle.dumps(
        {path: (r.key,) if isinstance(r, WeightedBy) else r for path, r in rules.items()}
    )


def _require_same_rules(packed: Sequence[bytes]) -> None:
    """Equal rules are packed differently if, for one, they were given in another order."""
    found = []
    for data in packed:
        rules = sorted(pickle.loads(data).items()) if data else []
        found.append({path: WeightedBy(*r) if isinstance(r, tuple) else r for path, r in rules})
    if found.count(found[0]) != len(found):
        different = by_rank([str(rules) for rules in found])
        raise SyncValError(f"The ranks gave different `reduce` rules ({different}).")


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
