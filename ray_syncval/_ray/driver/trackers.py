"""Gives Tune's callbacks for W&B and MLflow a trial's whole config, and the values of `log`."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from ray_syncval._base import storage
from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.trial.trainable import merge_configs
from ray_syncval._results.log_files import LogReader
from ray_syncval._results.selection import finite
from ray_syncval._results.tables import cell

_WANDB = "ray.air.integrations.wandb", "WandbLoggerCallback"
_MLFLOW = "ray.air.integrations.mlflow", "MLflowLoggerCallback"
_WAIT = "It gets up to {:g} s, the trainer's `timeout`. What it has not sent by then may be lost."


def is_tracker(callback: Callback) -> bool:
    return is_instance(callback, *_WANDB) or is_instance(callback, *_MLFLOW)


class Tracker(Callback):
    """Stands in Tune's list for a tracker's callback, and calls that on a thread of its own.

    So a tracker that is slow holds up no trial, and one that fails or hangs costs no result.
    """

    def __init__(
        self, inner: Any, config: Mapping[str, Any], warnings: Warnings, timeout: float = 1800.0
    ) -> None:
        self._inner, self._warnings, self._timeout = inner, warnings, timeout
        self._name = type(inner).__name__
        self._loop_config = _shortened(config)
        self._views: dict[Trial, _TrialView] = {}
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        # Not an executor, whose thread Python waits for at exit.
        self._thread = Thread(target=self._work, name="ray_syncval tracker", daemon=True)
        self._thread.start()
        for event in dir(Callback):
            if event.startswith("on_") and event != "on_experiment_end":
                setattr(self, event, partial(self._pass_on, event))
        # A wrong project or key is best known before training, so `setup` may raise.
        for name in ("setup", "get_state", "set_state"):
            setattr(self, name, getattr(inner, name))

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        self._pass_on("on_experiment_end", trials=trials, **info)
        for trial in self._views:
            self._calls.put(partial(_store_offline_runs, trial))
        self._calls.put(None)
        self._thread.join(notice := min(10, self._timeout))
        if self._thread.is_alive():
            self._warnings.warn(f"{self._name} is still sending. {_WAIT.format(self._timeout)}")
            self._thread.join(self._timeout - notice)

    def _work(self) -> None:
        while call := self._calls.get():
            self._attempt(call)

    def _attempt(self, call: Callable[..., object], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:
            why = describe(error)
            if self._warnings.is_first((self, type(error).__name__)):
                self._warnings.warn(f"The sweep goes on, but {self._name} failed: {why}")

    def _pass_on(self, event: str, **info: Any) -> None:
        if getattr(type(self._inner), event) is getattr(Callback, event):
            return
        if (trial := info.get("trial")) is None:
            return self._calls.put(partial(getattr(self._inner, event), **info))
        if "result" in info:  # Tune goes on to change it.
            info["result"] = dict(info["result"])
        if trial not in self._views:
            self._views[trial] = _TrialView(trial)
        view = self._views[trial]
        config = _merged(self._loop_config, trial.config)

        def call() -> None:
            view.config = config
            if (result := info.get("result")) and is_instance(self._inner, *_WANDB):
                # Each result's config replaces the run's, key by key.
                result["config"] = _merged(self._loop_config, result.get("config", {}))
                if view.has_logged:  # A run has one step, and drops what comes for an earlier one.
                    result["iteration"] = result.pop("training_iteration")
            getattr(self._inner, event)(**{**info, "trial": view})

        if event in ("on_trial_result", "on_trial_complete", "on_trial_error"):
            self._calls.put(partial(self._send_logged, info["iteration"], view))
        self._calls.put(call)

    def _send_logged(self, iteration: int, view: "_TrialView") -> None:
        steps: dict[int, dict[str, float]] = {}
        for key, series in view.logged.news().items():
            numbers = {step: value for step, value in series.items() if finite(value) is not None}
            if is_instance(self._inner, *_MLFLOW):  # Key by key, as it refuses some, like "acc@1".
                self._attempt(_send_to_mlflow, self._inner._trial_runs[view], key, numbers)
                continue
            for step, value in numbers.items():
                steps.setdefault(step, {})[key] = value
        for step, values in sorted(steps.items()):
            view.has_logged = True
            self._inner.log_trial_result(iteration, view, {**values, "log_step": step})


class _TrialView:
    """A trial as a tracker sees it, with the whole config."""

    def __init__(self, trial: Trial) -> None:
        assert trial.storage is not None
        self._trial = trial
        self.config: dict[str, Any] = {}
        self.logged = LogReader(trial.storage.storage_filesystem, str(trial.path))
        self.has_logged = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def __str__(self) -> str:
        return str(self._trial)


def _send_to_mlflow(run: str, key: str, numbers: Mapping[int, float]) -> None:
    """Ray's callback makes a request for each value, which is far slower than a loop logs."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    points = [Metric(key, float(value), now, step) for step, value in numbers.items()]
    MlflowClient().log_batch(run, points)


def _store_offline_runs(trial: Trial) -> None:
    """W&B writes them to Ray's temporary directory, which Tune last stores before they end."""
    assert trial.storage is not None
    local = Path(str(trial.local_path))
    for file in filter(Path.is_file, local.glob("wandb/offline-run-*/**/*")):
        stored = f"{trial.path}/{file.relative_to(local).as_posix()}"
        storage.write(trial.storage.storage_filesystem, stored, file.read_bytes())


def _shortened(value: Any) -> Any:
    """A trainer's config may hold whole datasets, of which a tracker gets a short text."""
    if isinstance(value, Mapping):
        return {key: _shortened(each) for key, each in value.items()}
    return value if isinstance(value, int | float | None) else cell(value, longest=200)


def _merged(own: Mapping[str, Any], sample: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's config under the trial's sample, in the form that the sample has."""
    nested = "train_loop_config" in sample
    return merge_configs({"train_loop_config": own} if nested else own, sample)
