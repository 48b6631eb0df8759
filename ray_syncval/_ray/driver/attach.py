"""Adds a `SweepMonitor` to the sweep that is calling us."""

from ray.tune.execution.tune_controller import TuneController

from ray_syncval._ray.driver.monitor import SweepMonitor
from ray_syncval._ray.stack import callers


def attach() -> SweepMonitor | None:
    """The calling sweep's monitor, or None if no sweep is calling.

    Tune gives neither a trainable nor a callback its controller, so it is found on the stack.
    """
    for frame in callers():
        if frame.f_globals.get("__name__") == TuneController.__module__:
            controller = frame.f_locals.get("self")
            if isinstance(controller, TuneController):
                return _monitor_of(controller)
    return None


def _monitor_of(controller: TuneController) -> SweepMonitor:
    callbacks = controller._callbacks._callbacks
    for callback in callbacks:
        if isinstance(callback, SweepMonitor):
            return callback
    monitor = SweepMonitor(controller)
    # Last, so that callbacks can pin a checkpoint before it evicts.
    controller._callbacks._callbacks = [*callbacks, monitor]
    return monitor
