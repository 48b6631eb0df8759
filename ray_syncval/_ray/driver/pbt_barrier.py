"""Keeps synchronous PBT from waiting for ever.

It pauses each trial until all have reported, and checks that only when a report arrives. So it
waits for a trial that has failed, or that was the last of a round and ended without a report.
"""

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining


def release_stalled(controller: TuneController) -> None:
    pbt = controller.scheduler_alg
    if not (isinstance(pbt, PopulationBasedTraining) and pbt._synch):
        return
    awaited: set[Trial] = controller.get_live_trials()  # Tune's own set, which keeps failed trials.
    awaited -= {trial for trial in awaited if trial.is_finished()}
    all_paused = awaited and all(trial.status == Trial.PAUSED for trial in awaited)
    if all_paused and pbt.choose_trial_to_run(controller) is None:
        # As after a retry, this trial resumes from its checkpoint. Its next report ends the round.
        behind = min(awaited, key=lambda trial: trial.last_result.get("training_iteration", 0))
        pbt.on_trial_add(controller, behind)
