"""Reads the saved reports out of every form in which Ray returns or stores results."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
import ray.air
import ray.train
import ray.tune
from pyarrow.fs import FileSystem
from ray.train import Checkpoint
from ray.train.v2._internal.constants import CHECKPOINT_MANAGER_SNAPSHOT_FILENAME
from ray.tune import ExperimentAnalysis, ResultGrid
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC

from ray_syncval._base import storage
from ray_syncval._base.errors import SetupError, SyncValError
from ray_syncval._ray.driver.checkpoint_index import ADDED_KEYS, checkpoints_of
from ray_syncval._ray.messages import label_of
from ray_syncval._results.record import Records, newest_run
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, flatten
from ray_syncval._results.sweep import Candidate, Results, SavedReport, TrialResults


def read_results(source: object, filesystem: FileSystem | None) -> Results:
    if isinstance(source, str | os.PathLike):
        return _from_path(os.fspath(source), filesystem)
    if isinstance(source, ResultGrid):
        source = source._experiment_analysis
    if isinstance(source, ExperimentAnalysis):
        return _from_analysis(source)
    if isinstance(source, ray.air.Result):
        return _from_result(source)
    raise SetupError(
        "Pass what Tuner.fit, tune.run or trainer.fit returns, or the path of an "
        f"experiment, not a {type(source).__name__}."
    )


def _from_path(uri: str, filesystem: FileSystem | None) -> Results:
    if filesystem is None and "://" not in uri:
        uri = os.path.abspath(os.path.expanduser(uri))
    fs, path = (filesystem, uri) if filesystem else FileSystem.from_uri(uri)
    path = path.rstrip("/")
    if CHECKPOINT_MANAGER_SNAPSHOT_FILENAME in storage.names_in(fs, path):
        return _from_result(ray.train.Result.from_path(path, fs))
    try:
        analysis = ExperimentAnalysis(path, storage_filesystem=fs)
    except Exception as error:
        # Tune's snapshot may be missing or damaged. The record alone still names the winner.
        if (run := newest_run(fs, path)) is not None:
            return _with_records(Results([], ADDED_KEYS), fs, path, run)
        raise SyncValError(  # It names the path, since a URI may hold a secret key.
            f"No experiment could be read at {path!r}. Pass the directory <storage_path>/<name>, "
            f"which is `results.experiment_path`. ({type(error).__name__}: {error})"
        ) from error
    return _from_analysis(analysis)


def read_trials(trials: list[Trial], logs: Mapping[str, pd.DataFrame] = {}) -> Results:
    """`logs` are the histories that Ray has read already, by trial id."""
    started = [trial for trial in trials if trial.relative_logdir]
    found = [
        TrialResults(
            str(trial.path),
            trial.storage.storage_filesystem,
            _saved((each.checkpoint, each.metrics) for each in checkpoints_of(trial)),
            _history(trial, logs.get(trial.trial_id)),
            trial.trial_id,
            trial.config,
        )
        for trial in started
        if trial.storage
    ]
    return Results(found, ADDED_KEYS)


def _from_analysis(analysis: ExperimentAnalysis) -> Results:
    results = read_trials(analysis.trials, analysis.trial_dataframes)
    metric = None if analysis.default_metric == DEFAULT_METRIC else analysis.default_metric
    results.metric, results.mode = metric, analysis.default_mode
    if not analysis.trials or (where := analysis.trials[0].storage) is None:
        return results
    label = label_of(where)
    run = label.get("run", where._timestamp)
    _with_records(results, where.storage_filesystem, analysis.experiment_path, run)
    # Ray stores no metric with the results. A path's default is its callback's, if there is one.
    if metric is None and len({r.goal.metric for r in results.records if r.by_callback}) != 1:
        results.metric, results.mode = label.get("metric"), label.get("mode")
    return results


def _history(trial: Trial, by_ray: pd.DataFrame | None) -> pd.DataFrame | None:
    """Ray reads nothing of a log whose last line is cut short, as a running trial's may be."""
    if by_ray is not None and not by_ray.empty:
        return by_ray
    assert trial.storage is not None
    try:
        log = storage.read(trial.storage.storage_filesystem, f"{trial.path}/result.json")
    except OSError:
        return by_ray
    rows = []
    for line in log.splitlines():
        with suppress(ValueError):
            rows.append(flatten(json.loads(line)))
    return pd.DataFrame(rows)


def _saved(pairs: Iterable[tuple[Checkpoint | None, dict[str, Any]]]) -> list[SavedReport]:
    return [SavedReport(each.path, each.filesystem, metrics) for each, metrics in pairs if each]


def _with_records(results: Results, fs: FileSystem, experiment: str, run: str) -> Results:
    results.records = Records(fs, experiment, run).read_all()
    for record in results.records:
        path = posixpath.join(experiment, record.trial)
        report = SavedReport(posixpath.join(experiment, record.checkpoint), fs, record.metrics)
        trial = next((trial for trial in results.trials if trial.path == path), None)
        if trial is None:
            known = record.metrics.get("trial_id"), record.metrics.get("config")
            results.trials.append(trial := TrialResults(path, fs, [], None, *known))
        trial.saved = [report, *(other for other in trial.saved if other.path != report.path)]
    return results


def _from_result(result: ray.air.Result) -> Results:
    saved = _saved(result.best_checkpoints or [])
    if isinstance(result, ray.train.Result):
        # Train keeps the latest beyond `num_to_keep`, and may leave it out of that list.
        latest = _saved([(result.checkpoint, result.metrics or {})])
        saved += [each for each in latest if all(each.path != other.path for other in saved)]
        saved = _of_lone_run(result, saved)
    trial = TrialResults(result.path, result.filesystem, saved, result.metrics_dataframe)
    last = result.metrics or {}
    trial.id, trial.config = last.get("trial_id"), last.get("config")
    return Results([trial], ADDED_KEYS)


def _of_lone_run(result: ray.air.Result, saved: list[SavedReport]) -> list[SavedReport]:
    """Add the iteration and the config, which Train does not store, where the history has them.

    It lacks the checkpoints of an earlier `fit()` under the same name, whose config is unknown.
    """
    history = result.metrics_dataframe
    known: dict[str, dict[str, object]] = {}
    if history is not None and "config" in history.attrs and CHECKPOINT_DIR_NAME in history:
        config = dict(history.attrs["config"])
        counts = history["training_iteration"].tolist()
        for name, count in zip(history[CHECKPOINT_DIR_NAME], counts, strict=True):
            known[name] = {"training_iteration": count, "config": config}
    names = [posixpath.relpath(report.path, result.path) for report in saved]
    if reused := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(
            f"Several reports were stored in {reused[0]!r}, each over the last, so their scores "
            "no longer describe it. Give each its own `checkpoint_dir_name`, or none."
        )
    return [
        report._replace(metrics={**known.get(name, {}), **report.metrics})
        for name, report in zip(names, saved, strict=True)
    ]


def as_result(best: Candidate) -> ray.air.Result:
    checkpoint = ray.tune.Checkpoint(best.report.path, best.report.fs)
    return ray.tune.Result(
        metrics=dict(best.report.metrics),
        checkpoint=checkpoint,
        error=None,
        path=best.trial.path,
        metrics_dataframe=best.trial.history,
        best_checkpoints=[(checkpoint, best.report.metrics)],
        _storage_filesystem=best.trial.fs,
    )
