"""Keeps a scheduler's memory through a restore or a retry, and PBT from stalling."""

import base64
import io
import math
import pickle
from collections.abc import Mapping
from typing import Any

from ray import cloudpickle
from ray.train import Checkpoint
from ray.train._internal.session import _FutureTrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining

from ray_syncval._ray.driver.checkpoint_index import checkpoints_of, offered_path
from ray_syncval._results.selection import flatten

# Tune's snapshot leaves the scheduler out, but holds any other attribute of the controller. So the
# scheduler's state rides there, and is always of the same moment as the trials'.
_STORED = "syncval_scheduler"


def store_scheduler(controller: TuneController) -> None:
    """Call just before Tune writes a snapshot."""
    statuses = {trial: trial.status for trial in controller.get_trials()}
    scheduler, buffer = controller.scheduler_alg, io.BytesIO()
    _Pickler(buffer).dump((type(scheduler).__name__, vars(scheduler), statuses))
    setattr(controller, _STORED, base64.b64encode(buffer.getvalue()).decode())


def restore_scheduler(controller: TuneController) -> None:
    """Call once Tune has added the restored trials, and before it starts any."""
    if (stored := getattr(controller, _STORED, None)) is None:
        return
    scheduler = controller.scheduler_alg
    name, state, statuses = _Unpickler(base64.b64decode(stored), controller).load()
    if name != type(scheduler).__name__:  # `tune.run` may resume with another.
        return
    vars(scheduler).update(state)
    for trial in controller.get_trials():
        was_live = statuses.get(trial) in (Trial.PENDING, Trial.RUNNING, Trial.PAUSED)
        if was_live and trial.is_finished():  # The user has chosen not to resume it.
            scheduler.on_trial_remove(controller, trial)
        elif not was_live and not trial.is_finished():  # It had failed, and gets another try.
            scheduler.on_trial_add(controller, trial)
        elif was_live and trial.last_result.get("done"):  # Only its last save was on its way.
            last = flatten(trial.last_result)
            scheduler.on_trial_complete(controller, trial, last)
            controller.search_alg.on_trial_complete(trial.trial_id, result=last)
            controller._set_trial_status(trial, Trial.TERMINATED)
        elif statuses.get(trial) == Trial.PAUSED:  # Tune would start it ahead of its round.
            controller._set_trial_status(trial, Trial.PAUSED)


def _reference(kind: str, key: str) -> object:
    """Stands in a pickle for something that Tune restores. `_Unpickler` knows it by its name."""


def _key(path: str) -> str:
    """A checkpoint's trial and name, which stay when the experiment is moved."""
    return "/".join(path.split("/")[-2:])


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Trial):
            return _reference, ("trial", obj.trial_id)
        if isinstance(obj, Checkpoint | _FutureTrainingResult):
            return _reference, ("checkpoint", _key(offered_path(obj) or ""))
        if isinstance(obj, TuneController):
            return _reference, ("controller", "")
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, controller: TuneController) -> None:
        super().__init__(io.BytesIO(data))
        self._known: dict[tuple[str, str], object] = {("controller", ""): controller}
        for trial in controller.get_trials():
            self._known["trial", trial.trial_id] = trial
            for checkpoint in filter(None, (each.checkpoint for each in checkpoints_of(trial))):
                self._known["checkpoint", _key(checkpoint.path)] = checkpoint

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.startswith("ray_syncval.") and name == _reference.__name__
        return self._look_up if is_ours else super().find_class(module, name)

    def _look_up(self, kind: str, key: str) -> object:
        if (kind, key) in self._known or kind != "trial":
            return self._known.get((kind, key))
        failed = Trial("", trial_id=key, stub=True)  # The restore has started it anew, as another.
        failed.set_status(Trial.ERROR)
        return failed


class PbtRounds:
    """Keeps the trials of population based training in their rounds, whichever of them fails."""

    def __init__(self, controller: TuneController, pbt: PopulationBasedTraining) -> None:
        self._controller = controller
        self._pbt = pbt
        self._states: dict[Trial, Any] = {}
        self._round_ends_at: float | None = None
        self._times_at_start: Mapping[Trial, float] = {}

    def note_start(self, trial: Trial) -> None:
        self._states[trial] = self._pbt._trial_state[trial]

    def note_retry(self, trial: Trial) -> None:
        """PBT takes a retried trial for a new one, and would compare it at its next report."""
        if trial in self._states:
            self._pbt._trial_state[trial] = self._states[trial]

    def queue_behind_donor(self, trial: Trial) -> None:
        """Call after each report. Asynchronous PBT has paused the trial by then only to replace it.

        It next runs whichever has trained least, and a clone ties with its donor. If the clone won
        the tie while scores fall, it would lose to the waiting donor's old score for ever.
        """
        if trial.status == Trial.PAUSED and not self._pbt._synch:
            state: Any = self._pbt._trial_state[trial]
            state.last_train_time = math.nextafter(state.last_train_time, math.inf)

    def release_if_stalled(self) -> None:
        """Call after each of Tune's steps.

        Synchronous PBT pauses each trial until all have reported, and checks that only when a
        report arrives. So it waits for a trial that has failed, or that was the last of a round and
        ended without a report. No trial may run ahead of the others to end the wait: it would win
        the round by its extra training.
        """
        controller, pbt = self._controller, self._pbt
        if not pbt._synch:
            return
        # This changes Tune's own set, by which PBT goes, and which keeps failed trials.
        awaited: set[Trial] = controller.get_live_trials()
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
