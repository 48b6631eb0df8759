"""Adds a `SweepMonitor` to the sweep that is calling us.

Tune gives neither a trainable nor a callback its controller, so that is found on the stack.
"""

from typing import Any

import ray.tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from ray_syncval._ray import contract
from ray_syncval._ray.driver.monitor import RunOptions, SweepMonitor
from ray_syncval._ray.stack import callers


def attach() -> SweepMonitor | None:
    """The calling sweep's monitor, or None if no sweep is calling."""
    for frame in callers():
        if frame.f_globals.get("__name__") == TuneController.__module__:
            controller = frame.f_locals.get("self")
            if isinstance(controller, TuneController):
                return _monitor_of(controller)
    return None


def trial_being_added() -> Trial | None:
    trial: Trial | None = _variables(contract.TUNE_ADDS_TRIAL.code()).get("trial")
    return trial


def _monitor_of(controller: TuneController) -> SweepMonitor:
    callbacks = controller._callbacks._callbacks
    for callback in callbacks:
        if isinstance(callback, SweepMonitor):
            return callback
    given = _variables(ray.tune.run.__code__)
    options = RunOptions(**{name: given[name] for name in RunOptions._fields if name in given})
    monitor = SweepMonitor(controller, options)
    # Last, so that callbacks can pin a checkpoint before it evicts.
    controller._callbacks._callbacks = [*callbacks, monitor]
    return monitor


def _variables(code: object) -> dict[str, Any]:
    return next((dict(frame.f_locals) for frame in callers() if frame.f_code is code), {})
