"""Checks the trainer's `val_` options on the driver, where a mistake costs no start-up."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import process_warnings
from ray_syncval._exchange.layout import Layout
from ray_syncval._metrics.build import named_metrics
from ray_syncval._metrics.scorer import Scorer
from ray_syncval._ray.inputs import RaySources
from ray_syncval._ray.messages import Validation
from ray_syncval._sharding.choose import check_data
from ray_syncval._sharding.options import DataOptions
from ray_syncval._validation.options import PassOptions
from ray_syncval._validation.randomness import preserved_randomness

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
    if not callable(data):  # A function may return several sets.
        for name, own in options.by_set(data).items():
            _check_set(data if name is None else data[name], own, workers)
    else:
        require_arguments("val_data", data, "config")
    if options.step is not None:
        require_arguments("val_step", options.step, "model", "batch")
    return Validation(data, named, options)


def require_step_for_datasets(validation: Validation) -> None:
    names = [each for each in validation.sets if isinstance(each, str)]
    if names and validation.options.step is None:
        raise SetupError(
            f"The batches of the dataset {names[0]!r} are dicts of columns, so pass `val_step`, "
            'as in val_step=lambda model, batch: (model(batch["x"]), batch["y"]).'
        )


def require_arguments(option: str, function: Callable[..., Any], *names: str) -> None:
    try:
        inspect.signature(function).bind(*names)
    except ValueError:  # A built-in without a signature.
        pass
    except TypeError as error:
        raise SetupError(
            f"`{option}` must be a function of ({', '.join(names)}): {error}."
        ) from None


def _check_set(data: Any, options: DataOptions, workers: int) -> None:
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
