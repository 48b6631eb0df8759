"""Gives Tune's callbacks for W&B and MLflow a trial's whole config, and the values of `log`."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from ray_syncval._base.errors import describe
from ray_syncval._base.libraries import is_instance
from ray_syncval._base.warn import Warnings
from ray_syncval._ray.trial.trainable import merge_configs
from ray_syncval._results.log_files import LogReader
from ray_syncval._results.selection import finite
from ray_syncval._results.tables import cell

_ITERATION = "training_iteration"
_LONGEST_TEXT = 200


def is_tracker(callback: Callback) -> bool:
    return _is_wandb(callback) or is_instance(
        callback, "ray.air.integrations.mlflow", "MLflowLoggerCallback"
    )


def _is_wandb(callback: Callback) -> bool:
    return is_instance(callback, "ray.air.integrations.wandb", "WandbLoggerCallback")


class Tracker(Callback):
    """Stands in Tune's list for a tracker's callback, and calls that on a thread of its own.

    So a tracker that is slow holds up no trial, and one that fails costs no result.
    """

    def __init__(self, inner: Any, loop_config: Mapping[str, Any], warnings: Warnings) -> None:
        self._inner = inner
        self._loop_config = _as_parameters(loop_config)
        self._warnings = warnings
        self._thread = ThreadPoolExecutor(1, "ray_syncval tracker")
        self._views: dict[Trial, _TrialView] = {}
        for event in dir(Callback):
            if event.startswith("on_") and event != "on_experiment_end":
                setattr(self, event, partial(self._pass_on, event))

    def setup(self, *args: Any, **info: Any) -> None:
        self._inner.setup(*args, **info)  # A wrong project or key is best known before training.

    def get_state(self) -> Any:
        return self._inner.get_state()

    def set_state(self, state: Any) -> None:
        self._inner.set_state(state)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        self._later(lambda: self._inner.on_experiment_end(trials=trials, **info))
        self._thread.shutdown()

    def _pass_on(self, event: str, **info: Any) -> None:
        if getattr(type(self._inner), event) is getattr(Callback, event):
            return
        if (trial := info.get("trial")) is None:
            return self._later(partial(getattr(self._inner, event), **info))
        if "result" in info:  # Tune goes on to change it.
            info["result"] = dict(info["result"])
        if trial not in self._views:
            self._views[trial] = _TrialView(trial)
        view = self._views[trial]
        config = _merged(self._loop_config, trial.config)

        def call() -> None:
            view.config = config
            if "result" in info and view.has_logged and _is_wandb(self._inner):
                # W&B has one step for a run, and drops what comes for an earlier one.
                info["result"]["iteration"] = info["result"].pop(_ITERATION)
            getattr(self._inner, event)(**{**info, "trial": view})

        if event in ("on_trial_result", "on_trial_complete", "on_trial_error"):
            self._later(lambda: self._send_logged(info["iteration"], view))
        self._later(call)

    def _send_logged(self, iteration: int, view: "_TrialView") -> None:
        steps: dict[int, dict[str, float]] = {}
        for key, series in view.logged.news().items():
            for step, value in series.items():
                if finite(value) is not None:
                    steps.setdefault(step, {})[key] = value
        for step, values in sorted(steps.items()):
            view.has_logged = True
            if _is_wandb(self._inner):
                self._inner.log_trial_result(iteration, view, {**values, "log_step": step})
            else:  # As a result, the step would be logged as the trial's iteration too.
                self._inner.mlflow_util.log_metrics(step, values, self._inner._trial_runs[view])

    def _later(self, call: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                call()
            except Exception as error:
                if self._warnings.is_first((self, type(error).__name__)):
                    name = type(self._inner).__name__
                    self._warnings.warn(f"{name} failed, and the sweep goes on: {describe(error)}")

        self._thread.submit(guarded)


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


def _as_parameters(config: Mapping[Any, Any]) -> dict[Any, Any]:
    """A trainer's config may hold whole datasets, of which a tracker gets a short text."""

    def short(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _as_parameters(value)
        return value if isinstance(value, int | float | None) else cell(value, _LONGEST_TEXT)

    return {key: short(value) for key, value in config.items()}


def _merged(own: Mapping[str, Any], sample: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's config under the trial's sample, in the form that the sample has."""
    nested = "train_loop_config" in sample
    return merge_configs({"train_loop_config": own} if nested else own, sample)
