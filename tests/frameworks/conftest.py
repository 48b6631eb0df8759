from pathlib import Path

import pytest
from ray import tune

from tests.cluster.conftest import _last_shutdown, cluster, warnings_given  # noqa: F401


class _Recorder(tune.Callback):
    def __init__(self):
        self.reports = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        name = result["checkpoint_dir_name"]
        self.reports.append({**result, "saved": name and Path(trial.path, name)})


@pytest.fixture(scope="module")
def sweep(cluster, tmp_path_factory):  # noqa: F811
    """Runs a trainer under Tune. Returns the results, and each report with its `saved` path."""

    def run(trainer, param_space=None, callbacks=(), **tune_options):
        recorder = _Recorder()
        results = tune.Tuner(
            trainer,
            param_space=param_space,
            tune_config=tune.TuneConfig(**tune_options),
            run_config=tune.RunConfig(
                storage_path=str(tmp_path_factory.mktemp("sweep")),
                callbacks=[recorder, *callbacks],
                verbose=0,
            ),
        ).fit()
        if results.errors:
            raise results.errors[0]
        return results, recorder.reports

    return run
