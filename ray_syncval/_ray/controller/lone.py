"""The controller of a `fit()` outside Tune."""

import dataclasses
import posixpath
from typing import Any

import pandas as pd
from ray.train import Checkpoint

from ray_syncval._ray.controller.controller import Controller
from ray_syncval._ray.v2_types import Result
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, count_nans, flatten


class LoneController(Controller):
    """Its result has unsaved reports too."""

    def __init__(self, **options: Any) -> None:
        self._history: list[tuple[dict[str, Any], str | None]] = []  # Row, checkpoint's path.
        self._last: dict[str, Any] | None = None
        super().__init__(**options)

    def _on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        self._last = metrics
        # The checkpoint manager has counted this report, and those before a resume.
        count = self._checkpoint_manager._current_report_index
        row = {"training_iteration": count, **flatten(metrics)}
        self._history.append((row, checkpoint.path if checkpoint else None))

    def _build_result(self) -> Result:
        result = super()._build_result()
        if self._last is None:
            return result
        # Ray's `get_best_checkpoint` is a bare min or max, in which a leading NaN wins.
        saved = sorted(result.best_checkpoints or [], key=lambda pair: count_nans(pair[1]))
        rows = [
            {**row, CHECKPOINT_DIR_NAME: path and posixpath.relpath(path, result.path)}
            for row, path in self._history
        ]
        return dataclasses.replace(
            result,
            metrics=self._last,
            best_checkpoints=saved,
            metrics_dataframe=pd.DataFrame(rows),
        )
