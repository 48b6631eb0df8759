"""Checks the trainer's `val_` options on the driver, where a mistake costs no start-up."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import process_warnings
from ray_syncval._data.choose import check_data
from ray_syncval._data.share import DataOptions
from ray_syncval._distributed.groups import Layout
from ray_syncval._metrics.base import Metric
from ray_syncval._metrics.groups import ByGroup
from ray_syncval._metrics.scorer import Scorer, named_metrics
from ray_syncval._ray.context import RaySources
from ray_syncval._ray.messages import Validation
from ray_syncval._validation.loop import Step, default_step
from ray_syncval._validation.model import preserved_randomness
from ray_syncval._validation.run import PassOptions

_PREFIXED = ("step", "presharded", "expected_rows", "max_batches", "data", "metrics")


def refuse_unprefixed(options: Mapping[str, object]) -> None:
    if name := next(filter(options.__contains__, _PREFIXED), None):
        raise SetupError(f"On the trainer, `{name}` is called `val_{name}`.")


def validation_of(data: Any, metrics: Any, options: PassOptions, workers: int) -> Validation | None:
    if data is None and metrics is None and options == PassOptions():
        return None
    if data is None or metrics is None:
        raise SetupError("For the trainer to validate, pass both `val_data` and `val_metrics`.")
    named = {
        name: (metric, fn) if fn else metric
        for name, (metric, fn) in named_metrics(metrics).items()
    }
    with _trying("val_metrics"):
        Scorer(named, None)
        for label, metric in named.items():
            for function in _batch_functions(metric):
                require_arguments(label, function, "output", "target")
    sets = data
    if callable(data):  # It may return several sets, which only the options can name here.
        by_set = (options.presharded, options.expected_rows, options.max_batches)
        names = [name for each in by_set if isinstance(each, Mapping) for name in each]
        sets = dict.fromkeys(names, data) or data
    for name, own in options.by_set(sets).items():
        _check_set(sets if name is None else sets[name], own, workers, options.step)
    if options.step is not None:
        require_arguments("val_step", options.step, "model", "batch")
    return Validation(data, named, options)


def _batch_functions(metric: Any) -> list[Callable[..., Any]]:
    """Those of a metric's functions that are called with (output, target)."""
    if isinstance(metric, tuple):  # What its metric gets is up to the pair's function.
        return [metric[1]]
    if isinstance(metric, ByGroup):
        return [metric.key, *_batch_functions(metric.metric)]
    parts = [metric]
    if isinstance(metric, Metric):
        parts = [getattr(metric, name, None) for name in ("fn", "weight")]
    return [part for part in parts if inspect.isfunction(part)]


def require_step_for_datasets(validation: Validation) -> None:
    names = [each for each in validation.sets if isinstance(each, str)]
    if names and validation.options.step is None:
        raise SetupError(
            f"The batches of the dataset {names[0]!r} are dicts of columns, so pass `val_step`, "
            'as in val_step=lambda model, batch: (model(batch["x"]), batch["y"]).'
        )


def require_arguments(option: str, function: Callable[..., Any], *names: str) -> None:
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except ValueError:  # A built-in without a signature.
        pass
    except TypeError as error:
        raise SetupError(
            f"`{option}` must be a function of ({', '.join(names)}): {error}."
        ) from None


def _check_set(data: Any, options: DataOptions, workers: int, step: Step | None) -> None:
    if isinstance(data, Iterator):
        raise SetupError(
            "`val_data` is an iterator, which the first report would use up. "
            "Pass a function from the config to a new one."
        )
    if isinstance(data, str):
        return
    if callable(data):
        require_arguments("val_data", data, "config")
        return
    with _trying("val_data"), preserved_randomness(data):
        check_data(data, Layout(0, workers), RaySources(), options)
        if type(data) in (list, tuple):
            _check_batches(data, step)


def _check_batches(batches: Sequence[Any], step: Step | None) -> None:
    if not batches:
        raise SetupError("It has no batch.")
    if step is None and isinstance(batches[0], DataLoader):
        raise SetupError("Several sets go in a dict, as in {'val': val_loader, 'ood': ood_loader}.")
    if step is None and batches[0] is not None:
        default_step(lambda inputs: None, batches[0])


@contextmanager
def _trying(option: str) -> Iterator[None]:
    """Only a refusal counts. Anything else may be down to what the driver lacks, such as files."""
    try:
        with process_warnings.muted():
            yield
    except SetupError as error:
        raise SetupError(f"`{option}`: {error}") from None
    except Exception:
        pass
