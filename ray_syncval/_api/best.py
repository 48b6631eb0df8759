"""`best_result`."""

import os

import ray.air
from pyarrow.fs import FileSystem
from ray.tune import ExperimentAnalysis, ResultGrid

from ray_syncval._base.warn import logger
from ray_syncval._ray.contract import checked_imports
from ray_syncval._results.sweep import best_report, caveats_of, goal_of

with checked_imports():
    from ray_syncval._ray.driver.results import as_result, read_results


def best_result(
    results: ResultGrid | ExperimentAnalysis | ray.air.Result | str | os.PathLike[str],
    metric: str | None = None,
    mode: str | None = None,
    *,
    storage_filesystem: FileSystem | None = None,
) -> ray.air.Result:
    """The best saved report of any trial, with its own metrics, config and checkpoint.

    Ray's `get_best_result` gives a trial's last report. This gives the best one whose checkpoint
    is on storage, and warns if a better score has none. A score that is not finite never wins.
    It repeats any warning that the sweep's scores may not be exact.

    Args:
        results: What `Tuner.fit`, `tune.run` or `trainer.fit` returned, or the path or URI of an
            experiment, which may have been moved.
        metric: The key to rank by. The default is the tuned one, or else `SyncValCallback`'s.
        mode: "min" or "max". It has a default only for those metrics.
        storage_filesystem: The filesystem that a path is on, if the run had a custom one.

    Raises:
        SyncValError: If no report has both a finite score and a checkpoint.

    Example:
        >>> best = best_result(results, "val_loss", "min")
        >>> best.metrics["val_loss"], best.config
        (0.25, {'lr': 0.5})
    """
    found = read_results(results, storage_filesystem)
    goal = goal_of(found, metric, mode)
    best = best_report(found, goal)
    for text in caveats_of(found.trials, best.trial, goal):
        logger.warning(text)
    return as_result(best)
