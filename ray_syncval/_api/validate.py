"""`validate`. It imports no Ray."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ray_syncval._ray.context import current_context
from ray_syncval._validation.loop import Step
from ray_syncval._validation.options import PassOptions
from ray_syncval._validation.run import run_validation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


def validate(
    model: torch.nn.Module,
    data: Any,
    metrics: Mapping[str, Any] | torch.nn.ModuleDict,
    *,
    step: Step | None = None,
    presharded: bool | Mapping[str, bool | None] | None = None,
    expected_rows: int | Mapping[str, int | None] | None = None,
    max_batches: int | Mapping[str, int | None] | None = None,
    data_parallel: "DeviceMesh | ProcessGroup | None" = None,
    keep_rows: bool | None = None,
    ignore_warnings: Collection[str] = (),
    progress: bool = True,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> dict[str, Any]:
    """Score `model` on every row of `data` once, with the work shared between all ranks.

    Every rank must make the call, and every rank gets the same plain dict: what one process would
    get from the whole of `data` with rank 0's weights. It also works without a process group.
    Random states, module modes and buffers are left as they were.

    Args:
        model: A plain, DDP, FSDP or tensor-parallel module, compiled or not.
        data: A DataLoader, an iterable of batches, or a Ray Data shard. A loader's shuffling and
            padding are ignored. A dict of these gives a dict of scores for each set, and then
            `presharded`, `expected_rows` and `max_batches` may be dicts by set too.
        metrics: By name: a torch loss, a metric of torchmetrics, torcheval or MONAI, `Mean`, `Sum`,
            `Collect`, `Whole`, `ByGroup`, or a function, which is taken as a `Mean`. In a pair
            `(metric, fn)`, `fn(output, target)` returns its arguments, as a tuple or a dict.
        step: `step(model, batch)` returns `(output, target)`. It gets the module inside DDP, and
            the batch on the model's device. By default a batch is `(inputs, target)`. If it
            returns None, the batch is skipped.
        presharded: True if `data` is this rank's own share, False if it is the whole. A stream
            must say which. A map-style loader or a list is taken as the whole.
        expected_rows: How many rows the whole data has. Any other count is an error.
        max_batches: Score only this many batches from the start, for a quick check.
        data_parallel: The ranks that get different data, as a 1-D DeviceMesh or a ProcessGroup. It
            is for layouts that the model does not show, such as pipelines.
        keep_rows: Whether a trainer keeps what `compare` needs. The default is the trainer's.
        ignore_warnings: The names of warnings to leave out.
        progress: Whether rank 0 shows a progress bar once a pass has taken 10 seconds.
        timeout: Seconds to wait for the other ranks. The default is the trainer's, or 1800.
        max_exchange_bytes: The most that the metrics of all ranks together may send. The default
            is the trainer's, or 2 GiB.

    Raises:
        SyncValError: On every rank, if any rank fails or is absent, or if the set-up would give a
            wrong number.

    Example:
        >>> model = nn.Identity()
        >>> loader = DataLoader([(1.0, 0.0), (2.0, 0.0), (3.0, 0.0)], batch_size=2)
        >>> validate(model, loader, {"val_loss": nn.L1Loss()})
        {'val_loss': 2.0}
    """
    context = current_context()
    exchange = context.exchange("validate", timeout=timeout, max_exchange_bytes=max_exchange_bytes)
    options = PassOptions(
        step,
        presharded,
        progress,
        expected_rows,
        max_batches,
        data_parallel,
        keep_rows,
        ignore_warnings,
    )
    observers = context.observers(options, model)
    return run_validation(
        exchange,
        context.sources,
        model,
        data,
        metrics,
        options,
        observers,
        run_layout=context.layout,
    )
