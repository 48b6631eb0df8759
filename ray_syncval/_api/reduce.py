"""`reduce_metrics`. It imports no Ray."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray_syncval._ray.context import current_context
from ray_syncval._reduction.reduce import reduce_over
from ray_syncval._reduction.rules import Rules

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def reduce_metrics(
    values: Mapping[str, Any],
    reduce: Rules | None = None,
    *,
    data_parallel: "DeviceMesh | ProcessGroup | None" = None,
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
        data_parallel: The ranks that got different data, as a 1-D DeviceMesh or a ProcessGroup.
            Ranks that shared a batch then count once.
        timeout: Seconds to wait for the other ranks. The default is the trainer's, or 1800.
        max_exchange_bytes: The most that all ranks together may send. The default is the
            trainer's, or 2 GiB.

    Raises:
        SyncValError: On every rank, if a rank is absent or a rule cannot be applied.

    Example:
        >>> reduce_metrics({"loss": torch.tensor(0.5), "rows": 3}, {"rows": "sum"})
        {'loss': 0.5, 'rows': 3}
    """
    context = current_context()
    exchange = context.exchange(
        "reduce_metrics", timeout=timeout, max_exchange_bytes=max_exchange_bytes
    )
    return reduce_over(
        exchange,
        values,
        reduce,
        lambda: None,
        data_parallel=data_parallel,
        run_layout=context.layout,
    )[0]
