"""The pass that the trainer runs itself at each report."""

from collections.abc import Iterator, Mapping
from typing import Any

import ray.train
from torch import nn

from ray_syncval._base.errors import SetupError, name_ranks
from ray_syncval._base.log import Caveat
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.messages import Validation
from ray_syncval._ray.worker.prepared import PreparedModels
from ray_syncval._results.caveats import REPLACED
from ray_syncval._results.selection import flatten
from ray_syncval._tensors.values import plain
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.run import run_validation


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
        if key in before
    ]
    text = "The exact scores from `val_metrics` take the place of the loop's own. At first, "
    return Caveat(REPLACED, f"{text}{'; '.join(pairs)}.") if pairs else None


def _brief(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:40]
