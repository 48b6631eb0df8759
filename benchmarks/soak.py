"""Runs sweeps while killing their processes at random, and checks what is left.

    python -m benchmarks.soak --kills 24 --seed 0

Each sweep is a driver process on a two-node local cluster. A worker, a trial's actor, the second
node or the driver gets SIGKILL at a random moment, and a killed driver is restored. After each
sweep, the winner's checkpoint must reproduce its score, no score recorded before a kill may be
better, every checkpoint that Tune lists must be whole, and no other checkpoint, process or
placement group may be left. Two of three reports upload in the background. The seed fixes the
victims and the delays, though not the machine's timing.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import ray.train
import torch
from ray import tune
from ray.cluster_utils import Cluster
from ray.train import Checkpoint, CheckpointUploadMode, ScalingConfig
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValTrainer, best_result

VICTIMS = ("worker", "trial actor", "node", "driver")
TITLES = {"worker": "ray::SyncValWorker", "trial actor": "ray::ImplicitFunc"}
NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
EPOCHS = 30
BALLAST = 2**23  # Bytes in each rank's part of a checkpoint, so that a kill can meet an upload.


def rows() -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(101, 4, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sum(1, keepdim=True)


def train_loop(config: dict[str, Any]) -> None:
    """Noisy training, so that the best epoch is anywhere. Each rank saves half of the model."""
    rank = ray.train.get_context().get_world_rank()
    net = nn.Linear(4, 1)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            state = {name: np.load(Path(directory, f"{name}.npy")) for name in ("weight", "bias")}
        net.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    inputs, target = rows()
    for step in itertools.count():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), target + torch.randn(1)).backward()
        optimizer.step()
        time.sleep(0.05)
        name = ("weight", "bias")[rank]
        with tempfile.TemporaryDirectory() as directory:
            np.save(Path(directory, f"{name}.npy"), net.state_dict()[name].numpy())
            Path(directory, f"{name}.ballast").write_bytes(bytes(BALLAST))
            mode = CheckpointUploadMode.ASYNC if step % 3 else CheckpointUploadMode.SYNC
            ray.train.report({}, Checkpoint.from_directory(directory), checkpoint_upload_mode=mode)
        Path(config["pulse"]).touch()


def drive(address: str, storage: str, index: int) -> None:
    """Run sweep `index`, or restore it if it has begun."""
    ray.init(address=address)
    own_retries = ray.train.FailureConfig(max_failures=index % 2)
    trainer = SyncValTrainer(
        train_loop,
        train_loop_config={"pulse": str(Path(storage, "pulse"))},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(failure_config=own_retries),
        val_data=DataLoader(TensorDataset(*rows()), batch_size=16),
        val_metrics={"loss": nn.MSELoss()},
    )
    if tune.Tuner.can_restore(experiment := str(Path(storage, "sweep"))):
        tuner = tune.Tuner.restore(experiment, trainer)
    else:
        mutations = {"lr": tune.uniform(0.1, 0.5)}
        scheduler = (
            PopulationBasedTraining("training_iteration", None, None, 10, 0, mutations),
            None,
            ASHAScheduler(max_t=EPOCHS, grace_period=EPOCHS * 2 // 3),
        )[index % 3]
        tuner = tune.Tuner(
            trainer,
            param_space={"lr": tune.grid_search([0.2, 0.3, 0.4])},
            tune_config=tune.TuneConfig("min", "loss", scheduler=scheduler, reuse_actors=True),
            run_config=tune.RunConfig(
                "sweep",
                storage,
                stop={"training_iteration": EPOCHS},
                failure_config=tune.FailureConfig(max_failures=-1),
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
                verbose=0,
            ),
        )
    results = tuner.fit()
    check_checkpoints(results)
    sys.exit(len(results.errors))


def check_checkpoints(results: tune.ResultGrid) -> None:
    listed = {Path(saved.path) for each in results for saved, _ in each.best_checkpoints or ()}
    listed.update(Path(each.checkpoint.path) for each in results if each.checkpoint)
    for path in listed:
        if [part.stat().st_size for part in path.glob("*.ballast")] != [BALLAST] * 2:
            raise SystemExit(f"FAILED: {path} is not whole")
    for each in results:
        if each.checkpoint.path != f"{each.path}/{each.metrics['checkpoint_dir_name']}":
            raise SystemExit(f"FAILED: {each.checkpoint} is not from its result's report")
    if unknown := set(Path(results.experiment_path).glob("*/checkpoint_*")) - listed:
        raise SystemExit(f"FAILED: Tune does not know {sorted(unknown)}")


def ours(title: str | tuple[str, ...]) -> list[psutil.Process]:
    """The processes with such a title, among those that this script's cluster started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if " ".join(process.cmdline()).startswith(title):
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return sorted(found, key=lambda process: process.pid)


