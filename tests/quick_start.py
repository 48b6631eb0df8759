"""Runs a framework's quick-start twice: with the trainer swapped, and with the one-line fix too."""

from ray.train import ScalingConfig

from ray_syncval import SyncValCallback, SyncValTrainer, best_result


def best_and_warnings(sweep, warnings_given, loop, metric, exact):
    """The best report, our warnings as the sweep ends, and those that `best_result` adds."""
    trainer = SyncValTrainer(loop, scaling_config=ScalingConfig(num_workers=2), timeout=100)
    results, _ = sweep(trainer, {"exact": exact}, [SyncValCallback(metric, "min")])
    on_driver = warnings_given("ignore_warnings")
    best = best_result(results)
    return best, on_driver, warnings_given("ignore_warnings")[len(on_driver) :]
