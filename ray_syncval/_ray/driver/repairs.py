"""Mends two faults of Tune's: it loses logged rows, and may end a trial that has retries left."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ray.exceptions import RayActorError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.logger import LoggerCallback

from ray_syncval._base import storage
from ray_syncval._base.libraries import replaced


@contextmanager
def keeping_logged_rows(controller: TuneController) -> Iterator[None]:
    """When a trial resumes, Tune's loggers replace their file with the last upload, which lags."""

    def continue_log(file_name: str, trial: Trial) -> None:
        if not controller.resumed:  # This driver has written every row, and still has the file.
            return
        assert trial.storage is not None
        file, stored = Path(str(trial.local_path), file_name), b""
        with suppress(OSError):
            stored = storage.read(trial.storage.storage_filesystem, f"{trial.path}/{file_name}")
        local = file.read_bytes() if file.exists() else b""
        longer = max(local, stored, key=len)
        if (whole := longer[: longer.rfind(b"\n") + 1]) != local:  # A kill may cut a row short.
            file.write_bytes(whole)

    with ExitStack() as undo:
        for callback in controller._callbacks._callbacks:
            if isinstance(callback, LoggerCallback):
                undo.enter_context(replaced(callback, _restore_from_remote=continue_log))
        yield


# When a reused actor dies between two trials, Tune hears of it twice: from the actor, and from the
# `reset` that it asked of it. The first time it queues the trial again, as `max_failures` allows.
# The second time it finds a trial that is not running, and ends it for good.
def count_a_death_once(controller: TuneController) -> None:
    # On the manager, since Tune stores the controller's own attributes in its snapshot.
    actors: Any = controller._actor_manager
    schedule = actors.schedule_actor_task

    def schedule_task(*args: object, **task: Any) -> object:
        if task.get("method_name") == "reset":
            on_error = task["on_error"]

            def unless_dead(actor: object, error: Exception) -> None:
                if not isinstance(error, RayActorError):
                    on_error(actor, error)

            task["on_error"] = unless_dead
        return schedule(*args, **task)

    actors.schedule_actor_task = schedule_task


def forget_reset(controller: TuneController, trial: Trial) -> None:
    """Tune gives no new actor to a trial whose `reset` has not answered."""
    controller._resetting_trials.discard(trial)
