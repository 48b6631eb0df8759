"""Objects of any library that are fed batches and then asked for a result."""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ray_syncval._base.errors import SetupError
from ray_syncval._base.libraries import is_instance

_RESULTS = ("compute", "aggregate", "result", "get_metric", "get_result", "finalize", "summarize")
_RESETS = ("reset", "reset_state", "reset_states", "clear")
_UPDATES = ("update", "update_state", "add_batch", "add", "accumulate")
_USE_WHOLE = (
    "Pass Whole(fn), where fn(output, target) gives all the rows to a new one and returns its "
    "result."
)


def _method(value: Any, names: tuple[str, ...], *, bare: bool = True) -> Any:
    """The first of these methods that `value` has. A bare one needs no arguments."""
    # On the class, since ignite's metrics make up any attribute that they are asked for.
    for name in names:
        if callable(getattr(type(value), name, None)):
            method = getattr(value, name)
            try:
                if bare:
                    inspect.signature(method).bind()
            except (TypeError, ValueError):
                continue
            return method
    return None


def is_metric_object(value: Any) -> bool:
    """Whether `value` has a method for its result, and a way to feed it."""
    return _method(value, _RESULTS) is not None and (
        callable(value) or _method(value, _UPDATES + _RESETS, bare=False) is not None
    )


def is_monai_metric(value: Any) -> bool:
    return is_instance(value, "monai.metrics", "Cumulative") and callable(value)


def is_supported(value: Any) -> bool:
    """Whether we can merge the object's own states across ranks."""
    return (
        is_monai_metric(value)
        or is_instance(value, "torcheval.metrics", "Metric")
        or is_instance(value, "torchmetrics", "Metric", "MetricCollection", "MetricTracker")
    )


def metric_object_behind(fn: Any) -> Any:
    """The metric object that `fn` is, or is a method or a partial of. None if there is none."""
    if isinstance(fn, partial):
        return metric_object_behind(fn.func)
    owner = fn.__self__ if isinstance(fn, MethodType) else fn
    closed = isinstance(owner, FunctionType | type)
    return owner if not closed and is_metric_object(owner) else None


def empty_copy(value: Any) -> Any:
    """A copy that has seen no data, as far as it can be reset. It shares a network's weights."""
    held = [value, *getattr(value, "__dict__", {}).values()]
    modules = [each for each in held if isinstance(each, nn.Module)]
    own = copy.deepcopy(value, {id(p): p for module in modules for p in module.parameters()})
    if (reset := _method(own, _RESETS)) is not None:
        reset()
    return own


def on_empty_copy(fn: Any) -> Any:
    """`fn`, with an empty copy in place of any metric object behind it that can be copied."""
    if (owner := metric_object_behind(fn)) is None:
        return fn
    if isinstance(fn, partial):
        inner = on_empty_copy(fn.func)
        return fn if inner is fn.func else partial(inner, *fn.args, **fn.keywords)
    try:
        own = empty_copy(owner)
    except Exception:  # It may hold a lock or an open file, and still be a plain function.
        return fn
    return own if owner is fn else MethodType(fn.__func__, own)


def own_result(value: Any) -> Any:
    """What the object gives as its result, or None if it gives none."""
    result: Callable[[], Any] = _method(value, _RESULTS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return result()
    except Exception:  # Most of them raise when they are empty.
        return None


def advice_for(value: Any) -> str:
    """How to score an object that accumulates."""
    if is_supported(value):
        return f"Pass the {type(value).__name__} itself as the metric, with nothing around it."
    return _USE_WHOLE


def name_of(value: Any) -> str:
    return str(getattr(value, "__name__", "")) if inspect.isroutine(value) else type(value).__name__


def accumulates_error(value: Any) -> SetupError:
    return SetupError(
        f"{name_of(value)} accumulates across calls, so it is not a function of one batch. "
        f"{advice_for(value)}"
    )


def unmergeable_error(value: Any, reason: str) -> SetupError:
    return SetupError(
        f"{type(value).__name__} cannot be merged exactly across ranks: {reason}. {_USE_WHOLE} "
        "Collect(fn, compute=...) does so for values of your choice."
    )


def require_unchanged(metric: Any, changed_by_rank: Sequence[Sequence[str]]) -> None:
    """Refuse a metric whose attributes changed on a rank other than the one that computes it."""
    for names in changed_by_rank[1:]:
        if names:
            raise unmergeable_error(metric, f"it keeps data in {names[0]!r}, outside its states")
