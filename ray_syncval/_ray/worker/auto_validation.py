"""The pass that the trainer runs itself at each report."""

import inspect
from collections.abc import Iterator, Mapping, MutableSet
from contextlib import contextmanager
from math import isclose
from typing import Any
from weakref import WeakSet

import ray.train.torch
from torch import nn

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.warn import Caveat
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.contract import copy_function
from ray_syncval._ray.messages import Validation
from ray_syncval._results.caveats import REPLACED
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.batches import plain
from ray_syncval._validation.model import preserved_randomness
from ray_syncval._validation.run import run_validation


class PreparedModels:
    """Those that Ray's `prepare_model` has returned to the loop."""

    def __init__(self, *, keeps: bool) -> None:
        """Unless it `keeps` them, a model that the loop lets go of is freed."""
        self.all: MutableSet[nn.Module] = set() if keeps else WeakSet()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Users import the function before the run, so the wrapper replaces its body."""
        function = inspect.unwrap(ray.train.torch.prepare_model)
        original = copy_function(function)

        def noting(*args: Any, **kwargs: Any) -> Any:
            if isinstance(model := original(*args, **kwargs), nn.Module):
                self.all.add(model)
            return model

        def prepare_model(*args: Any, wrapper: Any, **kwargs: Any) -> Any:
            return wrapper(*args, **kwargs)  # A body brings no closure along, so it is a default.

        function.__code__, function.__kwdefaults__ = prepare_model.__code__, {"wrapper": noting}
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__

    def only(self) -> nn.Module:
        if len(models := [*self.all]) == 1:
            return models[0]
        fix = (
            "report the checkpoint from ray_syncval.save_checkpoint(model=...). Or drop `val_data` "
            "and `val_metrics`, call ray_syncval.validate(model, data, metrics) in the loop and "
            "report its result."
        )
        if not models:
            raise SetupError(
                "`val_metrics` scores the model given to ray.train.torch.prepare_model, but none "
                f"went through it before this report. Call prepare_model, or {fix}"
            )
        raise SetupError(
            f"{len(models)} models went through ray.train.torch.prepare_model, so it is not "
            f"clear which one `val_metrics` should score. To choose, {fix}"
        )


class AutoValidation:
    def __init__(self, spec: Validation, config: dict[str, Any], models: PreparedModels) -> None:
        self._spec = spec
        self._config = config
        self._models = models
        self._made: dict[str | None, Any] = {}

    def scores(self, context: RankContext, saved: nn.Module | None) -> dict[str, Any]:
        """Score the report's own model, or else the prepared one. Every rank must make the call."""
        spec = self._spec
        found: list[Any] = []

        def prepare() -> bool:
            found.extend((self._models.only() if saved is None else saved, self._data(spec.data)))
            return saved is None

        lacks = context.exchange("report").all_gather(prepare)
        model, data = found
        exchange, observers = context.exchange("validate"), context.observers(spec.options, model)
        try:
            scores = run_validation(
                exchange,
                context.sources,
                model,
                data,
                spec.metrics,
                spec.options,
                observers,
                run_layout=context.layout,
            )
        except SetupError as error:
            if any(lacks) and not all(lacks):
                ranks = name_ranks(rank for rank, each in enumerate(lacks) if each)
                error.args = (
                    f"{error} The likely cause: {ranks} reported no checkpoint, and so scored the "
                    "prepared model. Every rank must report what `save_checkpoint` gave it.",
                )
            raise
        return dict(plain(scores))

    def _data(self, given: Any, name: str | None = None) -> Any:
        if isinstance(given, str):
            return ray.train.get_dataset_shard(given)
        if isinstance(given, Mapping):
            return {key: self._data(each, key) for key, each in given.items()}
        if not callable(given):
            return given
        made = self._made.get(name)
        parts = made.values() if isinstance(made, Mapping) else [made]
        if made is None or any(isinstance(part, Iterator) for part in parts):  # Those get used up.
            with preserved_randomness():
                self._made[name] = given(self._config)
        return self._made[name]


def with_scores(
    own: Mapping[Any, Any], scores: Mapping[str, Any], prefix: str = ""
) -> dict[Any, Any]:
    """The loop's report, with the exact scores in the place of any that Tune would name alike."""
    taken = flatten(scores, prefix)
    merged = {
        key: value for key, value in own.items() if key in scores or f"{prefix}{key}" not in taken
    }
    for key, score in scores.items():
        both = isinstance(score, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = with_scores(merged[key], score, f"{prefix}{key}/") if both else score
    return merged


def replacement_note(own: Mapping[Any, Any], scores: Mapping[str, Any]) -> Caveat | None:
    before, after = flatten(own), flatten(scores)
    pairs = [
        f"{key!r} is {_brief(after[key])}, where the loop reported {_brief(before[key])}"
        for key in after
        if key in before and not _agree(before[key], after[key])
    ]
    text = "The exact scores from `val_metrics` take the place of the loop's own. At first, "
    return Caveat(REPLACED, f"{text}{'; '.join(pairs)}.") if pairs else None


def _agree(own: object, score: object) -> bool:
    """As far as a loop that works in float32 can."""
    return isinstance(own, float) and isinstance(score, float) and isclose(own, score, rel_tol=1e-5)


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:40]
