"""Population based training on the digits of `tune_digits.py`, with the winner checked.

The trainer validates at each report, so the loop holds no validation code. Each trial keeps one
checkpoint. The script fails if the best checkpoint does not reproduce its reported score.
"""

import argparse
import math
import sys
import tempfile

import ray
import ray.train
import ray.train.torch
import torch
import tune_digits
from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import PopulationBasedTraining
from torch import nn
from torch.utils.data import DataLoader

from ray_syncval import (
    SyncValCallback,
    SyncValTrainer,
    best_result,
    load_checkpoint,
    save_checkpoint,
)


def train_loop(config: dict) -> None:
    model = ray.train.torch.prepare_model(config["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    # Without `keep`, the donor's rate would undo PBT's mutation.
    load_checkpoint(model=model, optimizer=optimizer, keep=["lr"])
    loader = ray.train.torch.prepare_data_loader(DataLoader(config["train_set"], batch_size=32))
    while True:  # Tune ends the loop.
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        checkpoint = save_checkpoint(model=model, optimizer=optimizer)
        ray.train.report({"lr_used": optimizer.param_groups[0]["lr"]}, checkpoint)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="workers a trial (default: 2)")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--address", help="a running Ray cluster to use, not a local one")
    parser.add_argument("--storage", help="a directory that all nodes share, for temporary results")
    args = parser.parse_args()
    if args.address:
        ray.init(address=args.address)
    else:
        ray.init(address="local", num_cpus=args.workers, include_dashboard=False)
    if args.gpu and ray.cluster_resources().get("GPU", 0) < args.workers:
        parser.error("--gpu needs a GPU for each worker")
    # TensorFloat-32 would round a GPU's scores too much for the check on the CPU.
    worker_env = {"env_vars": {"NVIDIA_TF32_OVERRIDE": "0"}}
    torch.manual_seed(0)
    train_set, val_set = tune_digits.load_data()
    with tempfile.TemporaryDirectory(dir=args.storage) as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop,
                train_loop_config={"train_set": train_set, "model": tune_digits.make_model()},
                scaling_config=ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
                run_config=ray.train.RunConfig(worker_runtime_env=worker_env),
                val_data=DataLoader(val_set, batch_size=64),
                val_metrics={"val_loss": nn.CrossEntropyLoss()},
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
                callbacks=[SyncValCallback("val_loss", "min")],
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
