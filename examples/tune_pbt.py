"""Population based training on the digits of `tune_digits.py`, with the winner checked.

The trainer validates at each report, so the loop holds no validation code. Each trial keeps one
checkpoint. The script fails if the best checkpoint does not reproduce its reported score.
"""

import math
import sys
import tempfile

import ray
import ray.train
import ray.train.torch
import torch
import tune_digits
from command_line import start_ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import SyncValTrainer, best_result, load_checkpoint, save_checkpoint


def train_loop(config: dict) -> None:
    model = ray.train.torch.prepare_model(config["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    # After an exploit, this gives the donor's weights and momentum, and leaves the new rate.
    load_checkpoint(model=model, optimizer=optimizer)
    loader = ray.train.torch.prepare_data_loader(DataLoader(config["train_set"], batch_size=32))
    while True:  # Tune ends the loop.
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        checkpoint = save_checkpoint(model=model, optimizer=optimizer)
        ray.train.report({"lr_used": optimizer.param_groups[0]["lr"]}, checkpoint)


def main() -> int:
    where, directory = start_ray(__doc__)
    torch.manual_seed(0)
    train_set, val_set = tune_digits.load_data()
    with tempfile.TemporaryDirectory(dir=directory) as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop,
                train_loop_config={"train_set": train_set, "model": tune_digits.make_model()},
                val_data=DataLoader(val_set, batch_size=64),
                val_metrics={"val_loss": nn.CrossEntropyLoss()},
                **where,
            ),
            param_space={"lr": tune.grid_search([0.001, 0.01, 0.1])},
            tune_config=tune.TuneConfig(
                metric="val_loss",
                mode="min",
                scheduler=PopulationBasedTraining(
                    time_attr="training_iteration",
                    perturbation_interval=2,
                    hyperparam_mutations={"lr": tune.loguniform(1e-3, 3e-1)},
                    synch=True,
                ),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=storage,
                stop={"training_iteration": 6},
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            ),
        ).fit()
        best = best_result(results)
        loss, _ = tune_digits.score_in_one_process(best.checkpoint, val_set)
    ray.shutdown()

    print(f"\nBest: lr={best.config['lr']:.4g}, epoch {best.metrics['training_iteration']}")
    print(f"  val_loss reported           {best.metrics['val_loss']:.6f}")
    print(f"  checkpoint, scikit-learn    {loss:.6f}")
    same = math.isclose(best.metrics["val_loss"], loss, rel_tol=1e-5)
    if results.errors or not same or best.metrics["lr_used"] != best.config["lr"]:
        print("FAILED: a trial failed, or the winner's score, config and weights do not match.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
