"""Tunes a small transformer with FSDP over tensor parallelism, on 4 CPU workers a trial.

`validate` reads the layout from the model, and each rank saves its own shards. The script fails if
the winner, loaded in one process, does not reproduce its reported score.
"""

import math
import sys
import tempfile

import ray
import ray.train
import torch
from ray import tune
from ray.train import ScalingConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention
from torch.utils.data import DataLoader, TensorDataset

from ray_syncval import SyncValTrainer, best_result, load_checkpoint, save_checkpoint, validate

TOKENS, LENGTH, WIDTH, HEAD = 8, 6, 32, 8


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places(torch.arange(LENGTH))
        # Under tensor parallelism each rank has some of the heads, so their number is left open.
        heads = [
            project(hidden).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        hidden = hidden + self.out(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        hidden = hidden + self.down(gelu(self.up(self.norm(hidden))))
        return self.head(hidden).transpose(1, 2).contiguous()


def reversals(rows: int, seed: int) -> TensorDataset:
    """The task is to write a sequence backwards."""
    tokens = torch.randint(TOKENS, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(tokens, tokens.flip(1))


VAL_SET = reversals(101, seed=2)


def train_loop(config: dict) -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    plan = dict.fromkeys(["query", "key", "value", "up"], ColwiseParallel())
    plan |= dict.fromkeys(["out", "down"], RowwiseParallel())
    model = fully_shard(parallelize_module(Transformer(), mesh["tp"], plan), mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    start = load_checkpoint(model=model, optimizer=optimizer).get("epoch", 0)

    # Ranks that share a copy of the model train on the same rows.
    train_set = reversals(256, seed=mesh["dp"].get_local_rank())
    for epoch in range(start, 2):
        for tokens, target in DataLoader(train_set, batch_size=32):
            optimizer.zero_grad()
            cross_entropy(model(tokens), target).backward()
            optimizer.step()
        scores = validate(model, DataLoader(VAL_SET, 16), {"val_loss": nn.CrossEntropyLoss()})
        checkpoint = save_checkpoint(model=model, optimizer=optimizer, epoch=epoch + 1)
        ray.train.report({**scores, "rows": len(train_set)}, checkpoint)


def main() -> int:
    ray.init(address="local", num_cpus=4, include_dashboard=False)
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            SyncValTrainer(
                train_loop, scaling_config=ScalingConfig(num_workers=4), reduce={"rows": "sum"}
            ),
            param_space={"lr": tune.grid_search([0.001, 0.005])},
            tune_config=tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage),
        ).fit()
        best, model = best_result(results), Transformer()
        load_checkpoint(best.checkpoint, model=model)
    ray.shutdown()

    tokens, target = VAL_SET.tensors
    loss = cross_entropy(model(tokens), target).item()
    print(f"\nBest: lr={best.config['lr']}, trained on {best.metrics['rows']} rows an epoch")
    print(f"  val_loss reported           {best.metrics['val_loss']:.6f}")
    print(f"  checkpoint, one process     {loss:.6f}")
    same = math.isclose(best.metrics["val_loss"], loss, rel_tol=1e-5)
    if results.errors or not same or best.metrics["rows"] != 512:
        print("FAILED: a trial failed, rows counted twice, or the score is not reproduced.")
        return 1
    print("The checkpoint reproduces the reported score.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
