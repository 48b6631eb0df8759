"""`compare`. For a mapping it imports neither Ray nor torch."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow.fs import FileSystem

from ray_syncval._base.errors import SetupError
from ray_syncval._base.warn import logger
from ray_syncval._results import tables
from ray_syncval._results.configs import rank_sweep
from ray_syncval._results.selection import Goal
from ray_syncval._results.standings import Standings, checked_confidence, standings_of_rows
from ray_syncval._results.sweep import Results, goal_of, ranked_trials

if TYPE_CHECKING:
    import ray.air
    from ray.tune import ExperimentAnalysis, ResultGrid


class Comparison:
    """What `compare` found. It prints as a leaderboard, and shows as a table in a notebook.

    Attributes:
        winner: The id of the trial with the best score, or its key in the mapping. A config goes
            by the id of its best repeat.
        config: The winner's config, without the keys that it was repeated over. None for a mapping.
        tied: The names that the rows cannot tell from the best, the winner first.
        expected: What the winner should score on fresh data, corrected for having been picked.
        reason: Why `tied` and `expected` are None, if they are.
    """

    def __init__(self, standings: Standings) -> None:
        self._standings = standings
        self.winner = standings.lines[0].name
        self.config = standings.config
        self.tied = standings.tied
        self.expected = standings.expected
        self.reason = standings.why_not

    @cached_property
    def table(self) -> pa.Table:
        """A line for each trial or config, the best first."""
        return tables.as_arrow(self._standings)

    def __repr__(self) -> str:
        return tables.as_text(self._standings)

    def _repr_html_(self) -> str:
        return tables.as_html(self._standings)


def compare(
    results: (
        "ResultGrid | ExperimentAnalysis | ray.air.Result | str | os.PathLike[str] "
        "| Mapping[Any, Any]"
    ),
    metric: str | None = None,
    mode: str | None = None,
    *,
    over: str | Collection[str] | None = None,
    confidence: float = 0.95,
    storage_filesystem: FileSystem | None = None,
) -> Comparison:
    """Rank the trials, and say which of them the validation rows cannot tell from the best.

    The result has `winner`, `config`, `tied`, `expected` and `table`, from one seeded, paired
    bootstrap over every scored report. Where scores cannot be matched to the same rows, there are
    no intervals, `tied` and `expected` are None, and `reason` says why.

    Args:
        results: What `best_result` takes, or a mapping from a name to one score for each row,
            with the same rows in the same order.
        metric: The key to rank by, as for `best_result`. With a mapping it is only a title.
        mode: "min" or "max". A mapping has no default.
        over: The config's keys over which configs were repeated, such as "fold". Configs are then
            ranked, each by the mean of its repeats. By default that is done for "fold", "seed" and
            Tune's `Repeater`, if configs do repeat. `()` ranks trials.
        confidence: The chance that the truly best is among the tied, from 0.5 to 0.995.
        storage_filesystem: The filesystem that a path is on, if the run had a custom one.

    Raises:
        SyncValError: If nothing has a finite score.

    Example:
        >>> right = {"a": [1, 1, 1, 0] * 25, "b": [0, 1, 1, 1] * 24 + [0] * 4, "c": [1, 0] * 50}
        >>> result = compare(right, mode="max")
        >>> result.winner, result.tied
        ('a', ['a', 'b'])
    """
    confidence = checked_confidence(confidence)
    if isinstance(results, Mapping):
        if over:
            raise SetupError("`over` names keys of a sweep's configs, and a mapping has none.")
        if mode is None:
            raise SetupError("Say whether the best score is the lowest: pass mode='min' or 'max'.")
        standings = standings_of_rows(results, Goal(metric or "score", mode), confidence)
    else:
        found = read_sweep(results, storage_filesystem)
        goal = goal_of(found, metric, mode)
        standings = rank_sweep(ranked_trials(found, goal), goal, confidence, over)
    for text in standings.warnings:
        logger.warning(text)
    # Of these, only the sweep's own are repeated under the leaderboard.
    return Comparison(replace(standings, notes=()))


def read_sweep(source: object, filesystem: FileSystem | None = None) -> Results:
    from ray_syncval._ray.contract import checked_imports

    with checked_imports():
        from ray_syncval._ray.driver.results import read_results

    return read_results(source, filesystem)
