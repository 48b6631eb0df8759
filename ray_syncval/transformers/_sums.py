# mypy: allow-untyped-calls
"""Shows an evaluation to the session as a pass, so that `compare` has sums for its scores."""

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, SequentialSampler
from transformers import EvalPrediction
from transformers.trainer_utils import denumpify_detensorize

from ray_syncval._base.errors import SetupError
from ray_syncval._data.plan import subsets
from ray_syncval._metrics.base import BatchPosition
from ray_syncval._metrics.collect import Whole
from ray_syncval._metrics.means import Mean
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._ray.context import current_context
from ray_syncval._tensors.batches import leaves, map_leaves
from ray_syncval._validation.run import PassOptions

_OTHERS = "compute_metrics"


def keep_sums(
    trainer: Any, loader: Any, scores: Mapping[str, Any], prefix: str, losses: Any, given: Any
) -> None:
    """Every rank must make the call. Each has all batches, so rank 0 alone hands them over.

    `losses` has each batch's total and weight. `given` is the `EvalPrediction` of all rows, if any.
    """
    context, name = current_context(), f"{prefix}loss"
    observers = context.observers(PassOptions(), trainer.model)
    # Ranks that each have a Trainer to themselves need not all evaluate.
    if not observers or (exchange := context.exchange("evaluate")).size != trainer.args.world_size:
        return
    own = {key: value for key, value in scores.items() if isinstance(value, float)}
    shared = exchange.from_root(lambda: own)  # `compute_metrics` may differ from rank to rank.
    others = dict(shared if exchange.rank else own)
    loss = {name: others.pop(name)} if name in others else {}

    batches = [] if exchange.rank else _batches_of(loader)
    batches = batches if len(batches) == len(losses) else []
    rows = sum(map(len, batches))
    arrays = _by_row(given, rows) if trainer.args.eval_do_concat_batches else {}
    scorer = Scorer(
        {
            name: (Mean(lambda mean, _: mean, weight=lambda _, weight: weight), lambda _, of: of),
            _OTHERS: (
                Whole(partial(_scores_of, trainer.compute_metrics, prefix, arrays)),
                lambda rows, _: rows,
            ),
        },
        torch.device("cpu"),
    )
    dataset: Any = getattr(loader, "dataset", None)
    share: Any = SimpleNamespace(
        identity=lambda: (
            "; ".join([f"{rows} of {len(dataset)}", *subsets(dataset)]) if rows else None
        )
    )
    for observer in observers:
        observer.start(scorer, share)
    for number, (indices, (total, weight)) in enumerate(zip(batches, losses, strict=False)):
        position = BatchPosition((0, number), indices)
        mean = torch.tensor(total / weight if weight else 0, dtype=torch.float64)
        scorer.update(position, torch.tensor(indices), (mean, float(weight)))
        part = _taken(arrays, slice(indices[0], indices[-1] + 1), torch.as_tensor)
        for observer in observers:
            observer.batch(position, part.get("predictions"), part.get("label_ids"))
    for observer in observers:
        observer.finish(exchange, None, {**loss, _OTHERS: others})


def _batches_of(loader: Any) -> list[list[int]]:
    """The dataset indices of one process's batches, if it reads the rows in order."""
    batches = getattr(loader, "batch_sampler", None)
    batches = getattr(batches, "batch_sampler", batches)  # Inside Accelerate's.
    is_plain = type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler
    return list(batches) if is_plain else []  # type: ignore[arg-type]


def _by_row(given: Any, rows: int) -> dict[str, Any]:
    """The parts of an `EvalPrediction`, or none unless each has one entry for each row."""
    parts = {k: v for k, v in getattr(given, "__dict__", {}).items() if k != "elements"}
    arrays = [leaf for leaf in leaves(parts) if leaf is not None]
    fits = all(
        isinstance(a, np.ndarray) and a.dtype.kind in "biuf" and a.shape[:1] == (rows,)
        for a in arrays
    )
    return parts if fits else {}


def _taken(arrays: dict[str, Any], rows: Any, convert: Callable[[Any], Any]) -> Any:
    return map_leaves(arrays, lambda leaf: None if leaf is None else convert(leaf[rows]))


def _scores_of(compute: Any, prefix: str, arrays: dict[str, Any], rows: torch.Tensor) -> Any:
    if not arrays:
        raise SetupError("`compute_metrics` does not get one array entry for each row")
    scores = compute(EvalPrediction(**_taken(arrays, rows.numpy(), np.asarray)))
    return {prefix + k.removeprefix(prefix): v for k, v in denumpify_detensorize(scores).items()}
