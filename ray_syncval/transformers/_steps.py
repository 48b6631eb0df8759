# mypy: allow-untyped-calls, disable-error-code="import-untyped"
"""A Trainer's `prediction_step` as it runs in one process, and what is seen of it from outside."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import DistributedType, PartialState
from accelerate.utils import operations
from transformers import Trainer

from ray_syncval._base.libraries import replaced
from ray_syncval._tensors.batches import leaves, map_tensors

IGNORED = -100
_CROSS_ENTROPY = signature(F.cross_entropy)
# A dict or an array that is longer holds data, such as a vocabulary, and no running score.
_SMALL = 1000
_PLUMBING = ("accelerate", "ray_syncval")
Path = tuple[Any, ...]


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


class RunningScores:
    """The lists and numbers in a trainer's attributes, in which a subclass's steps keep scores."""

    def __init__(self, trainer: Any) -> None:
        self._attributes = vars(trainer)
        self._first = self._last = self._lengths()
        self._numbers = self._small_numbers()

    def _items(self, holder: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
        for key, value in holder.items():
            if isinstance(value, dict) and len(value) < _SMALL and len(path) < 3:
                yield from self._items(value, (*path, key))
            else:
                yield (*path, key), value

    def _lengths(self) -> dict[Path, int]:
        return {path: len(v) for path, v in self._items(self._attributes) if isinstance(v, list)}

    def _small_numbers(self) -> dict[Path, Any]:
        return {
            path: value if isinstance(value, Number) else value * 1
            for path, value in self._items(self._attributes)
            if isinstance(value, Number)
            or (isinstance(value, torch.Tensor | np.ndarray) and _is_small(value))
        }

    def _holder(self, path: Path) -> Any:
        holder = self._attributes
        for key in path[:-1]:
            holder = holder[key] if hasattr(holder, "__missing__") else holder.setdefault(key, {})
        return holder

    def appended(self) -> dict[Path, list[Any]]:
        """What the lists have gained since the last call."""
        before, self._last = self._last, self._lengths()
        return {
            path: self._holder(path)[path[-1]][before.get(path, 0) :]
            for path, length in self._last.items()
            if length > before.get(path, 0)
        }

    def changed_numbers(self) -> dict[Path, Any]:
        now, before = self._small_numbers(), self._numbers
        return {path: v for path, v in now.items() if _text(v) != _text(before.get(path))}

    def set(self, appended: Sequence[dict[Path, list[Any]]], numbers: dict[Path, Any]) -> None:
        """Make the lists hold what they did at first and then `appended`, and set `numbers`."""
        devices = {}  # What comes from other ranks is on the CPU.
        for path in self._lengths():
            own, first = self._holder(path)[path[-1]], self._first.get(path, 0)
            devices[path] = _device_of(own[first:])
            del own[first:]
        for step in appended:
            for path, items in step.items():
                own = self._holder(path).setdefault(path[-1], [])
                own += _moved(items, devices.get(path))
        for path, value in numbers.items():
            holder = self._holder(path)
            holder[path[-1]] = _moved(value, _device_of(holder.get(path[-1])))

    def reset(self) -> None:
        changed = self.changed_numbers().keys() & self._numbers.keys()
        self.set([], {path: self._numbers[path] for path in changed})


def _device_of(value: Any) -> torch.device | None:
    return next((leaf.device for leaf in leaves(value) if isinstance(leaf, torch.Tensor)), None)


def _moved(value: Any, device: torch.device | None) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device))


def _is_small(array: Any) -> bool:
    return np.prod(array.shape) < _SMALL and (
        "int" in str(array.dtype) or "float" in str(array.dtype)
    )


def _text(number: Any) -> str:
    """For comparing, since NaN is not equal to itself."""
    return repr(number.tolist() if hasattr(number, "tolist") else number)
