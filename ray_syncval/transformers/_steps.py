# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""A Trainer's `prediction_step` as it runs in one process, and what is seen of it from outside."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import DistributedType, PartialState
from accelerate.utils import operations
from transformers import Trainer

from ray_syncval._base.libraries import replaced

IGNORED = -100
_CROSS_ENTROPY = signature(F.cross_entropy)
_PLUMBING = ("accelerate", "ray_syncval")


@contextmanager
def one_process(trainer: Any) -> Iterator[set[str]]:
    """Accelerate as it is without other ranks. The set receives the packages that gather."""
    gathers: set[str] = set()

    def noted(value: Any, *_: Any, **__: Any) -> Any:
        frame: Any = sys._getframe()
        while (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PLUMBING:
            frame = frame.f_back
        gathers.add(package)
        return value

    state = PartialState()
    with (
        replaced(state, distributed_type=DistributedType.NO, num_processes=1, process_index=0),
        replaced(trainer.accelerator.state, num_processes=1, process_index=0),
        # Every collective of Accelerate's looks the state up here.
        replaced(operations, PartialState=lambda: noted(state)),
        # It would cut off what it takes for the padding of a last batch.
        replaced(trainer.accelerator, gather_for_metrics=noted),
        replaced(trainer.args, average_tokens_across_devices=False),
    ):
        yield gathers


class Loss(NamedTuple):
    """A batch's loss, and the number of labels that it is a mean over, if it is one."""

    mean: Any
    labels: Any = np.nan


def watched(step: Any, model: Any, batch: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """What a `prediction_step` returns, and its `Loss`, or None if it has none.

    A model's name does not tell which labels it scores, but its call of `cross_entropy` does.
    """
    calls, cross_entropy = [], F.cross_entropy
    labels = batch.get("labels") if isinstance(batch, Mapping) else None

    def noting(*args: Any, **kwargs: Any) -> torch.Tensor:
        value = cross_entropy(*args, **kwargs)
        given = {**_CROSS_ENTROPY.bind(*args, **kwargs).arguments, "input": None}
        calls.append((value.detach().clone(), given))
        return value

    with replaced(F, cross_entropy=noting):
        result = step(model, batch, *args, **kwargs)
    if not isinstance(loss := result[0], torch.Tensor):
        return result, None
    loss = loss.detach().mean().double()
    return result, Loss(loss, _divisor(loss, labels, *calls[0]) if len(calls) == 1 else np.nan)


def _divisor(loss: torch.Tensor, labels: Any, value: Any, given: dict[str, Any]) -> Any:
    target, weight = given["target"], given.get("weight")
    if value.ndim or target.is_floating_point():
        return np.nan
    scored = target != given.get("ignore_index", IGNORED)
    tokens = (scored if weight is None else weight[target[scored].long()]).sum().to(loss)
    total = value.to(loss) * (1 if given.get("reduction") == "sum" else tokens)
    # The Trainer's own divisor counts each row's first label too, if it misses that they shift.
    labelled = (labels != IGNORED).sum().to(loss) if isinstance(labels, torch.Tensor) else tokens
    fits = torch.isclose(total / torch.stack([tokens, labelled]), loss, equal_nan=True)
    return tokens.where(fits[0], labelled.where(fits[1], np.nan))


def weighed(trainer: Any, losses: Sequence[Loss | None], rows: Sequence[int]) -> tuple[Any, bool]:
    """Each batch's total and weight, and whether those are by label, or else by row."""
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()  # Inside peft's.
    is_stock = type(model).__module__.startswith("transformers.") and (
        type(trainer).compute_loss is Trainer.compute_loss and not trainer.compute_loss_func
    )
    means, weights = np.array([[*map(float, each or (0, 0))] for each in losses]).reshape(-1, 2).T
    # With one row to a batch, a mean over rows looks like a mean over labels.
    is_by_label = (is_stock or trainer.args.eval_batch_size > 1) and not np.isnan(weights).any()
    if not is_by_label:
        weights = np.array([each is not None for each in losses]) * rows
        if trainer.args.logging_nan_inf_filter and np.isfinite(means[weights > 0]).any():
            weights *= np.isfinite(means)
    return np.stack([np.where(weights, means, 0) * weights, weights], axis=1), is_by_label


def mean_of(losses: Any) -> float:
    total, weight = losses.sum(axis=0)
    return float(total / weight if weight else np.nan)
