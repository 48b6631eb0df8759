"""What the drivers and the workers of test_sweeps.py run."""

import json
import socket
import tempfile
from pathlib import Path

import numpy as np
import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray import tune
from ray.train import Checkpoint, ScalingConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import (
    SyncValCallback,
    SyncValError,
    SyncValTrainer,
    best_result,
    compare,
    log,
    validate,
)
from ray_syncval._distributed import roster
from tests.helpers import logged
from tests.hosts.network import eventually
from tests.pool import despite_stalls

EPOCHS = 3
PASS_TIMEOUT_S = 5
# 23 rows, which do not divide between three ranks.
INPUTS = np.random.default_rng(0).normal(size=(23, 4))
TARGETS = INPUTS @ np.array([[1.0], [-2.0], [0.5], [3.0]])


def reference(checkpoint):
    with checkpoint.as_directory() as directory:
        weight = np.load(Path(directory, "weight.npy"))
    return float(np.mean((INPUTS @ weight.T - TARGETS) ** 2))


def loop(config):
    rank, hosts = dist.get_rank(), [None] * 3
    dist.all_gather_object(hosts, socket.gethostname())
    net, first = nn.Linear(4, 1, bias=False, dtype=torch.float64), 0
    nn.init.zeros_(net.weight)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            net.weight.data = torch.from_numpy(np.load(Path(directory, "weight.npy")))
            first = int(Path(directory, f"shard{rank}").read_text()) + 1
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    rows = TensorDataset(torch.from_numpy(INPUTS), torch.from_numpy(TARGETS))
    loader = ray.train.torch.prepare_data_loader(DataLoader(rows, 4))
    for epoch in range(first, EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
            optimizer.step()
            log({"train_loss": loss})
        if config["mailbox"] and epoch == 1 and not first:
            interrupted_pass(model, loader, Path(config["mailbox"]), hosts)
        scores = validate(model, loader, {"val_loss": nn.MSELoss()})
        # The same path on each host's own disk, which two ranks share after a host is lost.
        run = ray.train.get_context().get_experiment_name()
        directory = Path(tempfile.gettempdir(), run, f"{first}-{epoch}")
        directory.mkdir(parents=True, exist_ok=True)
        if rank == 0:
            np.save(directory / "weight.npy", net.weight.detach().numpy())
        (directory / f"shard{rank}").write_text(str(epoch))
        notes = {"epoch": epoch, "first": first, "hosts": " ".join(sorted(set(hosts)))}
        ray.train.report(scores | notes, Checkpoint.from_directory(str(directory)))


def interrupted_pass(model, loader, mailbox, hosts):
    """A pass in which the test cuts off a host that has neither the head nor rank 0."""
    rank = dist.get_rank()
    victim = max(range(1, 3), key=hosts.__getitem__)
    roster.WARN_EVERY_S = PASS_TIMEOUT_S / 2

    def step(model, batch):
        (mailbox / f"{'victim' if rank == victim else 'witness'} {rank} {hosts[rank]}").touch()
        eventually((mailbox / "cut").exists, "the cut")
        return model(batch[0]), batch[1]

    try:
        with despite_stalls(1), logged() as messages:
            validate(model, loader, {"val_loss": nn.MSELoss()}, step=step, timeout=PASS_TIMEOUT_S)
    except SyncValError as error:
        if rank != victim:
            (mailbox / f"log {rank}").write_text("\n".join(messages))
        if rank == 0:
            (mailbox / "error").write_text(json.dumps([type(error).__name__, str(error)]))
        raise


def drive(head, job, *args):
    ray.init(address=f"{head}:6379", _node_ip_address=head, logging_level="ERROR")
    return job(*args)


def trainer(mailbox=None, **options):
    """A worker on each host. With a mailbox, they must also fit on two."""
    strategy = "SPREAD" if mailbox else "STRICT_SPREAD"
    return SyncValTrainer(
        loop,
        train_loop_config={"mailbox": mailbox, "lr": 0.2},
        scaling_config=ScalingConfig(num_workers=3, placement_strategy=strategy),
        **options,
    )


def sweep(storage, rates, mailbox=None):
    results = tune.Tuner(
        trainer(mailbox),
        param_space={"lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=storage,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            failure_config=tune.FailureConfig(max_failures=3 if mailbox else 0),
            callbacks=[SyncValCallback("val_loss", "min")],
            verbose=0,
        ),
    ).fit()
    if results.errors:
        return {"errors": [str(error) for error in results.errors]}
    path, mark, options = storage.partition("?")
    stored = f"{path}/sweep{mark}{options}"
    best = best_result(results)
    assert best_result(stored).checkpoint.path == best.checkpoint.path
    assert compare(stored).tied == [best.metrics["trial_id"]]
    return plain(best)


def lone_fit(storage):
    result = trainer(run_config=ray.train.RunConfig(storage_path=storage)).fit()
    return plain(best_result(result, "val_loss", "min"))


def plain(best):
    """What a user would look at."""
    with best.checkpoint.as_directory() as directory:
        files = sorted(path.name for path in Path(directory).glob("[!.]*"))
    return {
        "errors": [],
        "lr": best.config["lr"],
        "metrics": best.metrics,
        "reference": reference(best.checkpoint),
        "files": files,
    }


def tensorflow_fit(storage):
    from ray_syncval.tensorflow import SyncValTensorflowTrainer

    def report_rank():
        ray.train.report({"rank": ray.train.get_context().get_world_rank()}, checkpoint())

    def checkpoint():
        return Checkpoint.from_directory(tempfile.mkdtemp())

    return (
        SyncValTensorflowTrainer(
            report_rank,
            scaling_config=ScalingConfig(num_workers=3, placement_strategy="STRICT_SPREAD"),
            run_config=ray.train.RunConfig(storage_path=storage),
            reduce={"rank": "sum"},
        )
        .fit()
        .metrics
    )
