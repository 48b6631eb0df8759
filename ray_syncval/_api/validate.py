"""`validate`. It imports no Ray."""

from collections.abc import Mapping
from typing import Any

import torch

from ray_syncval._exchange.layout import Layout
from ray_syncval._ray.context import current_context
from ray_syncval._validation.loop import Step
from ray_syncval._validation.run import PassOptions, run_pass


def validate(
    model: torch.nn.Module,
    data: Any,
    metrics: Mapping[str, Any] | torch.nn.ModuleDict,
    *,
    step: Step | None = None,
    presharded: bool | None = None,
    progress: bool = True,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> dict[str, Any]:
    """Score `model` on every row of `data` once, with the work shared between all ranks.

    Every rank must make the call, and every rank gets the same plain dict: what one process would
    get from the whole of `data` with rank 0's weights. It also works without a process group.
    Random states, module modes and buffers are left as they were.

    Args:
        model: A plain, DDP or FSDP module, compiled or not.
        data: A DataLoader, an iterable of batches, or a Ray Data shard. A loader's shuffling and
            padding are ignored.
        metrics: By name: a torch loss, a torchmetrics metric or collection, `Mean`, `Sum`,
            `Collect`, or a function, which is taken as a `Mean`. In a pair `(metric, fn)`,
            `fn(output, target)` returns that metric's arguments, as a tuple or a dict.
        step: `step(model, batch)` returns `(output, target)`. It gets the module inside DDP, and
            the batch on the model's device. By default a batch is `(inputs, target)`.
        presharded: True if `data` is this rank's own share, False if it is the whole. A stream
            must say which. A map-style loader or a list is taken as the whole.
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
    layout = Layout(exchange.rank, exchange.size)
    options = PassOptions(step, presharded, progress)
    return run_pass(exchange, layout, context.sources, model, data, metrics, options)
