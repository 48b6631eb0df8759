"""Reads the saved reports out of every form in which Ray returns or stores results."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray.air
import ray.tune
from pyarrow.fs import FileSystem
from ray.train._internal.storage import get_fs_and_path
from ray.train.constants import CHECKPOINT_DIR_NAME
from ray.train.v2._internal.constants import CHECKPOINT_MANAGER_SNAPSHOT_FILENAME
from ray.train.v2.api.result import Result as TrainResult
from ray.tune import ExperimentAnalysis, ResultGrid
from ray.tune.result import AUTO_RESULT_KEYS, DEFAULT_METRIC, SHOULD_CHECKPOINT

from ray_syncval import _storage
from ray_syncval._errors import SyncValError
from ray_syncval._record import Record, Records, newest_run

_RAYS_OWN = {
    *AUTO_RESULT_KEYS,
    CHECKPOINT_DIR_NAME,
    SHOULD_CHECKPOINT,
    "config",
    "done",
    "trial_id",
}


@dataclass
class TrialResults:
    path: str
    saved: list[tuple[Any, dict[str, Any]]]  # Each checkpoint with its own report.
    history: Any = None  # A data frame of all reports, saved or not.


@dataclass
class Results:
    fs: FileSystem
    trials: list[TrialResults]
    metric: str | None = None
    mode: str | None = None
    records: list[Record] = field(default_factory=list)


def read_results(source: Any, filesystem: FileSystem | None) -> Results:
    if isinstance(source, str | os.PathLike):
        return _from_path(os.fspath(source), filesystem)
    if isinstance(source, ResultGrid):
        source = source._experiment_analysis
    if isinstance(source, ExperimentAnalysis):
        return _from_analysis(source)
    if isinstance(source, ray.air.Result):
        return _from_result(source)
    raise SyncValError(
        "best_result takes what Tuner.fit, tune.run or trainer.fit returns, or the path of an "
        f"experiment, not a {type(source).__name__}."
    )


def _from_path(uri: str, filesystem: FileSystem | None) -> Results:
    if filesystem is None and "://" not in uri:
        uri = os.path.abspath(os.path.expanduser(uri))
    fs, path = get_fs_and_path(uri, filesystem)
    path = path.rstrip("/")
    names = _storage.names_in(fs, path)
    if CHECKPOINT_MANAGER_SNAPSHOT_FILENAME in names:
        return _from_result(TrainResult.from_path(path, fs))
    try:
        analysis = ExperimentAnalysis(path, storage_filesystem=fs)
    except Exception as error:
        # Tune's snapshot may be missing or damaged. The record alone still names the winner.
        if (run := newest_run(fs, path)) is not None:
            return _with_records(Results(fs, []), path, run)
        raise SyncValError(
            f"No experiment could be read at {uri!r}. Pass the directory <storage_path>/<name>, "
            f"which is `results.experiment_path`. ({type(error).__name__}: {error})"
        ) from error
    return _from_analysis(analysis)


def _from_analysis(analysis: Any) -> Results:
    trials = [trial for trial in analysis.trials if trial.storage.trial_dir_name]
    metric = analysis.default_metric
    results = Results(
        analysis._fs,
        [
            TrialResults(
                trial.path,
                [
                    (entry.checkpoint, entry.metrics)
                    for entry in trial.run_metadata.checkpoint_manager.best_checkpoint_results
                ],
                analysis.trial_dataframes.get(trial.trial_id),
            )
            for trial in trials
        ],
        None if metric == DEFAULT_METRIC else metric,
        analysis.default_mode,
    )
    if not analysis.trials:
        return results
    return _with_records(results, analysis.experiment_path, analysis.trials[0].storage._timestamp)


def _with_records(results: Results, experiment: str, run: str) -> Results:
    results.records = Records(results.fs, experiment, run).read_all()
    for record in results.records:
        path = posixpath.join(experiment, record.trial)
        checkpoint = ray.tune.Checkpoint(posixpath.join(experiment, record.checkpoint), results.fs)
        trial = next((trial for trial in results.trials if trial.path == path), None)
        if trial is None:
            results.trials.append(trial := TrialResults(path, []))
        others = [pair for pair in trial.saved if pair[0].path != checkpoint.path]
        trial.saved = [(checkpoint, record.metrics), *others]
    return results


def _from_result(result: Any) -> Results:
    saved = list(result.best_checkpoints or [])
    if isinstance(result, TrainResult):
        saved = _of_lone_run(result, saved)
    return Results(result.filesystem, [TrialResults(result.path, saved, result.metrics_dataframe)])


def _of_lone_run(result: Any, saved: list[Any]) -> list[Any]:
    """Add the iteration and the config, which Train does not store, where the history has them.

    It lacks the checkpoints of an earlier `fit()` under the same name, whose config is unknown.
    """
    history = result.metrics_dataframe
    known: dict[str, dict[str, Any]] = {}
    if history is not None and "config" in history.attrs and CHECKPOINT_DIR_NAME in history:
        config = dict(history.attrs["config"])
        counts = history["training_iteration"].tolist()
        for name, count in zip(history[CHECKPOINT_DIR_NAME], counts, strict=True):
            known[name] = {"training_iteration": count, "config": config}
    names = [posixpath.relpath(checkpoint.path, result.path) for checkpoint, _ in saved]
    if reused := [name for name, count in Counter(names).items() if count > 1]:
        raise SyncValError(
            f"Several reports were stored in {reused[0]!r}, each over the last, so their scores "
            "no longer describe it. Give each its own `checkpoint_dir_name`, or none."
        )
    return [
        (checkpoint, {**known.get(name, {}), **metrics})
        for name, (checkpoint, metrics) in zip(names, saved, strict=True)
    ]


def as_result(fs: FileSystem, trial: TrialResults, checkpoint: Any, metrics: dict[str, Any]) -> Any:
    return ray.tune.Result(
        metrics=dict(metrics),
        checkpoint=checkpoint,
        error=None,
        path=trial.path,
        metrics_dataframe=trial.history,
        best_checkpoints=[(checkpoint, metrics)],
        _storage_filesystem=fs,
    )


def reported_names(names: Iterable[str]) -> list[str]:
    """The names that the user's loop reported, without those that Tune adds."""
    return sorted(name for name in set(names) if name.partition("/")[0] not in _RAYS_OWN)