def wait_for(condition: Callable[[], object], seconds: float, failure: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED: {failure}")
        time.sleep(0.02)


class Sweep:
    def __init__(self, cluster: Cluster, storage: Path, index: int, log: Any) -> None:
        self.cluster, self.storage, self.index, self.log = cluster, storage, index, log
        self.recorded = float("inf")
        self.driver = self.start_driver()

    def start_driver(self) -> "subprocess.Popen[bytes]":
        job = json.dumps([self.cluster.address, str(self.storage), self.index])
        command = [sys.executable, "-m", "benchmarks.soak", "--drive", job]
        return subprocess.Popen(command, stdout=self.log, stderr=self.log)

    def strike(self, victim: str, rng: random.Random) -> bool:
        """Kill one victim, soon after training is seen to go on. False if the sweep ended first."""
        pulse = self.storage / "pulse"
        time.sleep(1)  # The last victim's peers may yet finish a report.
        pulse.unlink(missing_ok=True)
        wait_for(lambda: pulse.exists() or self.driver.poll() is not None, 300, "a sweep stalled")
        time.sleep(rng.uniform(0, 1.2))
        if self.driver.poll() is not None:
            return False
        self.note_record()
        if victim == "driver":
            self.driver.kill()
            self.driver.wait()
            self.driver = self.start_driver()
        elif victim == "node":
            self.cluster.remove_node(next(iter(self.cluster.worker_nodes)), allow_graceful=False)
            self.cluster.add_node(**NODE)
        elif candidates := ours(TITLES[victim]):
            try:
                rng.choice(candidates).kill()
            except psutil.NoSuchProcess:  # It has ended since it was listed.
                return False
        else:
            return False
        return True

    def note_record(self) -> None:
        for path in self.storage.glob("sweep/syncval/*/*/*.json"):
            try:
                self.recorded = min(self.recorded, json.loads(path.read_text())["metrics"]["loss"])
            except (FileNotFoundError, ValueError):  # The driver is replacing it.
                continue

    def check(self) -> str:
        wait_for(lambda: self.driver.poll() is not None, 300, "a sweep stalled")
        if self.driver.returncode:
            raise SystemExit(f"FAILED: the driver exited with {self.driver.returncode}")
        best = best_result(self.storage / "sweep")
        weight, bias = (np.load(Path(best.checkpoint.path, f"{n}.npy")) for n in ("weight", "bias"))
        inputs, target = (each.double().numpy() for each in rows())
        score, truth = best.metrics["loss"], np.mean((inputs @ weight.T + bias - target) ** 2)
        if not np.isclose(score, truth, rtol=1e-4) or score > self.recorded:
            raise SystemExit(f"FAILED: reported {score}, NumPy {truth}, recorded {self.recorded}")
        wait_for(lambda: not ours(tuple(TITLES.values())), 60, "a process was left")
        groups = ray.util.placement_group_table
        wait_for(
            lambda: all(group["state"] == "REMOVED" for group in groups().values()),
            60,
            "a placement group was left",
        )
        return f"reported {score:.6f}, NumPy {truth:.6f}"


def soak(wanted: int, seed: int, root: Path) -> None:
    rng = random.Random(seed)
    queue = [
        victim
        for _ in range(0, wanted, len(VICTIMS))
        for victim in rng.sample(VICTIMS, len(VICTIMS))
    ][:wanted]
    tally = Counter(queue)
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    cluster.add_node(**NODE)
    ray.init(address=cluster.address, log_to_driver=False)
    index, sweep = 0, None
    try:
        with open(root / "drivers.log", "w") as log:
            while queue:
                (storage := root / str(index)).mkdir()
                sweep, struck = Sweep(cluster, storage, index, log), []
                while queue and len(struck) < len(VICTIMS) and sweep.strike(queue[0], rng):
                    struck.append(queue.pop(0))
                print(f"sweep {index}: killed {', '.join(struck)}; {sweep.check()}", flush=True)
                index += 1
    except BaseException:
        print(*(root / "drivers.log").read_text().splitlines()[-60:], sep="\n")
        raise
    finally:
        if sweep is not None:
            sweep.driver.kill()
        ray.shutdown()
        cluster.shutdown()
    print(f"{wanted} kills in {index} sweeps ({dict(tally)}): every check held.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if args.drive:
        drive(*json.loads(args.drive))
    with tempfile.TemporaryDirectory() as root:
        soak(args.kills, args.seed, Path(root))


if __name__ == "__main__":
    main()
