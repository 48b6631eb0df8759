"""Warns where Ray's own `Result` pairs a score with other weights."""

from collections.abc import Sequence

import ray.air
from ray.tune.experiment import Trial

from ray_syncval._base.log import logger
from ray_syncval._results.selection import CHECKPOINT_DIR_NAME, flatten


def warn_of_trials(trials: Sequence[Trial], tuned: Sequence[str]) -> None:
    if mispaired := [str(trial) for trial in trials if _is_mispaired(trial, tuned)]:
        logger.warning(
            "In %d trial(s), such as %s, the last report and the last checkpoint do not belong "
            "together, so Ray's Result, as from get_best_result, pairs a score with other "
            "weights. ray_syncval.best_result(results) takes both from one report.",
            len(mispaired),
            mispaired[0],
        )


def _is_mispaired(trial: Trial, tuned: Sequence[str]) -> bool:
    last = trial.run_metadata.last_result
    if trial.checkpoint is None or CHECKPOINT_DIR_NAME not in last:
        return False
    has_score = not tuned or not flatten(last).keys().isdisjoint(tuned)
    return has_score and not trial.checkpoint.path.endswith(f"/{last[CHECKPOINT_DIR_NAME]}")


def warn_of_lone_run(result: ray.air.Result) -> None:
    history = result.metrics_dataframe
    if result.checkpoint is None or history is None or CHECKPOINT_DIR_NAME not in history:
        return
    if history[CHECKPOINT_DIR_NAME].isna().iloc[-1]:
        logger.warning(
            "The last report had no checkpoint, so `result.metrics` does not describe "
            "`result.checkpoint`, which is older. ray_syncval.best_result(result, metric, mode) "
            "gives a score and a checkpoint from one report."
        )
