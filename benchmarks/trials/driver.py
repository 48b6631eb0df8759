"""The process that runs one `Experiment`. It leaves what Tune saw in a directory."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from benchmarks.harness.answers import require
from benchmarks.harness.findings import OURS
from benchmarks.trials.experiment import FLOOR, RECIPE, Experiment
from benchmarks.trials.loops import WORKERS, lone_loop, worker_loop
from benchmarks.trials.slow_storage import slow_storage


class Seen(tune.Callback):
    def __init__(self) -> None:
        self.trials: dict[str, list[dict[str, float]]] = {}

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        report = {key: result[key] for key in ("score", "step")}
        self.trials.setdefault(trial.trial_id, []).append(report)


def recipe(config: dict[str, Any]) -> None:
    """Ray's advice for Train V2: each trial is a function that runs a trainer."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    TorchTrainer(
        worker_loop,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=WORKERS),
        run_config=RunConfig(
            name=f"train-{tune.get_context().get_trial_id()}",
            storage_path=config["storage"],
            callbacks=[TuneReportCallback()],
        ),
    ).fit()


def _tuner(experiment: Experiment, directory: Path, seen: Seen) -> tune.Tuner:
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer

    storage = str(directory / "storage")
    space: dict[str, Any] = {
        "lr": tune.uniform(0, 1),
        "reports": experiment.reports,
        "checkpoints": experiment.checkpoints,
        "logs": experiment.logs,
        "upload_bytes": experiment.upload_bytes,
        "idle_s": experiment.idle_s,
        "trainer_reduces": experiment.contender == OURS,
        "log": str(directory / "log"),
        "storage": storage,
    }
    callbacks: list[tune.Callback] = [seen]
    trainable: Any
    if experiment.contender in (RECIPE, FLOOR):
        trainable = recipe if experiment.contender == RECIPE else lone_loop
    else:
        trainer: Any = TorchTrainer
        if experiment.contender == OURS:
            from ray_syncval import SyncValCallback, SyncValTrainer

            trainer = SyncValTrainer
            callbacks += [SyncValCallback("score", "max")] * experiment.checkpoints
        trainable = trainer(worker_loop, scaling_config=ScalingConfig(num_workers=WORKERS))
        space = {"train_loop_config": space}
    scheduler = None
    if experiment.pbt_interval:
        scheduler = PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=experiment.pbt_interval,
            hyperparam_mutations={"train_loop_config": {"lr": tune.uniform(0, 1)}},
            synch=True,
        )
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            num_samples=experiment.trials,
            scheduler=scheduler,
            # PBT needs its whole population alive. The cluster then has room for one at a time.
            max_concurrent_trials=None if scheduler else 1,
            reuse_actors=experiment.reuse_actors,
        ),
        run_config=tune.RunConfig(
            storage_path=storage,
            storage_filesystem=slow_storage() if experiment.upload_bytes else None,
            callbacks=callbacks,
            verbose=0,
        ),
    )


def main(experiment: Experiment, directory: Path) -> None:
    # The recipe's function takes a CPU beside its workers.
    ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False)
    try:
        seen = Seen()
        tuner = _tuner(experiment, directory, seen)
        start = time.time()
        results = tuner.fit()
        end = time.time()
    finally:
        ray.shutdown()
    if results.errors:
        raise results.errors[0]
    saved = sum(1 for _ in directory.glob("storage/**/model.pt"))
    for ballast in directory.glob("storage/**/ballast"):
        require(ballast.stat().st_size == experiment.upload_bytes, f"{ballast} is not whole.")
    found = {"start": start, "end": end, "trials": seen.trials, "saved": saved}
    (directory / "seen.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Experiment(**json.loads(sys.argv[1])), Path(sys.argv[2]))
