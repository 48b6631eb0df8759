"""`validate`, `reduce_metrics` and `log`. They import no Ray."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ray_syncval._base.errors import SetupError
from ray_syncval._distributed.reduce import reduce_over
from ray_syncval._distributed.rules import Rules
from ray_syncval._ray.context import current_context
from ray_syncval._validation.loop import Step
from ray_syncval._validation.run import PassOptions, run_validation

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
    resample: bool | None = None,
    resample_by: Callable[..., Any] | None = None,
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
        model: A plain, DDP, FSDP, DeepSpeed or tensor-parallel module, compiled or not.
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
        resample: Whether `compare` gets intervals for metrics that must be scored 21 more times for
            that, such as a `Whole`. The default is the trainer's.
        resample_by: A function of (output, target) with a key for each row, such as its patient.
            `compare` resamples the rows of one key together. The default is the trainer's.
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
        resample,
        resample_by,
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
    with exchange.exclusive():  # Another thread must not come between its exchanges.
        if context.session is not None:
            return context.session.reduce(exchange, values, reduce, data_parallel)
        return reduce_over(
            exchange,
            values,
            reduce,
            lambda: None,
            data_parallel=data_parallel,
            run_layout=context.layout,
        )[0]


def log(values: Mapping[str, Any]) -> None:
    """Record values between two reports, such as the training loss at every step.

    It is no iteration: no scheduler, stopper or table sees it, and it starts no validation. It
    waits neither for other ranks nor for the device, and any rank may call it, however often.

    A key's nth value is reduced over the ranks that logged it, by the trainer's `reduce`. It goes
    to TensorBoard, W&B, MLflow and the trial's `log-*.jsonl` by the next report at the latest.

    Args:
        values: Numbers, text or small tensors by name, in nested dicts too. At most 8 KiB a call.

    Raises:
        SetupError: Outside the loop of one of our trainers, or for a value of another kind.

    Example:
        >>> def train_loop():
        ...     for step in range(100):
        ...         log({"train_loss": 1 / (step + 1)})
        >>> result = SyncValTrainer(train_loop).fit()
        >>> len(Path(result.path, "log-000000.jsonl").read_text().splitlines())
        100
    """
    session = current_context().session
    if session is None:
        raise SetupError(
            "`log` writes to a trial's directory, so it works only in the training function of a "
            "SyncValTrainer. Elsewhere, reduce with `reduce_metrics` and use a logger of your own."
        )
    session.log(values)
