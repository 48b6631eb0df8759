"""The pass that the trainer runs itself at each report."""

from collections.abc import Collection, Iterator
from typing import Any

import ray.train

from ray_syncval._base.errors import SetupError
from ray_syncval._exchange.exchange import Exchange
from ray_syncval._exchange.layout import Layout
from ray_syncval._ray.context import RankContext
from ray_syncval._ray.messages import Validation
from ray_syncval._ray.worker.prepared import PreparedModels
from ray_syncval._tensors.values import plain
from ray_syncval._validation.randomness import preserved_randomness
from ray_syncval._validation.run import PassOptions, run_pass


class AutoValidation:
    def __init__(self, spec: Validation, config: dict[str, Any], context: RankContext) -> None:
        self._context = context
        self._spec = spec
        self._config = config
        self._made: Any = None
        self.models = PreparedModels()

    def scores(self, reported: Collection[str], exchange: Exchange) -> dict[str, Any]:
        """The scores to add to a report with the keys `reported`. Every rank must make the call."""
        spec = self._spec
        found: list[Any] = []

        def prepare() -> None:
            if clash := sorted(spec.metrics.keys() & reported):
                raise SetupError(
                    f"{clash[0]!r} is both in the report and in `val_metrics`. Rename one of them, "
                    "or stop reporting the loop's own number."
                )
            found.extend((self.models.only(), self._data()))

        exchange.all_gather(prepare)
        model, data = found
        own = self._context.exchange("validate")
        layout, options = Layout(own.rank, own.size), PassOptions(spec.step, spec.presharded)
        scores = run_pass(own, layout, self._context.sources, model, data, spec.metrics, options)
        return dict(plain(scores))

    def _data(self) -> Any:
        given = self._spec.data
        if isinstance(given, str):
            return ray.train.get_dataset_shard(given)
        if not callable(given):
            return given
        if self._made is None or isinstance(self._made, Iterator):  # Those get used up.
            with preserved_randomness():
                self._made = given(self._config)
        return self._made
