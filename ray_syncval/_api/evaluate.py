"""`evaluate`: one exact pass over a checkpoint, in this process or on workers of its own."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from ray.train import Checkpoint

from ray_syncval._api.checkpoints import as_checkpoint
from ray_syncval._api.workers import Sets, on_workers
from ray_syncval._base.errors import SetupError
from ray_syncval._base.limits import Limits
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._ray.context import current_context
from ray_syncval._ray.trial.trainable import loop_config
from ray_syncval._validation.loop import Step
from ray_syncval._validation.predictions import PredictionWriter, claimed
from ray_syncval._validation.run import PassOptions, run_validation

LoadModel = Callable[[Checkpoint, dict[str, Any]], torch.nn.Module]


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns."""

    metrics: dict[str, Any]
    checkpoint: Checkpoint
    predictions: str | None  # The absolute path, or the URI.


def evaluate(
    result: Any,
    load_model: LoadModel,
    data: Any,
    metrics: Mapping[str, Any] | torch.nn.ModuleDict,
    *,
    scaling_config: Any = None,
    predictions: str | os.PathLike[str] | None = None,
    step: Step | None = None,
    presharded: bool | Mapping[str, bool | None] | None = None,
    expected_rows: int | Mapping[str, int | None] | None = None,
    max_batches: int | Mapping[str, int | None] | None = None,
    data_parallel: Callable[[dict[str, Any]], Any] | None = None,
    ignore_warnings: Collection[str] = (),
    progress: bool = True,
    timeout: float | None = None,
    max_exchange_bytes: int | None = None,
) -> Evaluation:
    """Score a checkpoint in one exact pass. The scores are in the result's `metrics`.

    Call it once, on the driver. Options that are not listed here are those of `validate`.

    Args:
        result: A `Result`, such as that of `best_result`, or a `Checkpoint` or its path.
        load_model: `load_model(checkpoint, config)` returns the model, on each worker. `config` is
            the trial's sample of `param_space`, as its loop saw it, or `{}` for a bare checkpoint.
        data: What `validate` takes, a Ray Dataset, a function from the config to a loader, or a
            dict of these.
        metrics: As for `validate`.
        scaling_config: The Ray workers that share the pass. Without it, this process does it all.
        predictions: The path or URI of a new directory, for Parquet files with one line for each
            row: `index`, `output`, `target`, and the row's score under each loss and `Mean`.
        data_parallel: A function from the config to `validate`'s `data_parallel`.

    Raises:
        SyncValError: As `validate` does. A failed run leaves no predictions.

    Example:
        >>> def load_model(checkpoint, config):
        ...     model = nn.Linear(1, 1, bias=False)
        ...     load_checkpoint(checkpoint, model=model)
        ...     return model
        >>> test_loader = DataLoader([(torch.tensor([8.0]), torch.zeros(1))])
        >>> evaluate(best_result(results), load_model, test_loader, {"error": nn.L1Loss()}).metrics
        {'error': 2.0}
    """
    checkpoint, config = _checkpoint_and_config(result)
    if isinstance(load_model, torch.nn.Module) or not callable(load_model):
        raise SetupError("`load_model` must be a function of (checkpoint, config), not a model.")
    options = PassOptions(
        step, presharded, progress, expected_rows, max_batches, ignore_warnings=ignore_warnings
    )
    sets = {name: data if name is None else data[name] for name in options.by_set(data)}
    # Bad limits and metrics are refused before any worker starts.
    limits = Limits().override(timeout=timeout, max_exchange_bytes=max_exchange_bytes)
    Scorer(metrics, None)

    def run(own: Sets, device: Any = None) -> dict[str, Any]:
        """One rank's work."""
        model = load_model(checkpoint, config)
        if not isinstance(model, torch.nn.Module):
            raise SetupError(f"`load_model` must return the model, not {type(model).__name__}.")
        if device and device.type != "cpu" and all(p.is_cpu for p in model.parameters()):
            model.to(device)
        made = {name: each(config) if callable(each) else each for name, each in own.items()}
        placed = replace(options, data_parallel=data_parallel and data_parallel(config))
        context = current_context()
        exchange = context.exchange(
            "evaluate", timeout=limits.timeout, max_exchange_bytes=limits.max_exchange_bytes
        )
        writers = [PredictionWriter(where, exchange.rank, own)] if where else []
        with closing(writers[0]) if writers else nullcontext():
            return run_validation(
                exchange, context.sources, model, made.get(None, made), metrics, placed, writers
            )

    with nullcontext() if predictions is None else claimed(predictions) as where:
        if scaling_config is None:
            scores = run(sets)
        else:
            scores = on_workers(
                run,
                sets,
                checkpoint,
                scaling_config=scaling_config,
                timeout=limits.timeout,
                ignore_warnings=ignore_warnings,
            )
    return Evaluation(scores, checkpoint, where and where.name)


def _checkpoint_and_config(result: Any) -> tuple[Checkpoint, dict[str, Any]]:
    if hasattr(result, "get_best_result"):
        raise SetupError("`evaluate` scores one checkpoint. Pass best_result(results).")
    if not hasattr(result, "checkpoint"):
        return as_checkpoint(result), {}
    if result.checkpoint is None:
        raise SetupError("The result has no checkpoint. Report one: see `save_checkpoint`.")
    frame = result.metrics_dataframe
    # A lone run's config is on its frame, and a trial's is in its metrics.
    config = frame.attrs.get("config") if frame is not None else None
    sample = (result.metrics or {}).get("config", {})
    return result.checkpoint, loop_config(config, sample)
