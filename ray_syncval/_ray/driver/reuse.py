"""Lets Tune retry a trial that was handed a dead actor under `reuse_actors`.

Tune hears of that death twice: from the actor, and from the `reset` that it asked of it. The first
time it queues the trial again, as `max_failures` allows. The second time it finds a trial that is
not running, and ends it for good.
"""

from typing import Any

from ray.exceptions import RayActorError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial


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
