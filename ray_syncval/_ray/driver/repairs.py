"""Keeps Tune going where it would stall or end a healthy trial."""

from collections.abc import Mapping
from typing import Any

from ray.exceptions import RayActorError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining


# It pauses each trial until all have reported, and checks that only when a report arrives. So it
# waits for a trial that has failed, or that was the last of a round and ended without a report. No
# trial may run ahead of the others to end the wait: it would win the round by its extra training.
class PbtBarrier:
    def __init__(self, controller: TuneController) -> None:
        self._controller = controller
        self._round_ends_at: float | None = None
        self._times_at_start: Mapping[Trial, float] = {}

    def release_if_stalled(self) -> None:
        """Call after each of Tune's steps."""
        controller, pbt = self._controller, self._controller.scheduler_alg
        if not (isinstance(pbt, PopulationBasedTraining) and pbt._synch):
            return
        awaited: set[Trial] = controller.get_live_trials()  # Tune's own set keeps failed trials.
        awaited -= {trial for trial in awaited if trial.is_finished()}
        times = {trial: pbt._trial_state[trial].last_train_time for trial in awaited}
        if pbt._next_perturbation_sync != self._round_ends_at:
            self._round_ends_at, self._times_at_start = pbt._next_perturbation_sync, times
        all_paused = awaited and all(trial.status == Trial.PAUSED for trial in awaited)
        if not all_paused or pbt.choose_trial_to_run(controller) is not None:
            return
        if reported := [each for each in awaited if times[each] != self._times_at_start.get(each)]:
            # Shown a report of this round again, PBT finds nobody missing, and ends the round.
            trial = min(reported, key=times.__getitem__)
            pbt.on_trial_result(controller, trial, pbt._trial_state[trial].last_result or {})
        else:  # After a restore, or on a clock of seconds, all may stand at a round's end already.
            pbt._next_perturbation_sync += pbt._perturbation_interval


# Tune hears of that death twice: from the actor, and from the `reset` that it asked of it. The
# first time it queues the trial again, as `max_failures` allows. The second time it finds a trial
# that is not running, and ends it for good.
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
